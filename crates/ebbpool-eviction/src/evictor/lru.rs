use std::ops::ControlFlow;

use lru::LruCache;

use super::{BlockId, BlockInfo, Departure, Evictor};

/// Evicts the least recently used block, as Spark does. The order is exact with one thread.
#[derive(Debug)]
pub struct Lru(LruCache<BlockId, ()>);

impl Default for Lru {
    fn default() -> Self {
        Self(LruCache::unbounded())
    }
}

impl Evictor for Lru {
    fn insert(&mut self, block: BlockId, _: BlockInfo) {
        self.0.put(block, ());
    }

    fn touch(&mut self, block: BlockId) {
        self.0.promote(&block);
    }

    fn remove(&mut self, block: BlockId, _: Departure) {
        self.0.pop(&block);
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        let _ = self.0.iter().rev().try_for_each(|(&block, ())| offer(block));
    }
}
