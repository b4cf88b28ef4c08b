//! The primitives of a normal build.

mod alarm;
mod fence;

pub(crate) use std::sync::Mutex;
pub use std::sync::{MutexGuard, atomic};
pub use std::thread::yield_now;

pub use alarm::Alarm;
pub use fence::AsymmetricFence;

/// A word that a thread can sleep on.
#[derive(Debug, Default)]
pub(crate) struct Futex(atomic::AtomicU32);

impl Futex {
    pub(crate) fn word(&self) -> &atomic::AtomicU32 {
        &self.0
    }

    /// Sleeps if the word still holds `expected`. May return early.
    pub(crate) fn sleep_if(&self, expected: u32) {
        atomic_wait::wait(&self.0, expected);
    }

    pub(crate) fn wake(&self) {
        atomic_wait::wake_one(&self.0);
    }
}
