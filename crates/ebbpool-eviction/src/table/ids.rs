//! Which slots are in use, and how far a table is from having no more of them than it needs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::chunks::{CHUNK, Detached, Guard};
use crate::BlockId;

const FULL: u64 = u64::MAX >> (64 - CHUNK);
/// The index cannot encode an id that is any higher.
const MOST_CHUNKS: usize = (1 << 31) / CHUNK;

/// The part of a table that is kept under the cache's lock. Borrowing it shows that the lock is held.
#[derive(Debug, Default)]
pub(crate) struct Ids {
    /// For each chunk of slots, a bit for each slot that is filled.
    filled: Vec<u64>,
    /// The chunks that are not full. The lowest is used first, so that the highest can be freed.
    open: BinaryHeap<Reverse<u32>>,
    len: usize,
    /// How many slots have been vacated and not filled again since compaction last began.
    pub(super) slack: usize,
    pub(super) compaction: Progress,
    /// Chunks that readers may still be in.
    pub(super) detached: Vec<Detached>,
}

/// How far [compaction](super::compaction) has got.
#[derive(Debug, Default)]
pub(super) struct Progress {
    pub(super) phase: Phase,
    /// The slack with which the latest pass began.
    pub(super) slack: usize,
    /// The blocks that the latest pass could not move.
    pub(super) stragglers: usize,
    /// While this is above 0, no block changes its id.
    pub(super) pauses: usize,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Idle,
    /// The chunks from this one up have been visited.
    Moving(usize),
    ShrinkingIndex,
}

impl Ids {
    /// The number of slots that are filled.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// A number above every id in use.
    #[inline]
    pub(crate) fn end(&self) -> usize {
        self.filled.len() * CHUNK
    }

    #[inline]
    pub(super) fn guard(&self) -> Guard<'_> {
        // SAFETY: taking chunks out of `detached` needs `&mut self`.
        unsafe { Guard::new(self) }
    }

    /// The id that [`take`](Self::take) would return.
    #[inline]
    pub(super) fn lowest_vacant(&self) -> BlockId {
        let in_chunk = |&Reverse(chunk): &Reverse<u32>| {
            chunk * CHUNK as u32 + self.filled[chunk as usize].trailing_ones()
        };
        BlockId::new(self.open.peek().map_or(self.end() as u32, in_chunk))
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> BlockId {
        let id = self.lowest_vacant();
        let chunk = id.index() / CHUNK;
        if chunk == self.filled.len() {
            assert!(chunk < MOST_CHUNKS, "a cache holds at most 2^31 blocks");
            self.filled.push(0);
            self.open.push(Reverse(chunk as u32));
        }
        self.filled[chunk] |= 1 << (id.index() % CHUNK);
        if self.filled[chunk] == FULL {
            self.open.pop();
        }
        self.len += 1;
        id
    }

    #[inline]
    pub(super) fn give_back(&mut self, id: BlockId) {
        let chunk = id.index() / CHUNK;
        if self.filled[chunk] == FULL {
            self.open.push(Reverse(chunk as u32));
        }
        self.filled[chunk] &= !(1 << (id.index() % CHUNK));
        self.len -= 1;
    }

    /// The filled slots of a chunk, as they are now.
    pub(super) fn filled_in(&self, chunk: usize) -> impl Iterator<Item = BlockId> + use<> {
        BlockId::in_mask(chunk * CHUNK, self.filled[chunk])
    }
}
