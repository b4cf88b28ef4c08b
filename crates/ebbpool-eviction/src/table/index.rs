//! From a key's hash to the ids of the blocks that may be its own.
//!
//! The index has two levels. The first is an array of buckets, half a cache line each, which a
//! look-up reads without writing anything. The few blocks that do not fit in their bucket go to the
//! second, a `DashMap`. Only the holder of the cache's lock writes to either.
//!
//! The array doubles and halves a few buckets at a time, by linear hashing. That is the only thing
//! that moves an entry, and it is done under a sequence lock. A new value takes the very place of
//! the old one, so a reader never overlooks a key that has a block all along.

use std::sync::OnceLock;

use dashmap::DashMap;
use ebbpool_sync::atomic::Ordering::{Acquire, Relaxed, Release};
use ebbpool_sync::atomic::{AtomicU32, AtomicU64};
use ebbpool_sync::{ForeignLock, HashState, IS_MODEL};
use smallvec::SmallVec;

use super::KeyHash;
use super::chunks::{CHUNK, Chunks, Detached, Guard};
use crate::BlockId;

/// The index doubles at seven eighths of this, when about one block in a hundred overflows.
const IDS_PER_BUCKET: u32 = 4;
const WAYS: usize = 7;
/// `DashMap`'s default grows with the number of cores, and would outweigh a small cache.
const OVERFLOW_SHARDS: usize = 2;
/// The buckets that one step of resizing adds or removes, and the fewest that there ever are.
const STEP: u32 = if IS_MODEL { 1 } else { CHUNK as u32 };
/// Set in every entry, so that none is `EMPTY`. Ids stay below it.
const MARK: u32 = 1 << 31;
const EMPTY: u32 = 0;

/// An entry is a block's id XOR the [`Mask`] of its hash.
///
/// The bits of a mask below the bucket's capacity choose the bucket, and an id has no others. So an
/// entry XOR a mask of the same bucket is the id if the masks are equal, and is out of range
/// otherwise.
#[derive(Default)]
#[repr(align(32))]
struct Bucket {
    /// Stores are Release and loads Acquire, so a reader sees the slot and the shape that an entry
    /// relies on.
    ways: [AtomicU32; WAYS],
    /// A Bloom filter of the bucket's blocks that are in the second level.
    overflowed: AtomicU32,
}

/// The bits of a hash that the index keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Mask(u32);

impl Mask {
    #[inline]
    fn of(hash: KeyHash) -> Self {
        Self(hash.0 & !(IDS_PER_BUCKET - 1) | MARK)
    }

    #[inline]
    fn entry(self, id: BlockId) -> u32 {
        self.0 ^ u32::from(id)
    }

    /// Its bit in [`Bucket::overflowed`], by the bits that are the last to choose a bucket.
    #[inline]
    fn filter_bit(self) -> u32 {
        1 << (self.0 >> 26 & 31)
    }
}

impl Bucket {
    #[inline]
    fn decode(&self, mask: Mask) -> impl Iterator<Item = u32> {
        self.ways.iter().map(move |way| way.load(Acquire) ^ mask.0)
    }

    /// Writes `new` over `old`, and returns whether a way had that.
    #[inline(always)]
    fn exchange(&self, old: u32, new: u32) -> bool {
        // Without a branch for each way, which the processor could not predict.
        let matches = |found, way: &AtomicU32| found << 1 | usize::from(way.load(Relaxed) == old);
        let found = self.ways.iter().rev().fold(0_usize, matches);
        let way = self.ways.get(found.trailing_zeros() as usize);
        way.inspect(|way| way.store(new, Release)).is_some()
    }
}

/// Bits 0..32: the number of buckets. Bits 32..37: the logarithm of [`level`](Self::level), which is
/// slow to work out. Bits 37..64: a version, which is odd while entries move.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape(u64);

const VERSION: u64 = 1 << 37;

impl Shape {
    fn with_buckets(self, buckets: u32) -> Self {
        let level = u64::from(buckets.next_power_of_two().ilog2());
        Self(self.0 & !(VERSION - 1) | level << 32 | u64::from(buckets))
    }

