//! Two queues of blocks, linked through one array.

use std::ops::{Index, IndexMut};

use ebbpool_eviction::BlockId;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Queue {
    Probation = 0,
    Hot = 1,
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

fn node(block: BlockId) -> u32 {
    u32::from(block) + HEADS
}

impl<T: Copy + Default> Default for Queues<T> {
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
            self.nodes.resize(at + 1, self.nodes[0]);
        }
        self.nodes[at].item = item;
    }

    /// Makes a block that is in no queue the newest of `queue`.
    #[inline]
    pub(crate) fn push(&mut self, queue: Queue, block: BlockId) {
        let (head, at) = (queue as u32, node(block));
        let older = std::mem::replace(&mut self.nodes[head as usize].older, at);
        self.nodes[older as usize].newer = at;
        let node = &mut self.nodes[at as usize];
        (node.older, node.newer) = (older, head);
    }

    #[inline]
    pub(crate) fn unlink(&mut self, block: BlockId) {
        let Node { older, newer, .. } = self.nodes[node(block) as usize];
        self.nodes[older as usize].newer = newer;
        self.nodes[newer as usize].older = older;
    }

    #[inline]
    pub(crate) fn oldest_first(&self, queue: Queue) -> impl Iterator<Item = BlockId> {
        let mut at = queue as u32;
        std::iter::from_fn(move || {
            at = self.nodes[at as usize].newer;
            at.checked_sub(HEADS).map(BlockId::new)
        })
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
