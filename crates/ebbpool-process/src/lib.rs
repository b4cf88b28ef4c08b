//! The process limit of [ebbpool](https://docs.rs/ebbpool).
//!
//! A pool counts what it is told about. A [`Monitor`] measures what the process really uses, and
//! moves the budgets of its pools so that the whole stays under a limit. Applications use it
//! through the `ebbpool` crate.
//!
//! Nothing here is on the path of a lease, and nothing here is modelled in loom: the atomics are
//! std's, and carry measurements that are out of date as soon as they are taken.

// The layers, from the bottom up. Those before `os` are pure, and are given the time.

mod limit;

mod holes;

mod estimate;

mod purging;

#[cfg_attr(target_os = "linux", path = "os/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "os/other.rs")]
mod os;

mod wake;

mod allocator;

mod attribution;

mod poller;

mod control;

mod monitor;

mod builder;

pub use allocator::CountingAllocator;
pub use builder::{LimitError, MonitorBuilder};
pub use monitor::{ExtraHeadroom, Monitor};