    #[inline]
    fn buckets(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    fn is_changing(self) -> bool {
        self.0 & VERSION != 0
    }

    fn next_version(self) -> Self {
        Self(self.0.wrapping_add(VERSION))
    }

    /// The number of buckets once every one has been split.
    #[inline]
    fn level(self) -> u32 {
        1 << (self.0 >> 32 & 31)
    }

    /// A number above every id in the first level.
    #[inline]
    fn capacity(self) -> u32 {
        self.level() * IDS_PER_BUCKET
    }

    #[inline]
    fn bucket_of(self, mask: Mask) -> u32 {
        let bucket = (mask.0 / IDS_PER_BUCKET) & (self.level() - 1);
        if bucket < self.buckets() {
            return bucket;
        }
        std::hint::cold_path();
        bucket - self.level() / 2
    }

    /// A bucket that has yet to be split can hold only the lower half of the ids.
    #[inline]
    fn capacity_of(self, bucket: u32) -> u32 {
        let is_split = bucket | (self.level() / 2) < self.buckets();
        if is_split { self.capacity() } else { self.capacity() / 2 }
    }
}

/// What one look at a bucket shows.
pub(super) enum Probe {
    Likely(BlockId),
    Absent,
    Unsure,
}

/// The blocks that may have some hash.
pub(crate) struct Candidates {
    pub(crate) ids: SmallVec<[BlockId; 4]>,
    /// False if entries were being moved, so that some may be missing.
    pub(crate) is_complete: bool,
}

type Overflow = SmallVec<[(Mask, BlockId); 2]>;

pub(super) struct Index {
    shape: AtomicU64,
    buckets: Chunks<Bucket>,
    /// By bucket. A small cache never needs it.
    overflow: OnceLock<DashMap<u32, Overflow, HashState>>,
    overflow_lock: ForeignLock,
}

impl Index {
    pub(super) fn new() -> Self {
        let (overflow, overflow_lock) = Default::default();
        Self {
            shape: AtomicU64::new(Shape(0).with_buckets(STEP).0),
            buckets: Chunks::new(),
            overflow,
            overflow_lock,
        }
    }

    /// Wait-free.
    #[inline]
    pub(super) fn probe(&self, guard: Guard<'_>, hash: KeyHash) -> Probe {
        let (shape, mask) = (Shape(self.shape.load(Acquire)), Mask::of(hash));
        if let Some(bucket) = self.buckets.get(guard, shape.bucket_of(mask) as usize) {
            let least = bucket.decode(mask).fold(u32::MAX, u32::min);
            if least < shape.capacity() {
                return Probe::Likely(BlockId::new(least));
            } else if bucket.overflowed.load(Acquire) & mask.filter_bit() != 0 {
                return Probe::Unsure;
            }
        }
        if self.has_stayed(shape) { Probe::Absent } else { Probe::Unsure }
    }

    pub(super) fn candidates(&self, guard: Guard<'_>, hash: KeyHash) -> Candidates {
        let (shape, mask) = (Shape(self.shape.load(Acquire)), Mask::of(hash));
        let (at, mut ids) = (shape.bucket_of(mask), SmallVec::new());
        if let Some(bucket) = self.buckets.get(guard, at as usize) {
            // In this order, because a replacement can take a key from the first level to the second.
            ids.extend(
                bucket.decode(mask).filter(|&id| id < shape.capacity_of(at)).map(BlockId::new),
            );
            if bucket.overflowed.load(Acquire) & mask.filter_bit() != 0
                && let Some(overflow) = self.overflow.get()
            {
                let _visible = self.overflow_lock.enter();
                overflow.view(&at, |_, entries| {
                    ids.extend(entries.iter().filter(|entry| entry.0 == mask).map(|entry| entry.1));
                });
            }
        }
        Candidates { ids, is_complete: self.has_stayed(shape) }
    }

    /// Adds an entry to an index that has `blocks` with it, and takes a step if it is growing.
    #[inline(always)]
    pub(super) fn insert(&self, guard: Guard<'_>, hash: KeyHash, id: BlockId, blocks: usize) {
        let shape = self.shape();
        let is_partly_split = shape.buckets() < shape.level();
        let is_crowded = blocks > self.capacity() - self.capacity() / 8;
        if is_crowded || (is_partly_split && !self.is_sparse(blocks)) {
            self.resize(guard, shape.buckets() + STEP);
        }
        self.place(guard, self.shape(), Mask::of(hash), id);
    }

    /// Puts `new` in the place of `old`, in one step.
    #[inline]
    pub(super) fn replace(&self, guard: Guard<'_>, hash: KeyHash, old: BlockId, new: BlockId) {
        let (shape, mask) = (self.shape(), Mask::of(hash));
        let (at, bucket) = self.bucket(guard, shape, mask);
        let fits = |id| u32::from(id) < shape.capacity_of(at);
        if !(fits(old) && fits(new) && bucket.exchange(mask.entry(old), mask.entry(new))) {
            self.edit_overflow(at, bucket, |entries| {
                entries.retain(|entry| entry.1 != old);
                entries.push((mask, new));
            });
            _ = fits(old) && bucket.exchange(mask.entry(old), EMPTY);
        }
    }

