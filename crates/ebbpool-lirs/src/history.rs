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

/// A set-associative table with 2 to 2.5 slots for each block that the cache has held at once.
/// A full set forgets the key that was used longest ago.
#[derive(Debug, Default)]
pub(crate) struct History {
    sets: Vec<Set>,
}

/// The bits of a tag that a slot keeps. They are never 0.
#[inline]
fn kept(tag: u32) -> u32 {
    (tag & TAG).max(!TAG + 1)
}

impl History {
    /// Remembers a key that is leaving a cache of `blocks` blocks.
    #[inline]
    pub(crate) fn record(&mut self, tag: u32, ghost: Ghost, now: Time, blocks: usize) {
        if self.sets.len() * WAYS < 2 * blocks {
            self.resize((2 * blocks + blocks / 2).div_ceil(WAYS), now);
        }
        let hot = if ghost.queue == Queue::Hot { HOT } else { 0 };
        let evicted = if ghost.evicted { EVICTED } else { 0 };
        self.store(Slot { word: kept(tag) | hot | evicted, used_at: ghost.used_at }, now);
    }

    /// Forgets a key, and returns what was known of it.
    #[inline]
    pub(crate) fn take(&mut self, tag: u32) -> Option<Ghost> {
        let tag = kept(tag);
        let slot = self.set(tag)?.iter_mut().find(|slot| slot.word & TAG == tag)?;
        let Slot { word, used_at } = std::mem::take(slot);
        let queue = if word & HOT == 0 { Queue::Probation } else { Queue::Hot };
        Some(Ghost { used_at, queue, evicted: word & EVICTED != 0 })
    }

    #[inline]
    fn set(&mut self, word: u32) -> Option<&mut [Slot; WAYS]> {
        let index = (u64::from(word & TAG) * self.sets.len() as u64) >> u32::BITS;
        self.sets.get_mut(index as usize).map(|set| &mut set.0)
    }

    #[inline]
    fn store(&mut self, new: Slot, now: Time) {
        let set = self.set(new.word).expect("the table is sized before a key is stored");
        // Each way's age above its index: a maximum of integers needs no branch.
        let rank = |way: usize| {
            let age = if set[way].word == 0 { u32::MAX } else { now.since(set[way].used_at) };
            u64::from(age) * WAYS as u64 + way as u64
        };
        let oldest = (0..WAYS).map(rank).fold(0, u64::max) % WAYS as u64;
        set[oldest as usize] = new;
    }

    #[cold]
    fn resize(&mut self, sets: usize, now: Time) {
        let old = std::mem::replace(&mut self.sets, vec![Set::default(); sets]);
        for slot in old.iter().flat_map(|set| set.0).filter(|slot| slot.word != 0) {
            self.store(slot, now);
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
        assert!(history.sets.len() * WAYS <= 2500);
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
