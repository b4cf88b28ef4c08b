use std::fmt;
use std::ops::{Index, IndexMut};

use super::BlockId;

const PAGE: usize = u64::BITS as usize;

/// A small value for each block, for an [`Evictor`](super::Evictor) to keep its state in.
///
/// It is nearly as fast as a `Vec` indexed by id. Unlike one, it allocates and frees a page of 64
/// values at a time, so it never copies them all and it shrinks with the cache.
///
/// ```
/// # use ebbpool_eviction::{BlockId, BlockMap};
/// let (mut hits, block) = (BlockMap::default(), BlockId::new(7));
/// hits.insert(block, 0_u32);
/// hits[block] += 1;
/// assert_eq!((hits.remove(block), hits.get(block)), (1, 0));
/// ```
///
/// Indexing it with a block that has no value may panic.
pub struct BlockMap<T> {
    pages: Vec<Option<Box<Page<T>>>>,
    /// An empty page, so that a block that comes and goes alone allocates nothing.
    spare: Option<Box<Page<T>>>,
}

struct Page<T> {
    /// A bit for each value that has been inserted. The others are the default.
    present: u64,
    values: [T; PAGE],
}

impl<T: Copy + Default> BlockMap<T> {
    /// The block's value, or the default if it has none.
    #[inline]
    pub fn get(&self, block: BlockId) -> T {
        let page = self.pages.get(block.index() / PAGE).and_then(Option::as_deref);
        page.map_or_else(T::default, |page| page.values[block.index() % PAGE])
    }

    /// Gives the block a value.
    #[inline]
    pub fn insert(&mut self, block: BlockId, value: T) {
        let (page, at) = (block.index() / PAGE, block.index() % PAGE);
        let page = match self.pages.get_mut(page) {
            Some(Some(page)) => page,
            _ => self.add_page(page),
        };
        page.present |= 1 << at;
        page.values[at] = value;
    }

    #[cold]
    fn add_page(&mut self, page: usize) -> &mut Page<T> {
        self.pages.resize_with(self.pages.len().max(page + 1), || None);
        let empty = || Box::new(Page { present: 0, values: [T::default(); PAGE] });
        self.pages[page].insert(self.spare.take().unwrap_or_else(empty))
    }

    /// Takes the block's value, or returns the default if it has none.
    #[inline]
    pub fn remove(&mut self, block: BlockId) -> T {
        let Some(place) = self.pages.get_mut(block.index() / PAGE) else { return T::default() };
        let Some(page) = place else { return T::default() };
        page.present &= !(1 << (block.index() % PAGE));
        let value = std::mem::take(&mut page.values[block.index() % PAGE]);
        if page.present == 0 {
            self.spare = place.take();
        }
        value
    }

    /// Moves the value of `from`, if it has one, to `to`.
    pub fn rename(&mut self, from: BlockId, to: BlockId) {
        if self.present(from.index() / PAGE) & 1 << (from.index() % PAGE) != 0 {
            let value = self.remove(from);
            self.insert(to, value);
        }
    }
}

impl<T> BlockMap<T> {
    /// The block's value. If it has none, the result is `None` or a default that has to stay so.
    #[inline]
    pub(crate) fn get_mut(&mut self, block: BlockId) -> Option<&mut T> {
        Some(&mut self.pages.get_mut(block.index() / PAGE)?.as_mut()?.values[block.index() % PAGE])
    }

    /// The blocks that have a value and an index of `first` or more, in order of index.
    pub(crate) fn blocks_from(&self, first: usize) -> impl Iterator<Item = BlockId> {
        (first / PAGE..self.pages.len()).flat_map(move |page| {
            let wanted = u64::MAX << first.saturating_sub(page * PAGE);
            BlockId::in_mask(page * PAGE, self.present(page) & wanted)
        })
    }

    fn present(&self, page: usize) -> u64 {
        self.pages.get(page).and_then(Option::as_deref).map_or(0, |page| page.present)
    }
}

impl<T> Default for BlockMap<T> {
    fn default() -> Self {
        Self { pages: Vec::new(), spare: None }
    }
}

impl<T> Index<BlockId> for BlockMap<T> {
    type Output = T;

    #[inline]
    fn index(&self, block: BlockId) -> &T {
        let page = self.pages[block.index() / PAGE].as_ref().expect("the block has a value");
        &page.values[block.index() % PAGE]
    }
}

impl<T> IndexMut<BlockId> for BlockMap<T> {
    #[inline]
    fn index_mut(&mut self, block: BlockId) -> &mut T {
        let page = self.pages[block.index() / PAGE].as_mut().expect("the block has a value");
        &mut page.values[block.index() % PAGE]
    }
}

impl<T: fmt::Debug> fmt::Debug for BlockMap<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.blocks_from(0).map(|block| (block, &self[block]))).finish()
    }
}
