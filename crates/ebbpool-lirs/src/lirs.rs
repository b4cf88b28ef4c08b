//! The rules that move blocks between probation and the hot queue.

use std::ops::ControlFlow;

use ebbpool_eviction::{BlockId, BlockInfo, Departure, Evictor};

use crate::history::History;
use crate::queues::{Queue, Queues};

#[derive(Debug, Clone, Copy, Default)]
struct Block {
    weight: u64,
    tag: u32,
    used_at: u32,
    hot: bool,
}

/// Keeps the blocks that are used again soonest, and lets the rest pass through a short probation.
#[derive(Debug, Default)]
pub struct Lirs {
    blocks: Queues<Block>,
    history: History,
    now: u32,
    count: usize,
    /// By queue.
    weights: [u64; 2],
}

impl Lirs {
    fn probation_is_short(&self) -> bool {
        self.weights[0] <= self.weights[1] / 32
    }

    fn is_recent(&self, used_at: u32) -> bool {
        let age = |used_at| self.now.wrapping_sub(used_at);
        let coldest = self.blocks.oldest_first(Queue::Hot).next();
        coldest.is_none_or(|block| age(used_at) < age(self.blocks[block].used_at))
    }

    fn enter(&mut self, block: BlockId, hot: bool) {
        self.blocks[block].hot = hot;
        self.weights[usize::from(hot)] += self.blocks[block].weight;
        self.blocks.push(if hot { Queue::Hot } else { Queue::Probation }, block);
    }

    fn leave(&mut self, block: BlockId) {
        let Block { weight, hot, .. } = self.blocks[block];
        self.weights[usize::from(hot)] -= weight;
        self.blocks.unlink(block);
    }
}

impl Evictor for Lirs {
    fn insert(&mut self, block: BlockId, info: BlockInfo) {
        let tag = (info.hash >> 32) as u32;
        let hot = !self.probation_is_short()
            || self.history.recall(tag).is_some_and(|used_at| self.is_recent(used_at));
        self.now = self.now.wrapping_add(1);
        self.count += 1;
        self.blocks.set(block, Block { weight: info.weight, tag, used_at: self.now, hot });
        self.enter(block, hot);
    }

    fn touch(&mut self, block: BlockId) {
        let hot = self.blocks[block].hot || self.is_recent(self.blocks[block].used_at);
        self.now = self.now.wrapping_add(1);
        self.leave(block);
        self.blocks[block].used_at = self.now;
        self.enter(block, hot);
    }

    fn remove(&mut self, block: BlockId, _: Departure) {
        self.leave(block);
        self.history.record(self.blocks[block].tag, self.blocks[block].used_at, self.count);
        self.count -= 1;
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        while self.probation_is_short() {
            let Some(coldest) = self.blocks.oldest_first(Queue::Hot).next() else { break };
            self.leave(coldest);
            self.enter(coldest, false);
        }
        let queues = [Queue::Probation, Queue::Hot].into_iter();
        let _ = queues.flat_map(|queue| self.blocks.oldest_first(queue)).try_for_each(offer);
    }
}
