//! Telling which task the unreported memory belongs to.
//!
//! A thread works for the task that it last checked or reserved for, and what it allocates is put
//! down to that task. That overstates, since a task may free on one thread what it allocated on
//! another. So no task is blamed for more than unreported memory has grown while it ran.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ebbpool_pool::Overrun;
use foldhash::HashMap;

use crate::{allocator, os};

/// The index of a pool among the monitor's, and the id of a task in it.
pub(crate) type TaskKey = (usize, u64);

/// Bytes by the allocator's count, which is net, and by page faults, which are not.
type Counts = [i64; 2];
type Meter = [AtomicI64; 2];

pub(crate) struct Attribution {
    /// Tells its tasks from those of another monitor.
    id: u64,
    /// Rises whenever the monitor wants threads to send in their counts.
    epoch: AtomicU64,
    records: Mutex<Records>,
}

#[derive(Default)]
struct Records {
    tasks: HashMap<TaskKey, Record>,
    unreported: u64,
    suspect: Option<TaskKey>,
}

#[derive(Default)]
struct Record {
    meter: Arc<Meter>,
    /// The least unreported memory since the task began, with its counts and what it held then.
    least: u64,
    counts_then: Counts,
    held_then: u64,
    blame: u64,
    overrun: Option<Overrun>,
}

/// The task that this thread works for.
struct Work {
    task: (u64, TaskKey),
    epoch: u64,
    /// Where its counts go, and what they were when last sent.
    metered: Option<(Arc<Meter>, Counts)>,
}

thread_local! {
    static WORK: RefCell<Option<Work>> = const { RefCell::new(None) };
}

impl Attribution {
    pub(crate) fn new() -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self { id: IDS.fetch_add(1, Relaxed), epoch: AtomicU64::new(0), records: Mutex::default() }
    }

    /// Notes that this thread works for `key`. Reading its counts takes a system call. So unless
    /// they are wanted `at_once`, that begins only when the task has outlived an epoch.
    #[inline]
    pub(crate) fn note_work(&self, key: TaskKey, at_once: bool) {
        let (task, epoch) = ((self.id, key), self.epoch.load(Relaxed));
        _ = WORK.try_with(|work| {
            let mut work = work.borrow_mut();
            let same = work.as_ref().filter(|work| work.task == task);
            if same.is_some_and(|it| it.epoch == epoch && (it.metered.is_some() || !at_once)) {
                return;
            }
            let is_metered = at_once || same.is_some();
            let previous = work.take().and_then(|work| work.metered);
            let needs_counts = is_metered || previous.is_some();
            let metered = needs_counts.then(|| self.send(previous, is_metered.then_some(key)));
            *work = Some(Work { task, epoch, metered: metered.flatten() });
        });
    }

    /// Sends this thread's counts to the `previous` meter, and starts on that of `next`.
    #[cold]
    fn send(
        &self,
        previous: Option<(Arc<Meter>, Counts)>,
        next: Option<TaskKey>,
    ) -> Option<(Arc<Meter>, Counts)> {
        let counts = [allocator::allocated_by_thread(), os::touched_by_thread()];
        if let Some((meter, sent)) = previous {
            (0..2).for_each(|i| _ = meter[i].fetch_add(counts[i].wrapping_sub(sent[i]), Relaxed));
        }
        Some((self.records().of(next?).meter.clone(), counts))
    }

    pub(crate) fn next_epoch(&self) {
        self.epoch.fetch_add(1, Relaxed);
    }

    pub(crate) fn len(&self) -> usize {
        self.records().tasks.len()
    }

    /// Shares out the growth of `unreported` memory, ignoring up to `noise`. `held` gives what a task
    /// has reserved, or `None` once it has ended. Returns the blame of the tasks that have ended.
    pub(crate) fn update(
        &self,
        unreported: u64,
        noise: u64,
        held: impl Fn(TaskKey) -> Option<u64>,
    ) -> u64 {
        // `held` may end a task, which should not happen under our lock.
        let keys: Vec<_> = self.records().tasks.keys().copied().collect();
        let holdings: Vec<_> = keys.into_iter().map(|key| (key, held(key))).collect();

        let mut records = self.records();
        let (mut ended, mut growth, mut grown) = (0, 0, Vec::new());
        for (key, held) in holdings {
            let Some(held) = held else {
                ended += records.tasks.remove(&key).map_or(0, |record| record.blame);
                continue;
            };
            let record = records.of(key);
            grown.push((key, record.grown(unreported, noise, held)));
            growth = growth.max(unreported - record.least);
        }

        // The allocator's counts are the better ones, where they explain a fair part of the growth.
        let by = usize::from(grown.iter().all(|(_, bytes)| bytes[0] <= growth / 4));
        let total: u64 = grown.iter().map(|(_, bytes)| bytes[by]).sum();
        for (key, bytes) in grown {
            let share = u128::from(bytes[by]) * u128::from(growth) / u128::from(total.max(1));
            records.of(key).blame = bytes[by].min(share as u64);
        }
        let running = records.tasks.iter().filter(|(_, it)| it.overrun.is_none() && it.blame > 0);
        records.suspect = running.max_by_key(|(_, record)| record.blame).map(|(&key, _)| key);
        records.unreported = unreported;
        ended
    }

    pub(crate) fn blame(&self, key: TaskKey) -> u64 {
        self.records().tasks.get(&key).map_or(0, |record| record.blame)
    }

    /// The task with the most blame that has not been stopped, and its blame.
    pub(crate) fn suspect(&self) -> Option<(TaskKey, u64)> {
        let records = self.records();
        records.suspect.and_then(|key| Some((key, records.tasks.get(&key)?.blame)))
    }

    pub(crate) fn overrun(&self, key: TaskKey) -> Option<Overrun> {
        self.records().tasks.get(&key)?.overrun
    }

    pub(crate) fn note_stopped(&self, key: TaskKey, overrun: Overrun) {
        self.records().of(key).overrun = Some(overrun);
    }

    fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Records {
    fn of(&mut self, key: TaskKey) -> &mut Record {
        self.tasks
            .entry(key)
            .or_insert_with(|| Record { least: self.unreported, ..Record::default() })
    }
}

