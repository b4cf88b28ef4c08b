//! From a key's hash to the ids of the blocks that may be its own.
//!
//! The index has two levels. The first is an array of buckets, half a cache line each, which a
//! look-up reads without writing anything. The few blocks that find their bucket full go to the
//! second, a `DashMap`. Only the holder of the cache's lock writes to either.
//!
//! A reader never overlooks a key that has a block all along. A new value takes the very place of
//! the old one, and the only thing that moves an entry is [`Index::double`], which the reader
//! notices because it looks at the capacity before and after.

use dashmap::DashMap;
use ebbpool_sync::atomic::AtomicU32;
use ebbpool_sync::atomic::Ordering::{Acquire, Relaxed, Release};
use ebbpool_sync::{ForeignLock, HashState};
use smallvec::SmallVec;

use super::chunks::Chunks;
use super::{KeyHash, Unsettled};
use crate::BlockId;

/// With four ids to seven ways, about one block in fifty overflows just before a doubling.
const IDS_PER_BUCKET: u32 = 4;
const WAYS: usize = 7;
/// Set in every entry, so that none is `EMPTY`. Ids stay below it.
const MARK: u32 = 1 << 31;
const EMPTY: u32 = 0;

/// An entry is a block's id XOR the [`mask`] of its hash.
///
/// The bits of a mask below the capacity choose the bucket, and an id has no others. So an entry
/// XOR a mask of the same bucket is the id if the masks are equal, and is out of range otherwise.
#[derive(Default)]
#[repr(align(32))]
struct Bucket {
    /// Stores are Release and loads Acquire, so a reader sees the slot and the capacity that an
    /// entry relies on.
    ways: [AtomicU32; WAYS],
    /// How many of the bucket's blocks are in the second level.
    overflowed: AtomicU32,
}

#[inline]
fn mask(hash: KeyHash) -> u32 {
    hash.0 & !(IDS_PER_BUCKET - 1) | MARK
}

#[inline]
fn entry(hash: KeyHash, id: BlockId) -> u32 {
    mask(hash) ^ u32::from(id)
}

impl Bucket {
    #[inline]
    fn decode(&self, hash: KeyHash) -> impl Iterator<Item = u32> {
        self.ways.iter().map(move |way| way.load(Acquire) ^ mask(hash))
    }

    /// Writes `new` over `old`, and returns whether a way had that.
    #[inline]
    fn exchange(&self, old: u32, new: u32) -> bool {
        // Without a branch for each way, which the processor could not predict.
        let matches = |found, way: &AtomicU32| found << 1 | usize::from(way.load(Relaxed) == old);
        let found = self.ways.iter().rev().fold(0_usize, matches);
        let way = self.ways.get(found.trailing_zeros() as usize);
        way.inspect(|way| way.store(new, Release)).is_some()
    }

    fn count_overflow(&self, change: i32) {
        self.overflowed.store(self.overflowed.load(Relaxed).wrapping_add_signed(change), Release);
    }
}

/// What one look at a bucket shows.
pub(crate) enum Probe {
    Likely(BlockId),
    Absent,
    Unsure,
}

type Overflow = SmallVec<[BlockId; 2]>;

pub(super) struct Index {
    /// A power of two above every id.
    capacity: AtomicU32,
    buckets: Chunks<Bucket>,
    overflow: DashMap<KeyHash, Overflow, HashState>,
    overflow_lock: ForeignLock,
}

impl Index {
    pub(super) fn new() -> Self {
        let buckets = Chunks::new();
        let (overflow, overflow_lock) = Default::default();
        Self { capacity: AtomicU32::new(IDS_PER_BUCKET), buckets, overflow, overflow_lock }
    }

    /// Wait-free.
    #[inline]
    pub(super) fn probe(&self, hash: KeyHash) -> Probe {
        let capacity = self.capacity.load(Acquire);
        let bucket = self.bucket(hash, capacity);
        let least = bucket.decode(hash).fold(u32::MAX, u32::min);
        if least < capacity {
            Probe::Likely(BlockId::new(least))
        } else if bucket.overflowed.load(Acquire) == 0 && self.capacity.load(Relaxed) == capacity {
            Probe::Absent
        } else {
            Probe::Unsure
        }
    }

