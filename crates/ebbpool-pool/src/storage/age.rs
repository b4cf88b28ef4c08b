//! Ranking a cache that does not say how cold its blocks are.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// Takes a cache for a queue whose bytes came in at an even pace. So an idle cache yields first, and
/// busy ones share in proportion to what they store.
///
/// Relaxed throughout: a lost update only changes what is evicted.
#[derive(Default)]
pub(super) struct AgeEstimate {
    /// Whether the cache has been seen to rank itself.
    is_needless: AtomicBool,
    oldest: AtomicU64,
    newest: AtomicU64,
}

impl AgeEstimate {
    #[inline]
    pub(super) fn note_store(&self, tick: impl FnOnce() -> u64) {
        if !self.is_needless() {
            let now = tick();
            if self.newest.load(Relaxed) == 0 {
                // What was stored while the cache was alone is older than anything.
                self.oldest.store(now, Relaxed);
            }
            self.newest.store(now.max(1), Relaxed);
        }
    }

    /// Notes that `evicted` of the `held` bytes have gone.
    pub(super) fn note_eviction(&self, evicted: u64, held: u64) {
        let span = self.newest.load(Relaxed).saturating_sub(self.oldest.load(Relaxed));
        let passed = u128::from(span) * u128::from(evicted.min(held)) / u128::from(held.max(1));
        self.oldest.fetch_add(passed as u64, Relaxed);
    }

    /// The cache's rank, given what it has `said`.
    pub(super) fn rank(&self, said: Option<u64>) -> u64 {
        if said.is_some() != self.is_needless() {
            self.is_needless.store(said.is_some(), Relaxed);
        }
        said.unwrap_or_else(|| self.oldest.load(Relaxed).max(1))
    }

    #[inline]
    pub(super) fn is_needless(&self) -> bool {
        self.is_needless.load(Relaxed)
    }
}
