use std::ops::ControlFlow;

use lru::LruCache;

use super::{BlockId, BlockInfo, Departure, Evictor};

/// How many ids keep their entries after their blocks have left.
const LINGERING: usize = 4;
/// The most hits that are put off. It bounds the time that catching up takes.
const BACKLOG: usize = 1 << 14;

/// Evicts the least recently used block, as Spark does. The order is exact with one thread.
#[derive(Debug)]
pub struct Lru {
    order: LruCache<BlockId, ()>,
    /// The latest ids to be removed, oldest first, which are still in `order`. A cache soon uses
    /// them again, and moving an entry is much cheaper than freeing one and making another.
    removed: Vec<BlockId>,
    /// Hits that `order` does not show yet. Only a block's last hit matters, so putting them off
    /// until the order is needed spares most of the moves.
    backlog: Vec<BlockId>,
    /// For each block in `backlog`, where it comes last.
    last_hits: Vec<u16>,
}

impl Lru {
    #[inline]
    fn catch_up(&mut self) {
        // Without a branch, which the processor could not predict.
        let mut kept = 0;
        for at in 0..self.backlog.len() {
            let block = self.backlog[at];
            self.backlog[kept] = block;
            kept += usize::from(usize::from(self.last_hits[block.index()]) == at);
        }
        self.backlog.truncate(kept);
        self.backlog.drain(..).for_each(|block| _ = self.order.promote(&block));
    }
}

impl Default for Lru {
    fn default() -> Self {
        let (removed, backlog, last_hits) = Default::default();
        Self { order: LruCache::unbounded(), removed, backlog, last_hits }
    }
}

impl Evictor for Lru {
    fn insert(&mut self, block: BlockId, _: BlockInfo) {
        self.catch_up();
        self.last_hits.resize(self.last_hits.len().max(block.index() + 1), 0);
        self.removed.retain(|&removed| removed != block);
        self.order.get_or_insert(block, || ());
    }

    fn touch(&mut self, block: BlockId) {
        self.last_hits[block.index()] = self.backlog.len() as u16;
        self.backlog.push(block);
        if self.backlog.len() == BACKLOG {
            self.catch_up();
        }
    }

    fn remove(&mut self, block: BlockId, _: Departure) {
        if self.removed.len() == LINGERING {
            self.order.pop(&self.removed.remove(0));
        }
        self.removed.push(block);
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        self.catch_up();
        let blocks = self.order.iter().rev().map(|(&block, ())| block);
        let _ = blocks.filter(|block| !self.removed.contains(block)).try_for_each(offer);
    }
}