    /// Shows `test` each block that may have this hash, with no lock held, until it accepts one.
    ///
    /// A block that it rejects may have been the key's a moment before, so the key is known to be
    /// absent only if there were none.
    pub(super) fn search<R>(
        &self,
        hash: KeyHash,
        test: impl FnMut(BlockId) -> Option<R>,
    ) -> Result<Option<R>, Unsettled> {
        let capacity = self.capacity.load(Acquire);
        let bucket = self.bucket(hash, capacity);
        let mut candidates = Overflow::new();
        if bucket.overflowed.load(Acquire) > 0 {
            let _visible = self.overflow_lock.enter();
            self.overflow.view(&hash, |_, ids| candidates.extend_from_slice(ids));
        }
        candidates.extend(bucket.decode(hash).filter(|&id| id < capacity).map(BlockId::new));
        if candidates.is_empty() && self.capacity.load(Relaxed) == capacity {
            return Ok(None);
        }
        candidates.into_iter().find_map(test).map(Some).ok_or(Unsettled)
    }

    #[inline]
    pub(super) fn insert(&self, hash: KeyHash, id: BlockId) {
        let bucket = self.bucket(hash, self.capacity.load(Relaxed));
        if !bucket.exchange(EMPTY, entry(hash, id)) {
            self.edit_overflow(hash, bucket, |ids| ids.push(id));
        }
    }

    /// Puts `new` in the place of `old`, in one step.
    #[inline]
    pub(super) fn replace(&self, hash: KeyHash, old: BlockId, new: BlockId) {
        let bucket = self.bucket(hash, self.capacity.load(Relaxed));
        if !bucket.exchange(entry(hash, old), entry(hash, new)) {
            self.edit_overflow(hash, bucket, |ids| {
                ids.retain(|id| *id != old);
                ids.push(new);
            });
        }
    }

    /// Does nothing if the block has been replaced.
    #[inline]
    pub(super) fn remove(&self, hash: KeyHash, id: BlockId) {
        let bucket = self.bucket(hash, self.capacity.load(Relaxed));
        if !bucket.exchange(entry(hash, id), EMPTY) && bucket.overflowed.load(Relaxed) > 0 {
            self.edit_overflow(hash, bucket, |ids| ids.retain(|other| *other != id));
        }
    }

    /// Makes room for the next id to be issued.
    pub(super) fn grow_for(&self, id: BlockId) {
        if u32::from(id) == self.capacity.load(Relaxed) {
            self.double(id.into());
        }
    }

    /// Splits each bucket in two. Entries are copied, then the capacity changes, and only then are
    /// the originals erased.
    #[cold]
    fn double(&self, capacity: u32) {
        assert!(capacity < MARK, "a cache holds at most 2^31 blocks");
        let old_buckets = capacity / IDS_PER_BUCKET;
        self.buckets.grow_for(2 * old_buckets - 1);
        let moves = |way: &&AtomicU32| way.load(Relaxed) & capacity != 0;
        let overflowed: Vec<_> = {
            let _visible = self.overflow_lock.enter();
            let moving = self.overflow.iter().filter(|ids| ids.key().0 & capacity != 0);
            moving.map(|ids| (*ids.key(), ids.len() as i32)).collect()
        };

        for index in 0..old_buckets {
            let (old, new) = (self.nth(index), self.nth(old_buckets + index));
            for (from, to) in old.ways.iter().filter(moves).zip(&new.ways) {
                to.store(from.load(Relaxed), Relaxed);
            }
        }
        for &(hash, count) in &overflowed {
            self.bucket(hash, 2 * capacity).count_overflow(count);
        }

        self.capacity.store(2 * capacity, Release);

        for index in 0..old_buckets {
            let moved = self.nth(index).ways.iter().filter(moves);
            moved.for_each(|way| way.store(EMPTY, Release));
        }
        for &(hash, count) in &overflowed {
            self.bucket(hash, capacity).count_overflow(-count);
        }
    }

    #[inline]
    fn bucket(&self, hash: KeyHash, capacity: u32) -> &Bucket {
        self.nth((hash.0 & (capacity - 1)) / IDS_PER_BUCKET)
    }

    #[inline]
    fn nth(&self, index: u32) -> &Bucket {
        self.buckets.get(index).expect("buckets exist before the capacity counts them")
    }

    #[cold]
    fn edit_overflow(&self, hash: KeyHash, bucket: &Bucket, edit: impl FnOnce(&mut Overflow)) {
        let _visible = self.overflow_lock.enter();
        let mut ids = self.overflow.entry(hash).or_default();
        let before = ids.len();
        edit(&mut ids);
        let after = ids.len();
        drop(ids);
        if after == 0 {
            self.overflow.remove(&hash);
        }
        bucket.count_overflow(after as i32 - before as i32);
    }
}
