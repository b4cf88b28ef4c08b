//! What the pool tells people. No decision depends on anything here, so the counters are std's
//! relaxed atomics, which loom does not explore.

mod byte_size;
mod counters;
mod published;
mod snapshot;
mod table;
pub(crate) mod telemetry;

pub use byte_size::ByteSize;
pub use counters::{Activity, Evictions};
pub(crate) use counters::{ActivityStats, EvictionStats, Peak};
pub(crate) use published::Published;
pub use snapshot::{
    CacheSnapshot, ConsumerSnapshot, Holder, Mode, ProcessUsage, Snapshot, TaskSnapshot, Usage,
};
