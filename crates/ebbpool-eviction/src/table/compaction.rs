//! Giving a table's memory back after many blocks have left.
//!
//! Once about one slot in eight has been vacated, a pass goes down the chunks from the highest. It
//! moves each block to the lowest vacant slot and frees each chunk that it empties, until the two
//! ends meet. Then the index shrinks. A pass moves no more blocks than have left, and advances in
//! steps of bounded length, so the lock is never held for long.

use std::mem::{ManuallyDrop, take};
use std::sync::atomic::Ordering::Relaxed;

use super::chunks::{CHUNK, Detached};
use super::ids::{Phase, Progress};
use super::{Frozen, Ids, Table};
use crate::BlockId;

/// A pass begins when the slack is this part of the blocks.
const BLOCKS_PER_SLACK: usize = 8;
/// A step may pass over this many chunks that have been freed already.
const STEP: usize = 4096;
/// The part of a step that moving a block or freeing a chunk uses up.
const MOVE: usize = STEP / 64;
/// While compaction goes on, chunks are freed this many at a time, for one grace period.
const CHUNKS_PER_GRACE_PERIOD: usize = 256;

/// Chunks to be freed once the cache's lock has been released. Dropping it leaks them.
#[must_use = "this goes to `Table::free`"]
pub(crate) struct Garbage(ManuallyDrop<Vec<Detached>>);

impl Ids {
    /// The departures whose share of compaction may still have to be done.
    pub(crate) fn backlog(&self) -> u64 {
        (self.slack + self.compaction.slack) as u64
    }

    /// The last term pays for passing over chunks that are no longer there.
    #[inline]
    fn is_sparse(&self) -> bool {
        self.slack > CHUNK + (self.len() + self.end() / CHUNK) / BLOCKS_PER_SLACK
    }

    /// Keeps every block at its id until [`Table::resume_compaction`].
    pub(crate) fn pause_compaction(&mut self) {
        self.compaction.pauses += 1;
    }
}

impl<K, V> Table<K, V> {
    /// Whether [`compact`](Self::compact) may have work to do. It needs no lock.
    #[inline]
    pub(crate) fn needs_compaction(&self) -> bool {
        self.needs_compaction.load(Relaxed)
    }

    pub(crate) fn resume_compaction(&self, ids: &mut Ids) {
        ids.compaction.pauses -= 1;
        self.review(ids);
    }

    #[inline]
    pub(super) fn add_slack(&self, ids: &mut Ids, slots: usize) {
        ids.slack += slots;
        if ids.is_sparse() {
            self.review(ids);
        }
    }

    /// Takes one step, and returns the chunks that are ready to be freed.
    ///
    /// `rename` is asked before each block is moved to a new id, and may refuse.
    pub(crate) fn compact(
        &self,
        ids: &mut Ids,
        rename: impl FnMut(BlockId, BlockId) -> bool,
    ) -> Garbage {
        ids.compaction.phase = match ids.compaction.phase {
            phase if ids.compaction.pauses > 0 => phase,
            Phase::Idle if ids.is_sparse() => {
                (ids.compaction.slack, ids.compaction.stragglers) = (take(&mut ids.slack), 0);
                self.move_down(ids, ids.end() / CHUNK, rename)
            }
            Phase::Idle => Phase::Idle,
            Phase::Moving(chunk) => self.move_down(ids, chunk, rename),
            Phase::ShrinkingIndex => self.shrink_index(ids),
        };
        self.review(ids);
        let is_due = !self.needs_compaction() || ids.detached.len() >= CHUNKS_PER_GRACE_PERIOD;
        let chunks = if is_due { take(&mut ids.detached) } else { Vec::new() };
        Garbage(ManuallyDrop::new(chunks))
    }

    /// The chunks that compaction leaves, if it has ended and no slot is filled.
    pub(crate) fn detach_if_empty(&self, ids: &mut Ids) -> Option<Garbage> {
        (ids.len() == 0 && !self.needs_compaction() && ids.compaction.pauses == 0).then(|| {
            let chunks = 0..ids.end() / CHUNK;
            let pages =
                chunks.flat_map(|chunk| [self.slots.detach(chunk), self.lifetimes.detach(chunk)]);
            let mut garbage = take(ids).detached;
            garbage.extend(pages.chain([self.index.detach_first()]).flatten());
            Garbage(ManuallyDrop::new(garbage))
        })
    }

    /// Frees chunks, after waiting for any reader that may be in one.
    pub(crate) fn free(&self, Garbage(chunks): Garbage) {
        if !chunks.is_empty() {
            self.readers.wait_for_sections();
        }
        drop(ManuallyDrop::into_inner(chunks));
    }

    #[cold]
    fn review(&self, ids: &Ids) {
        let Progress { phase, pauses, .. } = ids.compaction;
        let has_work = pauses == 0 && (phase != Phase::Idle || ids.is_sparse());
        // Readers share this cache line, so it is written only when it changes.
        if self.needs_compaction() != has_work {
            self.needs_compaction.store(has_work, Relaxed);
        }
    }

    fn move_down(
        &self,
        ids: &mut Ids,
        mut chunk: usize,
        mut rename: impl FnMut(BlockId, BlockId) -> bool,
    ) -> Phase {
        let mut work = 0;
        while work < STEP {
            if chunk <= ids.lowest_vacant().index() / CHUNK + 1 {
                return self.shrink_index(ids);
            }
            chunk -= 1;
            for block in ids.filled_in(chunk) {
                let is_moved = self.try_move(ids, block, &mut rename);
                ids.compaction.stragglers += usize::from(!is_moved);
                work += MOVE;
            }
            if ids.filled_in(chunk).next().is_none()
                && let Some(slots) = self.slots.detach(chunk)
            {
                ids.detached.push(slots);
                ids.detached.extend(self.lifetimes.detach(chunk));
                work += MOVE;
            }
            work += 1;
        }
        Phase::Moving(chunk)
    }

    fn try_move(
        &self,
        ids: &mut Ids,
        from: BlockId,
        rename: impl FnOnce(BlockId, BlockId) -> bool,
    ) -> bool {
        let to = ids.lowest_vacant();
        if to > from || !self.header(ids, from).is_live() {
            return false;
        }
        let Ok(frozen) = self.freeze(ids, from, false) else { return false };
        if !rename(from, to) {
            self.unfreeze(ids, frozen);
            return false;
        }
        self.relocate(ids, frozen);
        true
    }

    /// Moves a frozen block to the lowest vacant slot, as if it replaced itself.
    fn relocate(&self, ids: &mut Ids, Frozen(from): Frozen) {
        let (old, slot) = self.slot(ids, from);
        let (hash, weight, was_hit) = (old.hash(), old.weight(), old.load().was_hit());
        let lifetime = self.lifetime(ids, from).map(|lifetime| lifetime.get());
        // SAFETY: a frozen slot is filled, is not live and has no pins.
        let block = unsafe { slot.empty() };
        let to = self.fill(ids, block, lifetime);
        self.index.replace(ids.guard(), hash, from, to);
        self.header(ids, to).publish(hash, weight, lifetime.is_some(), was_hit);
        ids.give_back(from);
    }

    fn shrink_index(&self, ids: &mut Ids) -> Phase {
        // A straggler's id may be too high for a smaller index, which sends it to the second level.
        if ids.compaction.stragglers > self.index.capacity() / 64
            || !self.index.is_sparse(ids.len())
        {
            return Phase::Idle;
        }
        let detached = self.index.shrink(ids.guard());
        ids.detached.extend(detached);
        Phase::ShrinkingIndex
    }
}
