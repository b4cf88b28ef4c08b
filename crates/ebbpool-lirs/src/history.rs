//! What is remembered of the keys that have left.

use crate::queues::Queue;
use crate::time::Time;

/// How many keys compete for the same slots.
const WAYS: usize = 4;

/// A key that has left.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ghost {
    pub(crate) used_at: Time,
    pub(crate) queue: Queue,
    /// False if it left for any other reason than lack of room.
    pub(crate) evicted: bool,
}

#[derive(Debug, Clone, Copy, Default)]
struct Slot {
    /// Bit 0: hot. Bit 1: evicted. Bits 2..32: those of the tag. 0 if the slot is empty.
    word: u32,
    used_at: Time,
}

const HOT: u32 = 1;
const EVICTED: u32 = 2;
const TAG: u32 = !(HOT | EVICTED);

/// Aligned so that it lies in one cache line.
#[derive(Debug, Clone, Copy, Default)]
#[repr(align(32))]
struct Set([Slot; WAYS]);

/// Sets are allocated this many at a time, when a key is first stored in one.
const PAGE: usize = 32;
/// A table this small does not shrink, so a small cache keeps its history through an ebb.
const SMALL_TABLE: usize = 8 * PAGE;
/// How many sets are moved to a new table for each key that is recorded.
const SETS_PER_STEP: usize = 4;

/// A set-associative table, whose sets are in the order of their tags. A full set forgets the key
/// that was used longest ago.
#[derive(Debug, Default)]
struct Table {
    sets: usize,
    pages: Vec<Option<Box<[Set; PAGE]>>>,
}

/// A table with 2 to 3 slots for each block in the cache. It is resized a few sets at a time.
#[derive(Debug, Default)]
pub(crate) struct History {
    table: Table,
    /// The table from before a resize, of which the first `moved` sets have been emptied.
    old: Table,
    moved: usize,
}

/// The bits of a tag that a slot keeps. They are never 0.
#[inline]
fn kept(tag: u32) -> u32 {
    (tag & TAG).max(!TAG + 1)
}

impl Table {
    #[inline]
    fn index(&self, word: u32) -> usize {
        ((u64::from(word & TAG) * self.sets as u64) >> u32::BITS) as usize
    }

    #[inline]
    fn set(&mut self, index: usize) -> Option<&mut [Slot; WAYS]> {
        Some(&mut self.pages.get_mut(index / PAGE)?.as_mut()?[index % PAGE].0)
    }

    #[inline]
    fn take(&mut self, tag: u32) -> Option<Slot> {
        self.set(self.index(tag))?
            .iter_mut()
            .find(|slot| slot.word & TAG == tag)
            .map(std::mem::take)
    }

    #[inline]
    fn store(&mut self, new: Slot, now: Time) {
        let index = self.index(new.word);
        let set = &mut self.pages[index / PAGE].get_or_insert_default()[index % PAGE].0;
        // Each way's age above its index: a maximum of integers needs no branch.
        let rank = |way: usize| {
            let age = if set[way].word == 0 { u32::MAX } else { now.since(set[way].used_at) };
            u64::from(age) * WAYS as u64 + way as u64
        };
        let oldest = (0..WAYS).map(rank).fold(0, u64::max) % WAYS as u64;
        set[oldest as usize] = new;
    }
}

impl History {
    /// Remembers a key that is leaving a cache of `blocks` blocks.
    #[inline]
    pub(crate) fn record(&mut self, tag: u32, ghost: Ghost, now: Time, blocks: usize) {
        let sets = self.table.sets;
        if self.old.sets > 0 {
            self.move_sets(now);
        } else if sets * WAYS < 2 * blocks || (sets > SMALL_TABLE && sets * WAYS > 3 * blocks) {
            self.resize(blocks, now);
        }
        let hot = if ghost.queue == Queue::Hot { HOT } else { 0 };
        let evicted = if ghost.evicted { EVICTED } else { 0 };
        let slot = Slot { word: kept(tag) | hot | evicted, used_at: ghost.used_at };
        // Writing all over the new table would allocate it before the old one has been freed.
        let is_moved = self.old.sets == 0 || self.old.index(slot.word) < self.moved;
        if is_moved { &mut self.table } else { &mut self.old }.store(slot, now);
    }

    /// Forgets a key, and returns what was known of it.
    #[inline]
    pub(crate) fn take(&mut self, tag: u32) -> Option<Ghost> {
        let tag = kept(tag);
        let Slot { word, used_at } = self.table.take(tag).or_else(|| self.old.take(tag))?;
        let queue = if word & HOT == 0 { Queue::Probation } else { Queue::Hot };
        Some(Ghost { used_at, queue, evicted: word & EVICTED != 0 })
    }

    #[cold]
    fn resize(&mut self, blocks: usize, now: Time) {
        let sets = (2 * blocks + blocks / 2).div_ceil(WAYS).max(self.table.sets.min(SMALL_TABLE));
        let table = Table { sets, pages: vec![None; sets.div_ceil(PAGE)] };
        (self.old, self.moved) = (std::mem::replace(&mut self.table, table), 0);
        self.move_sets(now);
    }

    #[cold]
    fn move_sets(&mut self, now: Time) {
        for index in self.moved..self.old.sets.min(self.moved + SETS_PER_STEP) {
            let slots = self.old.set(index).map(std::mem::take).unwrap_or_default();
            slots
                .iter()
                .filter(|slot| slot.word != 0)
                .for_each(|&slot| self.table.store(slot, now));
            if index % PAGE == PAGE - 1 {
                self.old.pages[index / PAGE] = None;
            }
        }
        self.moved += SETS_PER_STEP;
        if self.moved >= self.old.sets {
            self.old = Table::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(history: &mut History, keys: std::ops::Range<u32>, blocks: impl Fn(u32) -> usize) {
        let mut now = Time::default();
        for key in keys {
            now.tick();
            let ghost = Ghost { used_at: now, queue: Queue::Probation, evicted: true };
            history.record(tag(key), ghost, now, blocks(key));
        }
    }

    fn tag(key: u32) -> u32 {
        key.wrapping_mul(0x9e37_79b9)
    }

    #[test]
    fn it_is_bounded_and_keeps_the_newest_keys() {
        let mut history = History::default();
        record(&mut history, 0..100_000, |_| 1000);
        assert!(history.table.sets * WAYS <= 2500);
        assert!((99_000..100_000).all(|key| history.take(tag(key)).is_some()));
        assert!((0..90_000).all(|key| history.take(tag(key)).is_none()));
    }

    #[test]
    fn growing_forgets_nothing() {
        let mut history = History::default();
        record(&mut history, 0..1000, |key| key as usize + 1);
        assert!((0..1000).all(|key| history.take(tag(key)).is_some()));
    }
}
