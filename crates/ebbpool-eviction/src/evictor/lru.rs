use std::ops::ControlFlow;

use lru::LruCache;

use super::{BlockId, BlockInfo, Departure, Evictor};

/// How many ids keep their entries after their blocks have left.
const LINGERING: usize = 4;

/// Evicts the least recently used block, as Spark does. The order is exact with one thread.
#[derive(Debug)]
pub struct Lru {
    order: LruCache<BlockId, ()>,
    /// The latest ids to be removed, oldest first, which are still in `order`. A cache soon uses
    /// them again, and moving an entry is much cheaper than freeing one and making another.
    removed: Vec<BlockId>,
}

impl Default for Lru {
    fn default() -> Self {
        Self { order: LruCache::unbounded(), removed: Vec::new() }
    }
}

impl Evictor for Lru {
    fn insert(&mut self, block: BlockId, _: BlockInfo) {
        self.removed.retain(|&removed| removed != block);
        self.order.get_or_insert(block, || ());
    }

    fn touch(&mut self, block: BlockId) {
        self.order.promote(&block);
    }

    fn remove(&mut self, block: BlockId, _: Departure) {
        if self.removed.len() == LINGERING {
            self.order.pop(&self.removed.remove(0));
        }
        self.removed.push(block);
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        let blocks = self.order.iter().rev().map(|(&block, ())| block);
        let _ = blocks.filter(|block| !self.removed.contains(block)).try_for_each(offer);
    }
}
