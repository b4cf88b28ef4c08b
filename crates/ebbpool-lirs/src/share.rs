//! How much of the cache is on probation.
//!
//! Each queue has a margin: the blocks that it evicted last. A miss on one of them would have been
//! a hit had that queue been a little longer. The margins are equally wide, so moving bytes to the
//! queue whose margin is missed more often raises the hit ratio, until the two are level.

use crate::history::Ghost;
use crate::queues::{PerQueue, Queue};
use crate::time::Time;

/// The least and the greatest share. The first is plain LIRS, and the second is close to LRU.
const RANGE: (f64, f64) = (0.01, 0.9);
/// A margin spans one to two laps, and a lap is this part of the cache.
const LAPS_PER_CACHE: u64 = 16;
/// A miss in a margin moves this many times the block's weight.
const STEP: f64 = 2.0;
/// Keeps one heavy block, or any block of a tiny cache, from swinging the share.
const LONGEST_STEP: f64 = 1.0 / 16.0;

/// A queue evicts in order of last use, so a margin is all that it evicted of the blocks used
/// since some moment.
#[derive(Debug, Clone, Copy, Default)]
struct Margin {
    start: Time,
    /// Becomes `start` when the lap is complete.
    lap_start: Time,
    lap_weight: u64,
}

#[derive(Debug)]
pub(crate) struct Share {
    probation: f64,
    margins: PerQueue<Margin>,
}

impl Default for Share {
    fn default() -> Self {
        Self { probation: RANGE.0, margins: PerQueue::default() }
    }
}

impl Share {
    /// The weight that probation should have in a cache of weight `total`.
    #[inline]
    pub(crate) fn of(&self, total: u64) -> u64 {
        (self.probation * total as f64) as u64
    }

    #[inline]
    pub(crate) fn note_eviction(&mut self, ghost: Ghost, weight: u64, total: u64) {
        let margin = &mut self.margins[ghost.queue];
        margin.lap_weight += weight;
        if margin.lap_weight > total / LAPS_PER_CACHE {
            *margin = Margin { start: margin.lap_start, lap_start: ghost.used_at, lap_weight: 0 };
        }
    }

    /// Learns from a miss on a key that was evicted.
    #[inline]
    pub(crate) fn note_return(&mut self, ghost: Ghost, weight: u64, total: u64, now: Time) {
        if now.since(ghost.used_at) <= now.since(self.margins[ghost.queue].start) {
            let step = (STEP * weight as f64 / total as f64).min(LONGEST_STEP);
            let step = if ghost.queue == Queue::Probation { step } else { -step };
            self.probation = (self.probation + step).clamp(RANGE.0, RANGE.1);
        }
    }
}
