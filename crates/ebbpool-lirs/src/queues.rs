//! Two queues of blocks, linked through one map.

use std::mem::replace;
use std::ops::{Index, IndexMut};

use ebbpool_eviction::{BlockId, BlockMap};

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

#[derive(Debug, Clone, Copy, Default)]
struct Node<T> {
    older: u32,
    newer: u32,
    item: T,
}

/// A `T` for each block, and the block's place in one of the queues.
#[derive(Debug)]
pub(crate) struct Queues<T> {
    nodes: BlockMap<Node<T>>,
    /// The newest node of each queue, in place of its head's `older`, since every hit needs it.
    newest: [u32; HEADS as usize],
}

#[inline]
fn node(block: BlockId) -> u32 {
    u32::from(block) + HEADS
}

impl<T: Copy + Default> Default for Queues<T> {
    fn default() -> Self {
        let mut nodes = BlockMap::default();
        for head in 0..HEADS {
            nodes.insert(BlockId::new(head), Node { newer: head, ..Node::default() });
        }
        Self { nodes, newest: [0, 1] }
    }
}

impl<T: Copy + Default> Queues<T> {
    /// Adds a block, which is in no queue yet.
    pub(crate) fn insert(&mut self, block: BlockId, item: T) {
        self.nodes.insert(BlockId::new(node(block)), Node { item, ..Node::default() });
    }

    /// Forgets a block that is in no queue.
    pub(crate) fn remove(&mut self, block: BlockId) {
        self.nodes.remove(BlockId::new(node(block)));
    }

    /// Gives a block that is in a queue another id.
    pub(crate) fn rename(&mut self, from: BlockId, to: BlockId) {
        let Node { older, newer, item } = self.nodes.remove(BlockId::new(node(from)));
        self.insert(to, item);
        self.link(older, node(to), newer);
    }

    /// The block after `block` in `queue`, or the oldest if `block` is `None`.
    #[inline]
    pub(crate) fn after(&self, queue: Queue, block: Option<BlockId>) -> Option<BlockId> {
        let at = block.map_or(queue as u32, node);
        self.nodes[BlockId::new(at)].newer.checked_sub(HEADS).map(BlockId::new)
    }

    #[inline]
    pub(crate) fn oldest(&self, queue: Queue) -> Option<BlockId> {
        self.after(queue, None)
    }

    #[inline]
    pub(crate) fn push_newest(&mut self, queue: Queue, block: BlockId) {
        self.link(self.newest[queue as usize], node(block), queue as u32);
    }

    /// Lets `change` edit the item of a block that is in a queue, and makes the block the newest of
    /// the queue that it returns. It looks each node up once, because every hit comes here.
    #[inline(always)]
    pub(crate) fn requeue(&mut self, block: BlockId, change: impl FnOnce(&mut T) -> Queue) {
        let at = node(block);
        let Node { older, newer, item } = &mut self.nodes[BlockId::new(at)];
        let head = change(item) as u32;
        let last = replace(&mut self.newest[head as usize], at);
        if last != at {
            let (older, newer) = (replace(older, last), replace(newer, head));
            self.nodes[BlockId::new(last)].newer = at;
            self.join(older, newer);
        }
    }

    #[inline]
    pub(crate) fn push_oldest(&mut self, queue: Queue, block: BlockId) {
        self.link(queue as u32, node(block), self.nodes[BlockId::new(queue as u32)].newer);
    }

    #[inline]
    pub(crate) fn unlink(&mut self, block: BlockId) {
        let Node { older, newer, .. } = self.nodes[BlockId::new(node(block))];
        self.join(older, newer);
    }

    #[inline]
    fn link(&mut self, older: u32, at: u32, newer: u32) {
        self.join(older, at);
        self.join(at, newer);
    }

    /// Makes two nodes neighbours.
    #[inline]
    fn join(&mut self, older: u32, newer: u32) {
        self.nodes[BlockId::new(older)].newer = newer;
        match self.newest.get_mut(newer as usize) {
            Some(newest) => *newest = older,
            None => self.nodes[BlockId::new(newer)].older = older,
        }
    }
}

impl<T> Index<BlockId> for Queues<T> {
    type Output = T;

    #[inline]
    fn index(&self, block: BlockId) -> &T {
        &self.nodes[BlockId::new(node(block))].item
    }
}

impl<T> IndexMut<BlockId> for Queues<T> {
    #[inline]
    fn index_mut(&mut self, block: BlockId) -> &mut T {
        &mut self.nodes[BlockId::new(node(block))].item
    }
}
