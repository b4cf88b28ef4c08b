//! The synchronisation primitives of [ebbpool](https://docs.rs/ebbpool).
//!
//! Every atomic, lock, fence, futex call and deadline of the pool and its caches comes from here. Built
//! with `--cfg ebbpool_loom`, the same names resolve to loom's primitives, so the models check
//! the code that ships. Applications have no need to depend on this crate.

mod biased;
mod caller;
mod contain;
mod expiry_queue;
mod foreign;
mod mutex;
mod signal;

#[cfg_attr(ebbpool_loom, path = "model.rs")]
#[cfg_attr(not(ebbpool_loom), path = "os/mod.rs")]
mod platform;

pub use biased::BiasedLock;
pub use caller::{Caller, ThreadId, finish_blocking};
pub use contain::contain;
pub use crossbeam_utils::CachePadded;
pub use expiry_queue::{ExpiryQueue, Round};
pub use foreign::{ForeignLock, HashState, IS_MODEL, RaceCheck, model_seq_cst};
pub use mutex::{Mutex, MutexGuard};
pub use platform::{Alarm, AsymmetricFence, atomic, yield_now};
pub use signal::Signal;
#[cfg(not(ebbpool_loom))]
pub use std::thread_local;
#[cfg(ebbpool_loom)]
pub use {loom::thread_local as loom_thread_local, platform::ring_alarms};
