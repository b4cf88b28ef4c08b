//! The ledger of [ebbpool](https://docs.rs/ebbpool): tasks, reservations, waiting and spilling.
//!
//! Applications use these types through the `ebbpool` crate. A pool knows no key or value:
//! caches join it through an [`Account`] and give memory back through [`Reclaim`].
//!
//! ```
//! use ebbpool_pool::Pool;
//!
//! let pool = Pool::new(1000)?;
//! let mut sort = pool.task("query 7").reservation("sort");
//! assert_eq!(sort.acquire(4000)?, 1000);
//! sort.shrink(600);
//! assert_eq!(pool.usage().execution, 400);
//! # Ok::<(), ebbpool_pool::Error>(())
//! ```

#![forbid(unsafe_code)]

// The layers, from the bottom up. Each uses only those before it, and those before `engine` never
// take the pool's lock: they return what should happen next.

mod stats;

mod error;

mod monitor;

mod recent_peak;

mod ledger;

mod rules;

mod need;

mod task_counter;

mod lease;

mod consumer;

mod wait_queue;

mod spill;

mod storage;

mod hook;

mod engine;

mod api;

pub use api::{
    Account, DEFAULT_DEADLINE, Exchange, Pool, PoolBuilder, PoolControl, Reservation, Spill,
    SpillGuard, SpillRequest, SpillRequests, Spillable, Task, TaskBuilder, Within,
};
pub use error::{BoxError, Error, ErrorKind, Overrun};
pub use hook::Job;
pub use ledger::MAX_BUDGET;
pub use monitor::ProcessMonitor;
#[doc(hidden)]
pub use recent_peak::RecentPeak;
pub use stats::{
    Activity, ByteSize, CacheSnapshot, ConsumerSnapshot, Evictions, Holder, Mode, ProcessUsage,
    Snapshot, TaskSnapshot, Usage,
};
pub use storage::{Demand, Purpose, Reclaim};
