//! The handles that users hold. They check arguments and call the engine.

mod account;
mod builder;
mod control;
mod pool;
mod reservation;
mod spill_requests;
mod spillable;
mod task;

pub use account::{Account, Exchange};
pub use builder::{DEFAULT_DEADLINE, PoolBuilder};
pub use control::PoolControl;
pub use pool::Pool;
pub use reservation::{Reservation, Within};
pub use spill_requests::{SpillRequest, SpillRequests};
pub use spillable::{Spill, SpillGuard, Spillable};
pub use task::{Task, TaskBuilder};
