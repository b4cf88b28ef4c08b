//! The order in which blocks are evicted.

mod block_map;
mod clock;
mod lru;

use std::ops::ControlFlow;

pub use self::block_map::BlockMap;
pub use self::clock::Clock;
pub use self::lru::Lru;

/// Names a block while an [`Evictor`] tracks it.
///
/// Ids are small and dense, so they can index a [`BlockMap`] or a `Vec`. An id is used again once
/// its block has left.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(u32);

impl BlockId {
    /// The id with this [`index`](Self::index). A cache never uses `u32::MAX`.
    #[inline]
    pub const fn new(index: u32) -> Self {
        Self(index)
    }

    /// A number below the most blocks that the cache has ever held at once.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    /// An id for each bit that is set in `mask`, whose lowest bit stands for index `first`.
    pub(crate) fn in_mask(first: usize, mask: u64) -> impl Iterator<Item = Self> {
        let masks = std::iter::successors(Some(mask), |mask| Some(mask & mask.wrapping_sub(1)));
        masks
            .take_while(|&mask| mask != 0)
            .map(move |mask| Self(first as u32 + mask.trailing_zeros()))
    }
}

impl From<BlockId> for u32 {
    #[inline]
    fn from(block: BlockId) -> Self {
        block.0
    }
}

/// What an [`Evictor`] may know about a block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockInfo {
    /// The bytes charged for the block. It may be 0, and the sum over a cache fits in a `u64`.
    pub weight: u64,
    /// A well-mixed hash of the key, by which a block that comes back can be recognised.
    /// Different keys may share one.
    pub hash: u64,
}

impl BlockInfo {
    /// Describes a block of `weight` bytes whose key hashes to `hash`.
    #[inline]
    pub const fn new(weight: u64, hash: u64) -> Self {
        Self { weight, hash }
    }
}

/// The block that shows how much a cache's memory is worth. See [`Evictor::coldest`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Coldest {
    /// A block that is tracked.
    pub block: BlockId,
    /// How many times over its age counts. It is 1 for a block that is as likely to be used again as
    /// any other of its age.
    pub age_factor: u64,
    /// The result counts for at most this many times the age of the next victim. So a cache that
    /// keeps evicting other blocks than this one does not grow colder for ever.
    pub victim_age_limit: u64,
}

/// Why a block left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Departure {
    /// Its memory was needed.
    Evicted,
    /// Its key was removed.
    Removed,
    /// Its key was given a new value.
    Replaced,
    /// It was offered in a long run of blocks that could not be taken, such as pinned ones. The
    /// cache keeps it as a future victim, and inserts it again if it is hit first. Only evictors
    /// see this.
    SetAside,
    /// Its time to live or its time to idle had run out.
    Expired,
}

/// Decides which blocks a cache gives up first.
///
/// An evictor keeps an order and nothing else: pins, datasets, locks and the budget stay with the
/// cache. It has no capacity either, because the cache's share of the budget ebbs and flows.
///
/// The cache calls it from any thread, one call at a time, under the cache's lock, so it must not
/// call back into the cache or the pool. One that panics or breaks the rules of
/// [`propose`](Self::propose) is replaced by a [`Clock`], and the budget is unharmed.
pub trait Evictor: Send + 'static {
    /// Starts tracking `block`, which is not tracked now.
    fn insert(&mut self, block: BlockId, info: BlockInfo);

    /// Records a hit on `block`, which is tracked.
    ///
    /// With one thread every hit is reported, in order, before the next `insert` or `propose`.
    /// Between threads, hits may be reordered, and are dropped rather than waited for.
    fn touch(&mut self, block: BlockId);

    /// Records hits in order. The cache may call this in place of [`touch`](Self::touch).
    fn touch_all(&mut self, blocks: &[BlockId]) {
        blocks.iter().for_each(|&block| self.touch(block));
    }

    /// Stops tracking `block`, which is tracked.
    fn remove(&mut self, block: BlockId, why: Departure);

    /// Evicts `block`, and starts tracking a new block that has its id. The cache may call this in
    /// place of [`remove`](Self::remove) and [`insert`](Self::insert).
    fn swap(&mut self, block: BlockId, info: BlockInfo) {
        self.remove(block, Departure::Evicted);
        self.insert(block, info);
    }

    /// Offers victims, best first, until `offer` breaks or every tracked block has been offered.
    ///
    /// Only tracked blocks may be offered, and none twice in one call. Proposing removes nothing:
    /// the cache calls [`remove`](Self::remove) for the blocks that it takes, which may be none.
    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>);

    /// Whether hits are reported late, which makes them cheaper. The cache asks once.
    ///
    /// If so, a hit only sets a bit in the block. When a block is offered with its bit set, the
    /// cache clears the bit, passes over the block, and calls `touch` once `propose` has returned.
    fn defers_hits(&self) -> bool {
        false
    }

    /// Gives `from`, which is tracked, the id `to`, which is not, and returns true. The block keeps
    /// its place in the order.
    ///
    /// After many blocks have left, the cache moves the rest to low ids in order to free its
    /// tables. The default refuses, and the cache then frees only the parts that are empty.
    fn rename(&mut self, from: BlockId, to: BlockId) -> bool {
        let _ = (from, to);
        false
    }

    /// Frees what it can, including what it knows of blocks that have left. No block is tracked.
    ///
    /// It is called when one of a pool's many caches becomes empty.
    fn release_memory(&mut self) {}

    /// The tracked block that shows how much the cache's memory is worth, if not the next victim.
    ///
    /// Of several caches, the one whose such block was used longest ago yields first. An evictor
    /// that evicts new blocks before old ones should name the least valuable of the old.
    fn coldest(&self) -> Option<Coldest> {
        None
    }
}

impl Evictor for Box<dyn Evictor> {
    fn insert(&mut self, block: BlockId, info: BlockInfo) {
        (**self).insert(block, info);
    }

    fn touch(&mut self, block: BlockId) {
        (**self).touch(block);
    }

    fn touch_all(&mut self, blocks: &[BlockId]) {
        (**self).touch_all(blocks);
    }

    fn remove(&mut self, block: BlockId, why: Departure) {
        (**self).remove(block, why);
    }

    fn swap(&mut self, block: BlockId, info: BlockInfo) {
        (**self).swap(block, info);
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        (**self).propose(offer);
    }

    fn defers_hits(&self) -> bool {
        (**self).defers_hits()
    }

    fn rename(&mut self, from: BlockId, to: BlockId) -> bool {
        (**self).rename(from, to)
    }

    fn release_memory(&mut self) {
        (**self).release_memory();
    }

    fn coldest(&self) -> Option<Coldest> {
        (**self).coldest()
    }
}
