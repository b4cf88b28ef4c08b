//! Each thread's record of its look-ups.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use ebbpool_sync::IS_MODEL;

use crate::BlockId;

/// A thread offers its hits to the evictor after this many.
const BATCH: u64 = if IS_MODEL { 1 } else { 64 };
/// Room for a second batch, in case the cache's lock is busy the first time.
const RING: u64 = 2 * BATCH;

/// Counts, and a ring of the latest hits. Only the owning thread writes them, with plain stores.
///
/// The ring overwrites what has not been read in time. A reader that races with that sees a newer
/// hit in place of an older one, which can only change the order of eviction.
#[derive(Debug)]
pub(crate) struct HitLog {
    misses: AtomicU64,
    hits: AtomicU64,
    /// How many hits have been read. Written under the cache's lock.
    read: AtomicU64,
    /// The order's version when the owner last had the log read. Only the owner uses it.
    pub(crate) version: AtomicU64,
    /// Whether evictions read this log. Written under the cache's lock.
    pub(crate) is_listed: AtomicBool,
    ring: [AtomicU32; RING as usize],
}

impl HitLog {
    pub(crate) fn new() -> Self {
        let (misses, hits, read, version, is_listed) = Default::default();
        Self { misses, hits, read, version, is_listed, ring: [const { AtomicU32::new(0) }; _] }
    }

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

    /// Returns whether the cache should hear of it now: it ends a batch, or the log is not listed.
    #[inline]
    pub(crate) fn log_hit(&self, block: BlockId) -> bool {
        let hits = self.hits.load(Relaxed);
        self.ring[(hits % RING) as usize].store(block.into(), Relaxed);
        // Release: pairs with the Acquire in `drain`, and publishes the entry.
        self.hits.store(hits + 1, Release);
        (hits + 1).is_multiple_of(BATCH) || !self.is_listed.load(Relaxed)
    }

    /// The number of the batch that the last hit completed, if it did.
    pub(crate) fn completed_batch(&self) -> Option<u64> {
        self.hits().is_multiple_of(BATCH).then(|| self.hits() / BATCH - 1)
    }

    /// Passes on the hits that have not been read, oldest first, and returns whether there were any.
    #[inline]
    pub(crate) fn drain(&self, touch: impl FnOnce(&[BlockId])) -> bool {
        let (logged, read) = (self.hits.load(Acquire), self.read.load(Relaxed));
        if read < logged {
            self.copy_out(read.max(logged.saturating_sub(RING))..logged, touch);
            self.read.store(logged, Relaxed);
        }
        read < logged
    }

    fn copy_out(&self, hits: Range<u64>, touch: impl FnOnce(&[BlockId])) {
        let mut blocks = [BlockId::new(0); RING as usize];
        let count = (hits.end - hits.start) as usize;
        for (block, hit) in blocks.iter_mut().zip(hits) {
            *block = BlockId::new(self.ring[(hit % RING) as usize].load(Relaxed));
        }
        touch(&blocks[..count]);
    }
}
