//! Two queues of blocks, linked through one array.

use std::ops::{Index, IndexMut};

use ebbpool_eviction::BlockId;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Queue {
    #[default]
    Probation,
    Hot,
}

/// A value for each queue.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct PerQueue<T>([T; 2]);

impl<T> Index<Queue> for PerQueue<T> {
    type Output = T;

    #[inline]
    fn index(&self, queue: Queue) -> &T {
        &self.0[queue as usize]
    }
}

impl<T> IndexMut<Queue> for PerQueue<T> {
    #[inline]
    fn index_mut(&mut self, queue: Queue) -> &mut T {
        &mut self.0[queue as usize]
    }
}

/// The first nodes are the heads of the circular lists, and the blocks' nodes follow.
const HEADS: u32 = 2;

#[derive(Debug, Clone, Copy)]
struct Node<T> {
    older: u32,
    newer: u32,
    item: T,
}

/// A `T` for each block, and the block's place in one of the queues.
#[derive(Debug)]
pub(crate) struct Queues<T> {
    nodes: Vec<Node<T>>,
}

#[inline]
fn node(block: BlockId) -> u32 {
    u32::from(block) + HEADS
}

impl<T: Default> Default for Queues<T> {
    fn default() -> Self {
        let head = |at| Node { older: at, newer: at, item: T::default() };
        Self { nodes: (0..HEADS).map(head).collect() }
    }
}

impl<T: Copy> Queues<T> {
    /// Stores the item of a block that is in no queue.
    pub(crate) fn set(&mut self, block: BlockId, item: T) {
        let at = node(block) as usize;
        if at >= self.nodes.len() {
            if at >= self.nodes.capacity() {
                // Doubling would leave up to half of the array unused.
                self.nodes.reserve_exact(at + at / 4 + 1 - self.nodes.len());
            }
            self.nodes.resize(at + 1, self.nodes[0]);
        }
        self.nodes[at].item = item;
    }

    /// The block after `block` in `queue`, or the oldest if `block` is `None`.
    #[inline]
    pub(crate) fn after(&self, queue: Queue, block: Option<BlockId>) -> Option<BlockId> {
        let at = block.map_or(queue as u32, node);
        self.nodes[at as usize].newer.checked_sub(HEADS).map(BlockId::new)
    }

    #[inline]
    pub(crate) fn oldest(&self, queue: Queue) -> Option<BlockId> {
        self.after(queue, None)
    }

    #[inline]
    pub(crate) fn push_newest(&mut self, queue: Queue, block: BlockId) {
        self.link(self.nodes[queue as usize].older, node(block), queue as u32);
    }

    #[inline]
    pub(crate) fn push_oldest(&mut self, queue: Queue, block: BlockId) {
        self.link(queue as u32, node(block), self.nodes[queue as usize].newer);
    }

    #[inline]
    pub(crate) fn unlink(&mut self, block: BlockId) {
        let Node { older, newer, .. } = self.nodes[node(block) as usize];
        self.nodes[older as usize].newer = newer;
        self.nodes[newer as usize].older = older;
    }

    #[inline]
    fn link(&mut self, older: u32, at: u32, newer: u32) {
        self.nodes[older as usize].newer = at;
        self.nodes[newer as usize].older = at;
        let node = &mut self.nodes[at as usize];
        (node.older, node.newer) = (older, newer);
    }
}

impl<T> Index<BlockId> for Queues<T> {
    type Output = T;

    #[inline]
    fn index(&self, block: BlockId) -> &T {
        &self.nodes[node(block) as usize].item
    }
}

impl<T> IndexMut<BlockId> for Queues<T> {
    #[inline]
    fn index_mut(&mut self, block: BlockId) -> &mut T {
        &mut self.nodes[node(block) as usize].item
    }
}
