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

// A request passes through up to three tiers, each slower and better informed than the last:
//
// 1. `accounting::lease`: plain loads and stores on the reservation's own cache line.
// 2. `accounting::book`: compare-and-swap on the pool's and the task's words.
// 3. `request`: exact figures under the `arbiter`, then eviction, spilling and waiting.

#![forbid(unsafe_code)]

mod accounting;
mod arbiter;
mod blocking;
mod builder;
mod pool;
mod report;
mod request;
mod reservation;
mod spill;
mod storage;
mod task;

pub use accounting::{MAX_BUDGET, Usage};
pub use blocking::Job;
pub use builder::{DEFAULT_DEADLINE, PoolBuilder};
pub use pool::{Mode, Pool};
pub use report::{
    Activity, ByteSize, CacheSnapshot, ConsumerSnapshot, Error, ErrorKind, Evictions, Holder,
    Snapshot, TaskSnapshot,
};
pub use reservation::{Reservation, Within};
pub use spill::{BoxError, Spill, SpillGuard, SpillRequest, SpillRequests, Spillable};
pub use storage::{Account, Demand, Purpose, Reclaim};
pub use task::{Task, TaskBuilder};
