//! The order of a range of ids. No table is large, so none takes long to rehash.

use std::hash::{BuildHasherDefault, Hasher};
use std::hint::black_box;
use std::num::NonZeroUsize;

use lru::LruCache;

use super::Time;
use crate::BlockId;

/// The ids of a shard: as many as a hash table of 2¹⁵ buckets holds.
pub(super) const SHARD: usize = 7 << 12;
const LIMIT: NonZeroUsize = NonZeroUsize::new(SHARD).unwrap();
/// A shard this small keeps its table.
const SMALL_SHARD: usize = 7 << 3;
/// How many entries may be rehashed for each that is removed.
const CREDIT_PER_REMOVAL: usize = 8;

/// The entries that may be rehashed now. Shards often empty at the same pace, and this keeps them
/// from shrinking all at once.
#[derive(Debug, Default)]
pub(super) struct RehashCredit(usize);

/// Gives consecutive ids a bucket each, so that a look-up in a full table ends at the first.
#[derive(Default)]
struct IdHasher(u64);

impl Hasher for IdHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u16(byte.into()));
    }

    #[inline]
    fn write_u16(&mut self, id: u16) {
        self.0 = (self.0 ^ u64::from(id)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// The low 48 bits of a [`Time`]. With a key of 16 bits an entry then takes 24 bytes, not 32, which
/// makes hits much faster.
#[derive(Debug, Clone, Copy)]
struct ShortTime([u16; 3]);

impl ShortTime {
    #[inline]
    fn new(time: Time) -> Self {
        Self([time as u16, (time >> 16) as u16, (time >> 32) as u16])
    }

    /// The latest time with these bits that is not after `now`.
    #[inline]
    fn widen(self, now: Time) -> Time {
        let [low, middle, high] = self.0.map(Time::from);
        now - (now.wrapping_sub(high << 32 | middle << 16 | low) & (Time::MAX >> 16))
    }
}

#[inline]
fn key(block: BlockId) -> u16 {
    (block.index() % SHARD) as u16
}

#[derive(Debug)]
pub(super) struct Shard {
    first: u32,
    order: LruCache<u16, ShortTime, BuildHasherDefault<IdHasher>>,
    /// The entries that its table has room for, which `LruCache` does not tell.
    capacity: usize,
}

impl Shard {
    /// The shard whose ids start at `index * SHARD`.
    pub(super) fn new(index: usize) -> Self {
        let order = LruCache::unbounded_with_hasher(BuildHasherDefault::new());
        Self { first: (index * SHARD) as u32, order, capacity: SMALL_SHARD }
    }

    /// Its blocks, least recently used first.
    #[inline]
    pub(super) fn blocks(&self, now: Time) -> impl Iterator<Item = (Time, BlockId)> {
        self.order
            .iter()
            .rev()
            .map(move |(&key, time)| (time.widen(now), BlockId::new(self.first + u32::from(key))))
    }

    #[inline]
    pub(super) fn prefetch(&self, block: BlockId) {
        black_box(self.order.contains(&key(block)));
    }

    /// Returns whether the block is here.
    #[inline]
    pub(super) fn promote(&mut self, block: BlockId, now: Time) -> bool {
        self.order.get_mut(&key(block)).map(|time| *time = ShortTime::new(now)).is_some()
    }

    pub(super) fn add(&mut self, block: BlockId, now: Time) {
        if self.order.len() == self.capacity {
            self.capacity *= 2;
        }
        self.order.put(key(block), ShortTime::new(now));
    }

    /// Removes a block and returns its time. It shrinks the table once half of it would do with some room to spare.
    pub(super) fn take(
        &mut self,
        block: BlockId,
        now: Time,
        RehashCredit(credit): &mut RehashCredit,
    ) -> Time {
        let time = self.order.pop(&key(block)).expect("the block is tracked").widen(now);
        let len = self.order.len();
        *credit = (*credit + CREDIT_PER_REMOVAL).min(SHARD / 2);
        while self.capacity > SMALL_SHARD && len < self.capacity / 16 * 7 && len <= *credit {
            // `resize` shrinks the table when it lowers the limit.
            self.order.resize(NonZeroUsize::MAX);
            self.order.resize(LIMIT);
            self.capacity /= 2;
            *credit -= len;
        }
        time
    }
}
