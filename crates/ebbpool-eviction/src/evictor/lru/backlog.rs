//! Hits that the order does not show yet.
//!
//! Only a block's last hit matters, so putting hits off until the order is needed spares most of the
//! moves.

use std::hint::select_unpredictable;

use crate::{BlockId, BlockMap};

/// The most hits that are put off. It bounds the time that catching up takes.
const LONGEST: usize = (1 << 16) - GROUP;
/// With more blocks than this each move misses the processor's caches, so half as many are put off.
const MANY_BLOCKS: usize = 1 << 19;
/// How many hits are taken in, or passed on, together.
const GROUP: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Backlog {
    hits: Vec<BlockId>,
    /// For each tracked block that is in `hits`, how many entries lead up to and include its last.
    /// It is 0 for a block that is not tracked.
    ends: BlockMap<u16>,
    blocks: usize,
}

impl Backlog {
    /// Call it only while there are no hits, since they may name an earlier block with this id.
    #[inline]
    pub(super) fn track(&mut self, block: BlockId) {
        self.ends.insert(block, 0);
        self.blocks += 1;
    }

    #[inline]
    pub(super) fn forget(&mut self, block: BlockId) {
        self.ends.remove(block);
        self.blocks -= 1;
        if self.blocks == 0 {
            self.hits = Vec::new();
        }
    }

    /// Adds hits, and may [`drain`](Self::drain) earlier ones to `apply`.
    #[inline]
    pub(super) fn add(&mut self, blocks: &[BlockId], mut apply: impl FnMut(&[BlockId])) {
        for blocks in blocks.chunks(GROUP) {
            if self.hits.len() + blocks.len() > self.longest() {
                // If a hit on every block leaves a third of it free, nothing need move.
                if 3 * self.blocks <= 2 * LONGEST {
                    self.drop_repeats()
                } else {
                    self.drain(&mut apply)
                }
            }
            for (&block, end) in blocks.iter().zip(self.hits.len() + 1..) {
                self.ends[block] = end as u16;
            }
            let len = self.hits.len();
            if len + blocks.len() > self.hits.capacity() {
                self.hits.reserve_exact(len.min(self.longest() - len).max(blocks.len()));
            }
            self.hits.extend_from_slice(blocks);
        }
    }

    /// Passes on the last hit of each block, oldest first.
    #[inline]
    pub(super) fn drain(&mut self, apply: impl FnMut(&[BlockId])) {
        if !self.hits.is_empty() {
            self.drop_repeats();
            self.hits.chunks(GROUP).for_each(apply);
            self.hits.clear();
            self.hits.shrink_to(self.longest());
        }
    }

    /// Keeps only the last hit of each tracked block.
    fn drop_repeats(&mut self) {
        let (hits, mut kept) = (&mut self.hits[..], 0);
        for at in 0..hits.len() {
            let block = hits[at];
            let Some(end) = self.ends.get_mut(block) else { continue };
            // Without a branch, which the processor could not predict.
            let is_last = usize::from(*end) == at + 1;
            *end = select_unpredictable(is_last, kept as u16 + 1, *end);
            hits[kept] = block;
            kept += usize::from(is_last);
        }
        self.hits.truncate(kept);
    }

    /// In proportion to the blocks, so that a small cache stays small.
    #[inline]
    fn longest(&self) -> usize {
        let most = if self.blocks > MANY_BLOCKS { LONGEST / 2 } else { LONGEST };
        (3 * self.blocks).next_power_of_two().clamp(4 * GROUP, most)
    }
}
