//! What the pool tells people: errors, snapshots, statistics and telemetry. No decision depends
//! on anything here, so it uses std's relaxed atomics, which loom does not explore.

mod byte_size;
mod error;
mod refusal;
mod snapshot;
mod survey;
mod table;
mod tally;
pub(crate) mod telemetry;

pub use byte_size::ByteSize;
pub use error::{Error, ErrorKind};
pub(crate) use refusal::Refusal;
pub use snapshot::{CacheSnapshot, ConsumerSnapshot, Snapshot, TaskSnapshot};
pub use survey::Holder;
pub(crate) use survey::Survey;
pub use tally::{Activity, Evictions};
pub(crate) use tally::{EvictionTally, Peak, Tallies, Tally};
