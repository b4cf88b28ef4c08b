//! From measurements to the room that is left for the pools.

use std::time::{Duration, Instant};

use ebbpool_pool::RecentPeak;

use crate::holes::Holes;
use crate::limit::Limit;

/// The budget stays down for one or two such periods after unreported memory has fallen, so that a
/// cache is not filled and emptied between the batches of one operator.
const PEAK_PERIOD: Duration = Duration::from_millis(200);
/// Bytes that were reserved within this time may not have been touched yet.
const UNTOUCHED_FOR: Duration = Duration::from_secs(10);

/// The process and its pools at one moment, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Reading {
    pub(crate) used: u64,
    pub(crate) execution: u64,
    pub(crate) storage: u64,
    /// The extra headroom that tasks have asked for.
    pub(crate) extra: u64,
    /// What threads are waiting in the allocator to get.
    pub(crate) announced: u64,
}

impl Reading {
    /// What is used beyond what is charged. Bytes that are charged but untouched lower it.
    pub(crate) fn excess(&self) -> i64 {
        self.used as i64 - self.execution as i64 - self.storage as i64
    }

    /// What the process may be about to use.
    pub(crate) fn expected(&self) -> u64 {
        self.used + self.extra + self.announced
    }
}

#[derive(Debug)]
pub(crate) struct Estimate {
    limit: Limit,
    /// The recent reading in which tasks held the least, and its time.
    quietest: Option<(Reading, Instant)>,
    unreported: u64,
    holes: Holes,
    peak: RecentPeak,
    room: Option<u64>,
}

impl Estimate {
    pub(crate) fn new(limit: Limit) -> Self {
        Self {
            limit,
            quietest: None,
            unreported: 0,
            holes: Holes::default(),
            peak: RecentPeak::new(PEAK_PERIOD),
            room: None,
        }
    }

    pub(crate) fn unreported(&self) -> u64 {
        self.unreported
    }

    /// For when the cause of the last peak has gone.
    pub(crate) fn forget_peak(&mut self) {
        self.peak = RecentPeak::new(PEAK_PERIOD);
    }

    pub(crate) fn room(&self) -> u64 {
        self.room.unwrap_or(0)
    }

    /// Takes in a reading, and returns the room for the pools if that has moved.
    ///
    /// The room falls as soon as it is too large, to one step less than fits. It rises only by two
    /// steps or more, so noise does not move it.
    pub(crate) fn update(&mut self, reading: &Reading, now: Instant) -> Option<u64> {
        let (target, step) = (self.limit.target(), self.limit.step());
        self.unreported = self.unmask(reading, now);
        let holes = self.holes.update(reading.storage, self.unreported);
        // An allocation may never be touched, so only caches make way for it beforehand.
        let for_tasks = reading.execution + self.limit.least_budget();
        let announced = reading.announced.min(target.saturating_sub(for_tasks + self.unreported));
        self.peak.note(self.unreported - holes + announced, now);

        // The peak is likely to be the very step that the extra headroom is for.
        let expected = self.peak.get(now).max(self.unreported - holes + reading.extra);
        // A few holes are borne, since it would take a great many evictions to be rid of them.
        let excess_holes = holes.saturating_sub(self.limit.pause_level() - target);
        let fits = target.saturating_sub(expected + excess_holes);
        let deeper = self.holes.take_deeper_cut();
        let room = match self.room {
            Some(room) if fits < room => {
                let room = fits.saturating_sub(step);
                room.saturating_sub(deeper).max(room.min(for_tasks))
            }
            // Blocks that go into holes make room for more, so every byte is worth giving.
            Some(room) if excess_holes > 0 && fits > room + step / 4 => fits - step / 8,
            Some(room) if fits < room + 3 * step => return None,
            _ => fits.saturating_sub(step),
        };
        Some(*self.room.insert(room))
    }

    /// Takes in the readings before an eviction, and after it and a purge.
    pub(crate) fn note_eviction(&mut self, [before, after]: [&Reading; 2]) {
        self.holes.note_eviction(
            before.storage.saturating_sub(after.storage),
            after.excess() - before.excess(),
        );
    }

