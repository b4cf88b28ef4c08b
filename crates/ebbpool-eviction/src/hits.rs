//! Each thread's record of its look-ups.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use ebbpool_sync::{CachePadded, IS_MODEL};

use crate::BlockId;
use crate::per_thread::PerThread;
use crate::table::RecordId;

/// A thread offers its hits to the evictor after this many.
const BATCH: u64 = if IS_MODEL { 1 } else { 64 };
/// Room for a second batch, in case the cache's lock is busy the first time.
const RING: u64 = 2 * BATCH;

/// The logs of all the threads that use one cache.
pub(crate) type HitLogs = PerThread<CachePadded<HitLog>>;

/// Counts, and a ring of the latest hits. Only the owning thread writes them, with plain stores.
///
/// The ring overwrites what has not been read in time. A reader that races with that sees a newer
/// hit in place of an older one, which can only change the order of eviction.
#[derive(Debug)]
pub(crate) struct HitLog {
    pub(crate) record: RecordId,
    misses: AtomicU64,
    hits: AtomicU64,
    /// How many hits have been read. Written under the cache's lock.
    read: AtomicU64,
    ring: [AtomicU32; RING as usize],
}

impl HitLog {
    pub(crate) fn new(record: RecordId) -> Self {
        let [misses, hits, read] = Default::default();
        Self { record, misses, hits, read, ring: [const { AtomicU32::new(0) }; _] }
    }

    #[inline]
    pub(crate) fn hits(&self) -> u64 {
        self.hits.load(Relaxed)
    }

    pub(crate) fn misses(&self) -> u64 {
        self.misses.load(Relaxed)
    }

    #[inline]
    pub(crate) fn count_miss(&self) {
        self.misses.store(self.misses.load(Relaxed) + 1, Relaxed);
    }

    /// Returns the number of the batch, if this completes one.
    #[inline]
    pub(crate) fn log_hit(&self, block: BlockId) -> Option<u64> {
        let hits = self.hits.load(Relaxed);
        self.ring[(hits % RING) as usize].store(block.into(), Relaxed);
        // Release: pairs with the Acquire in `drain`, and publishes the entry.
        self.hits.store(hits + 1, Release);
        (hits + 1).is_multiple_of(BATCH).then_some(hits / BATCH)
    }

    /// Passes on the hits that have not been read, oldest first.
    #[inline]
    pub(crate) fn drain(&self, mut touch: impl FnMut(BlockId)) {
        let logged = self.hits.load(Acquire);
        let read = self.read.load(Relaxed);
        if read < logged {
            for hit in read.max(logged.saturating_sub(RING))..logged {
                touch(BlockId::new(self.ring[(hit % RING) as usize].load(Relaxed)));
            }
            self.read.store(logged, Relaxed);
        }
    }
}
