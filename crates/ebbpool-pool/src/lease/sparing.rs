//! Which leases an eviction leaves alone.
//!
//! Revoking a lease interrupts its owner, and sends its next thousand grows through the shared words.
//! In a full pool every insert evicts, so evictions spare the leases of work that is running on other
//! threads, and count their credit as used. A refusal or a wait revokes them all first.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ebbpool_sync::ThreadId;

/// The thread on which a lease's owner is known to be working. `None` if it may be idle.
pub(crate) type Worker = Option<ThreadId>;

/// Which leases to revoke.
#[derive(Clone, Copy)]
pub(crate) enum Revocation {
    All,
    /// All but those of the workers on other threads. One thread alone therefore sees exact figures.
    NotWorking,
}

impl Revocation {
    pub(super) fn covers(self, worker: Worker) -> bool {
        matches!(self, Self::All) || worker.is_none_or(|thread| thread == ThreadId::current())
    }
}

/// A Bloom filter of the threads for which [`Revocation::NotWorking`] covers a lease, so that the
/// others need not take the lock. Relaxed: it is written under the lock, before the alert is raised.
#[derive(Default)]
pub(crate) struct ThreadFilter(AtomicU64);

impl ThreadFilter {
    pub(crate) fn add(&self, worker: Worker) {
        let (old, new) = (self.0.load(Relaxed), bits(worker));
        if old & new != new {
            self.0.store(old | new, Relaxed);
        }
    }

    pub(crate) fn reset(&self, workers: impl Iterator<Item = Worker>) {
        let new = workers.fold(0, |all, worker| all | bits(worker));
        if new != self.0.load(Relaxed) {
            self.0.store(new, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn may_have_this_thread(&self) -> bool {
        self.0.load(Relaxed) & bits(Some(ThreadId::current())) != 0
    }
}

#[inline]
fn bits(worker: Worker) -> u64 {
    let hash = |ThreadId(address)| (address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58;
    worker.map_or(u64::MAX, |thread| 1 << hash(thread))
}
