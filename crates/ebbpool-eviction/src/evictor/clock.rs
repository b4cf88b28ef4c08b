use std::ops::ControlFlow;

use super::{BlockId, BlockInfo, BlockMap, Departure, Evictor};

/// Evicts the oldest block that has not been hit since the hand last passed it.
///
/// A hit only sets a bit, so this is the fastest evictor, and its hit ratio is close to
/// [`Lru`](super::Lru)'s. The bit lives in the block: see [`Evictor::defers_hits`].
#[derive(Debug)]
pub struct Clock {
    /// A circular list. Entry 0 is the hand, and a block's entry is its index plus one.
    ring: BlockMap<Link>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Link {
    behind: u32,
    ahead: u32,
}

const HAND: u32 = 0;

fn entry(block: BlockId) -> u32 {
    u32::from(block) + 1
}

impl Clock {
    fn link(&mut self, entry: u32) -> &mut Link {
        &mut self.ring[BlockId::new(entry)]
    }

    #[inline(always)]
    fn put_behind_hand(&mut self, entry: u32) {
        let behind = std::mem::replace(&mut self.link(HAND).behind, entry);
        self.link(behind).ahead = entry;
        *self.link(entry) = Link { behind, ahead: HAND };
    }

    #[inline(always)]
    fn take_out(&mut self, entry: u32) {
        let Link { behind, ahead } = *self.link(entry);
        self.link(behind).ahead = ahead;
        self.link(ahead).behind = behind;
    }
}

impl Default for Clock {
    fn default() -> Self {
        let mut ring = BlockMap::default();
        ring.insert(BlockId::new(HAND), Link::default());
        Self { ring }
    }
}

impl Evictor for Clock {
    fn insert(&mut self, block: BlockId, _: BlockInfo) {
        self.ring.insert(BlockId::new(entry(block)), Link::default());
        self.put_behind_hand(entry(block));
    }

    fn touch(&mut self, block: BlockId) {
        self.take_out(entry(block));
        self.put_behind_hand(entry(block));
    }

    fn remove(&mut self, block: BlockId, _: Departure) {
        self.take_out(entry(block));
        self.ring.remove(BlockId::new(entry(block)));
    }

    fn swap(&mut self, block: BlockId, _: BlockInfo) {
        self.touch(block);
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        let mut entry = self.link(HAND).ahead;
        while entry != HAND && offer(BlockId::new(entry - 1)).is_continue() {
            entry = self.link(entry).ahead;
        }
    }

    fn defers_hits(&self) -> bool {
        true
    }

    fn rename(&mut self, from: BlockId, to: BlockId) -> bool {
        self.ring.rename(BlockId::new(entry(from)), BlockId::new(entry(to)));
        let Link { behind, ahead } = *self.link(entry(to));
        self.link(behind).ahead = entry(to);
        self.link(ahead).behind = entry(to);
        true
    }
}