    /// The unreported memory. A reservation that has not been touched hides as much of it, and the
    /// pool must not hand those bytes out again. So what was seen while tasks held less is taken to
    /// be still there, as far as newer reservations could be hiding it.
    fn unmask(&mut self, reading: &Reading, now: Instant) -> u64 {
        let (quietest, since) = match self.quietest {
            Some((quietest, since)) if now - since < UNTOUCHED_FOR => {
                if reading.execution > quietest.execution + self.limit.step() {
                    (quietest, since)
                } else {
                    // The lower of the two, or small reservations would creep past.
                    let execution = reading.execution.min(quietest.execution);
                    let used = reading.used.saturating_sub(reading.execution - execution);
                    (Reading { used, execution, ..*reading }, now)
                }
            }
            _ => (*reading, now),
        };
        self.quietest = Some((quietest, since));
        let newer = (reading.execution - quietest.execution) as i64;
        let hidden = quietest.excess().min(reading.excess() + newer);
        reading.excess().max(hidden).max(0).unsigned_abs()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A limit of 1280 has a target of 1120 and a step of 10.
    struct Rig {
        estimate: Estimate,
        now: Instant,
        room: u64,
    }

    impl Rig {
        fn new() -> Self {
            let estimate = Estimate::new(Limit::new(1280, Some(160)));
            Self { estimate, now: Instant::now(), room: 0 }
        }

        /// Shows it `reading` every 10 ms for `millis`, and counts the moves.
        fn hold(&mut self, millis: u64, reading: Reading) -> usize {
            let mut moves = 0;
            for _ in 0..millis / 10 {
                self.now += Duration::from_millis(10);
                if let Some(room) = self.estimate.update(&reading, self.now) {
                    (self.room, moves) = (room, moves + 1);
                }
            }
            moves
        }
    }

    fn using(used: u64) -> Reading {
        Reading { used, ..Reading::default() }
    }

    #[test]
    fn the_room_falls_at_once_and_comes_back_after_the_peak() {
        let mut rig = Rig::new();
        rig.hold(10, using(100));
        assert_eq!(rig.room, 1010);
        rig.hold(10, using(700));
        assert_eq!(rig.room, 410);
        assert_eq!(rig.hold(190, using(100)), 0);
        assert_eq!(rig.hold(220, using(100)), 1);
        assert_eq!(rig.room, 1010);
    }

    #[test]
    fn neither_noise_nor_quick_swings_move_the_room() {
        for (low, high, millis) in [(100, 115, 1000), (100, 600, 150)] {
            let mut rig = Rig::new();
            rig.hold(10, using(high));
            let swing = |_| rig.hold(millis, using(low)) + rig.hold(10, using(high));
            assert_eq!((0..50).map(swing).sum::<usize>(), 0, "{low} to {high}");
        }
    }

    #[test]
    fn what_is_charged_is_not_counted_twice() {
        let mut rig = Rig::new();
        rig.hold(10, using(100));
        assert_eq!(rig.hold(1000, Reading { execution: 300, storage: 700, ..using(1100) }), 0);
    }

    #[test]
    fn a_reservation_that_is_untouched_hides_nothing() {
        let mut rig = Rig::new();
        rig.hold(10, using(400));
        assert_eq!(rig.hold(5000, Reading { execution: 700, ..using(400) }), 0);
        assert_eq!(rig.estimate.unreported(), 400);
    }

    #[test]
    fn the_room_comes_back_beside_a_task_that_never_lets_go() {
        let mut rig = Rig::new();
        let beside = |unreported: u64| Reading { execution: 400, ..using(400 + unreported) };
        rig.hold(10, using(100));
        rig.hold(1000, beside(600));
        rig.hold(410, beside(100));
        assert_eq!(rig.room, 1010);

        // If the task began during the burst, it takes longer to tell.
        let mut rig = Rig::new();
        rig.hold(10, using(600));
        rig.hold(10_500, beside(100));
        assert_eq!(rig.room, 1010);
    }

    #[test]
    fn an_allocation_that_is_only_announced_takes_nothing_from_tasks() {
        let mut rig = Rig::new();
        rig.hold(10, Reading { execution: 300, storage: 600, announced: 9000, ..using(1000) });
        assert_eq!(rig.room, 370);
    }

    /// A full cache yields to `more` unreported bytes, but no page leaves the process.
    fn fragment(more: u64) -> (Rig, Reading) {
        let mut rig = Rig::new();
        rig.hold(10, Reading { storage: 1010, ..using(1110) });
        let before = Reading { storage: 1010, ..using(1110 + more) };
        rig.hold(10, before);
        let after = Reading { storage: rig.room, ..before };
        rig.estimate.note_eviction([&before, &after]);
        (rig, after)
    }

    #[test]
    fn a_few_blocks_that_leave_only_holes_cost_no_more_blocks() {
        let (mut rig, reading) = fragment(30);
        assert_eq!((rig.room, rig.hold(1000, reading)), (980, 0));
    }

    #[test]
    fn many_such_blocks_make_the_next_cut_deeper_and_the_cache_then_fills_its_holes() {
        let (mut rig, reading) = fragment(100);
        rig.hold(10, reading);
        assert_eq!(rig.room, 550);

        // That has freed some pages. New blocks take none, as long as there are holes.
        let after = Reading { storage: 550, ..using(1150) };
        rig.estimate.note_eviction([&reading, &after]);
        for _ in 0..100 {
            rig.hold(10, Reading { storage: rig.room, ..after });
        }
        assert!(rig.room > 880, "{}", rig.room);
    }

    #[test]
    fn extra_headroom_and_the_peak_that_it_was_for_count_once() {
        let mut rig = Rig::new();
        rig.hold(10, using(400));
        rig.hold(10, Reading { extra: 300, ..using(100) });
        assert_eq!(rig.room, 710);
        rig.hold(10, Reading { extra: 500, ..using(100) });
        assert_eq!(rig.room, 510);
    }
}