impl Record {
    /// What the task has allocated beyond its reservations since unreported memory was at its least.
    fn grown(&mut self, unreported: u64, noise: u64, held: u64) -> [u64; 2] {
        let counts = self.meter.each_ref().map(|count| count.load(Relaxed));
        self.least = self.least.min(unreported);
        if unreported <= self.least + noise {
            (self.counts_then, self.held_then) = (counts, held);
        }
        let reserved = held.saturating_sub(self.held_then);
        [0, 1].map(|i| {
            let bytes = counts[i].wrapping_sub(self.counts_then[i]).max(0).unsigned_abs();
            bytes.saturating_sub(reserved).min(unreported - self.least)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: [TaskKey; 2] = [(0, 1), (0, 2)];

    /// Two tasks begin at 100 unreported bytes, and have counted this much by the time it is `now`.
    fn blames(counts: [Counts; 2], held: [u64; 2], now: u64) -> [u64; 2] {
        let attribution = Attribution::new();
        attribution.update(100, 10, |_| None);
        for (key, counts) in KEYS.into_iter().zip(counts) {
            attribution.records().of(key).meter = Arc::new(counts.map(AtomicI64::new));
        }
        attribution.update(now, 10, |(_, task)| Some(held[task as usize - 1]));
        KEYS.map(|key| attribution.blame(key))
    }

    #[test]
    fn what_a_task_has_reserved_is_not_held_against_it() {
        assert_eq!(blames([[0, 900], [0, 300]], [900, 0], 400), [0, 300]);
    }

    #[test]
    fn nobody_is_blamed_while_unreported_memory_does_not_grow() {
        assert_eq!(blames([[0, 9000], [500, 0]], [0, 0], 105), [0, 0]);
    }

    #[test]
    fn growth_that_no_task_explains_is_nobodys() {
        assert_eq!(blames([[0, 20], [0, 5]], [0, 0], 900), [20, 5]);
    }

    #[test]
    fn the_allocators_counts_clear_a_task_that_frees_what_it_allocates() {
        assert_eq!(blames([[3, 9000], [397, 400]], [0, 0], 500), [3, 397]);
    }

    #[test]
    fn a_task_that_has_just_begun_is_not_blamed_for_earlier_growth() {
        let attribution = Attribution::new();
        let touch = |key, bytes| attribution.records().of(key).meter[1].fetch_add(bytes, Relaxed);
        touch(KEYS[0], 800);
        attribution.update(800, 10, |_| Some(0));
        touch(KEYS[1], 9000);
        attribution.update(820, 10, |_| Some(0));
        assert_eq!(attribution.suspect(), Some((KEYS[0], 800)));
        assert_eq!(attribution.update(820, 10, |key| (key == KEYS[1]).then_some(0)), 800);
    }
}
