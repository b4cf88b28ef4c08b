//! Each thread's record of its look-ups.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use ebbpool_sync::CachePadded;
use thread_local::ThreadLocal;

use crate::BlockId;

/// A thread offers its hits to the evictor after this many.
const BATCH: u64 = 64;
/// Room for a second batch, in case the cache's lock is busy the first time.
const RING: u64 = 2 * BATCH;

/// The logs of all the threads that use one cache.
pub(crate) type HitLogs = ThreadLocal<CachePadded<HitLog>>;

/// Counts, and a ring of the latest hits. Only the owning thread writes them, with plain stores.
///
/// The ring overwrites what has not been read in time. A reader that races with that sees a newer
/// hit in place of an older one, which can only change the order of eviction.
#[derive(Debug)]
pub(crate) struct HitLog {
    misses: AtomicU64,
    /// Hits that set a bit in the block instead.
    unlogged: AtomicU64,
    logged: AtomicU64,
    /// How many logged hits have been read. Written under the cache's lock.
    read: AtomicU64,
    ring: [AtomicU32; RING as usize],
}

impl Default for HitLog {
    fn default() -> Self {
        let [misses, unlogged, logged, read] = Default::default();
        Self { misses, unlogged, logged, read, ring: [const { AtomicU32::new(0) }; _] }
    }
}

#[inline]
fn bump(count: &AtomicU64) {
    count.store(count.load(Relaxed) + 1, Relaxed);
}

impl HitLog {
    pub(crate) fn hits(&self) -> u64 {
        self.unlogged.load(Relaxed) + self.logged.load(Relaxed)
    }

    pub(crate) fn misses(&self) -> u64 {
        self.misses.load(Relaxed)
    }

    #[inline]
    pub(crate) fn count_miss(&self) {
        bump(&self.misses);
    }

    #[inline]
    pub(crate) fn count_hit(&self) {
        bump(&self.unlogged);
    }

    /// Returns whether a batch is complete.
    #[inline]
    pub(crate) fn log_hit(&self, block: BlockId) -> bool {
        let logged = self.logged.load(Relaxed);
        self.ring[(logged % RING) as usize].store(block.into(), Relaxed);
        // Release: pairs with the Acquire in `drain`, and publishes the entry.
        self.logged.store(logged + 1, Release);
        (logged + 1).is_multiple_of(BATCH)
    }

    /// Passes on the hits that have not been read, oldest first.
    #[inline]
    pub(crate) fn drain(&self, mut touch: impl FnMut(BlockId)) {
        let logged = self.logged.load(Acquire);
        let read = self.read.load(Relaxed);
        if read < logged {
            for hit in read.max(logged.saturating_sub(RING))..logged {
                touch(BlockId::new(self.ring[(hit % RING) as usize].load(Relaxed)));
            }
            self.read.store(logged, Relaxed);
        }
    }
}