    /// Does nothing if the block has been replaced.
    #[inline(always)]
    pub(super) fn remove(&self, guard: Guard<'_>, hash: KeyHash, id: BlockId) {
        let (shape, mask) = (self.shape(), Mask::of(hash));
        let at = shape.bucket_of(mask);
        let Some(bucket) = self.buckets.get(guard, at as usize) else { return };
        let is_erased =
            u32::from(id) < shape.capacity_of(at) && bucket.exchange(mask.entry(id), EMPTY);
        if !is_erased && bucket.overflowed.load(Relaxed) > 0 {
            self.edit_overflow(at, bucket, |entries| entries.retain(|entry| entry.1 != id));
        }
    }

    /// The number of blocks that the index is sized for.
    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.shape().capacity() as usize
    }

    /// Whether half of the index would have room to spare for `blocks`.
    pub(super) fn is_sparse(&self, blocks: usize) -> bool {
        self.shape().buckets() > STEP && blocks < self.capacity() / 8 * 3
    }

    /// Takes a step towards half the size, and returns the chunk that this empties.
    pub(super) fn shrink(&self, guard: Guard<'_>) -> Option<Detached> {
        let buckets = self.shape().buckets() - STEP;
        self.resize(guard, buckets);
        if buckets.is_power_of_two() {
            let _visible = self.overflow_lock.enter();
            self.overflow.get().inspect(|overflow| overflow.shrink_to_fit());
        }
        let buckets = buckets as usize;
        buckets.is_multiple_of(CHUNK).then(|| self.buckets.detach(buckets / CHUNK)).flatten()
    }

    /// Takes the first buckets of an empty index out of reach. An insert makes them again.
    pub(super) fn detach_first(&self) -> Option<Detached> {
        self.buckets.detach(0)
    }

    /// Splits or merges buckets until there are this many.
    #[cold]
    fn resize(&self, guard: Guard<'_>, buckets: u32) {
        let old = self.shape().next_version();
        let new = old.with_buckets(buckets);
        // Relaxed: each store to a bucket releases it.
        self.shape.store(old.0, Relaxed);
        let half = old.level().max(new.level()) / 2;
        let mut entries = Vec::new();
        for upper in old.buckets().min(buckets)..old.buckets().max(buckets) {
            self.take_entries(guard, old, upper - half, &mut entries);
            self.take_entries(guard, old, upper, &mut entries);
            entries.drain(..).for_each(|(mask, id)| self.place(guard, new, mask, id));
        }
        self.shape.store(new.next_version().0, Release);
    }

    /// Empties both levels of a bucket into `entries`.
    fn take_entries(
        &self,
        guard: Guard<'_>,
        shape: Shape,
        at: u32,
        entries: &mut Vec<(Mask, BlockId)>,
    ) {
        let Some(bucket) = self.buckets.get(guard, at as usize) else { return };
        for way in &bucket.ways {
            let entry = way.load(Relaxed);
            if entry != EMPTY {
                let id = (entry ^ (at * IDS_PER_BUCKET)) & (shape.capacity_of(at) - 1);
                entries.push((Mask(entry ^ id), BlockId::new(id)));
                way.store(EMPTY, Release);
            }
        }
        if bucket.overflowed.load(Relaxed) > 0 {
            self.edit_overflow(at, bucket, |overflowed| entries.extend(overflowed.drain(..)));
        }
    }

    #[inline(always)]
    fn place(&self, guard: Guard<'_>, shape: Shape, mask: Mask, id: BlockId) {
        let (at, bucket) = self.bucket(guard, shape, mask);
        if !(u32::from(id) < shape.capacity_of(at) && bucket.exchange(EMPTY, mask.entry(id))) {
            self.edit_overflow(at, bucket, |entries| entries.push((mask, id)));
        }
    }

    /// Exact under the cache's lock.
    #[inline]
    fn shape(&self) -> Shape {
        Shape(self.shape.load(Relaxed))
    }

    /// Whether no entry has moved since a reader loaded `shape`.
    #[inline]
    fn has_stayed(&self, shape: Shape) -> bool {
        !shape.is_changing() && self.shape() == shape
    }

    /// The bucket to write to, and its number.
    #[inline(always)]
    fn bucket<'a>(&'a self, guard: Guard<'a>, shape: Shape, mask: Mask) -> (u32, &'a Bucket) {
        let at = shape.bucket_of(mask);
        (at, self.buckets.get_or_allocate(guard, at as usize))
    }

    #[cold]
    fn edit_overflow(&self, at: u32, bucket: &Bucket, edit: impl FnOnce(&mut Overflow)) {
        let _visible = self.overflow_lock.enter();
        let overflow = self.overflow.get_or_init(|| {
            DashMap::with_hasher_and_shard_amount(HashState::default(), OVERFLOW_SHARDS)
        });
        let mut entries = overflow.entry(at).or_default();
        edit(&mut entries);
        let filter = entries.iter().fold(0, |filter, (mask, _)| filter | mask.filter_bit());
        drop(entries);
        if filter == 0 {
            overflow.remove(&at);
        }
        bucket.overflowed.store(filter, Release);
    }
}
