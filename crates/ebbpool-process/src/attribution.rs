//! Telling which task the unreported memory belongs to.
//!
//! A thread works for the task that it last checked or reserved for, and what it allocates is put
//! down to that task. That overstates, since a page fault says nothing of when the page is freed. So
//! no task is blamed for more than unreported memory has grown while it ran.

use std::cell::Cell;
use std::cmp::Reverse;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ebbpool_pool::Overrun;
use foldhash::HashMap;

use crate::{allocator, os};

/// The index of a pool among the monitor's, and the id of a task in it.
pub(crate) type TaskKey = (usize, u64);

/// Rises whenever a monitor wants threads to send in their counts.
static EPOCH: AtomicU64 = AtomicU64::new(1);

pub(crate) fn next_epoch() {
    EPOCH.fetch_add(1, Relaxed);
}

/// What a thread or a task has done, in bytes.
#[derive(Clone, Copy, Default)]
struct Counts {
    /// Allocated less freed, by the allocator's wrapper.
    allocated: i64,
    /// Touched for the first time, by page faults.
    touched: i64,
    /// Asked of the pool, outside a lease.
    asked: i64,
}

/// The task that a thread works for.
#[derive(Clone, Copy, Default)]
struct Work {
    /// With the id of its [`Attribution`], which is never 0.
    task: (u64, TaskKey),
    is_checked: bool,
    /// When its counts were last sent: the epoch, the unreported memory, and the counts, of which
    /// `asked` is what has been added since.
    epoch: u64,
    unreported: u64,
    counts: Counts,
}

thread_local! {
    static WORK: Cell<Work> = Cell::default();
}

pub(crate) struct Attribution {
    id: u64,
    records: Mutex<Records>,
}

#[derive(Default)]
struct Records {
    tasks: HashMap<TaskKey, Record>,
    unreported: u64,
    suspect: Option<Suspect>,
}

/// Of the tasks that have not been stopped, the likeliest to hold unreported memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Suspect {
    pub(crate) task: TaskKey,
    pub(crate) blame: u64,
    /// The blame of all those tasks together.
    pub(crate) blame_of_all: u64,
}

#[derive(Default)]
struct Record {
    /// The least unreported memory since the task began, what it held then, and its counts since.
    least: u64,
    held_then: u64,
    counts: Counts,
    blame: u64,
    overrun: Option<Overrun>,
}

/// What points to one task.
struct Evidence {
    task: TaskKey,
    /// How much unreported memory has grown while it ran.
    growth: u64,
    /// What it may have allocated without reserving, by three measures, the most telling first.
    measures: [u64; 3],
}

impl Attribution {
    pub(crate) fn new() -> Self {
        static IDS: AtomicU64 = AtomicU64::new(1);
        Self { id: IDS.fetch_add(1, Relaxed), records: Mutex::default() }
    }

    /// Notes that this thread works for `key`, and has `asked` for bytes on its behalf.
    ///
    /// Reading a thread's counts takes a system call, so that happens once in an epoch. Only for a
    /// task that `is_checked` does it also happen whenever the thread comes or goes.
    #[inline]
    pub(crate) fn note_work(&self, key: TaskKey, asked: u64, is_checked: bool) {
        let (mut work, task) = (WORK.get(), (self.id, key));
        let has_moved = work.task != task;
        if work.epoch != EPOCH.load(Relaxed) || (has_moved && (is_checked || work.is_checked)) {
            work = self.send(work);
        }
        work.counts.asked = work.counts.asked.saturating_add_unsigned(asked);
        WORK.set(Work { task, is_checked: is_checked || (work.is_checked && !has_moved), ..work });
    }

    /// Adds what this thread has done since the last time to the record of its task.
    #[cold]
    fn send(&self, work: Work) -> Work {
        let (allocated, touched) = (allocator::allocated_by_thread(), os::touched_by_thread());
        let mut records = self.records();
        if work.task.0 == self.id {
            let new = || Record { least: work.unreported, ..Record::default() };
            let counts = &mut records.tasks.entry(work.task.1).or_insert_with(new).counts;
            counts.allocated += allocated - work.counts.allocated;
            counts.touched += touched - work.counts.touched;
            counts.asked = counts.asked.saturating_add(work.counts.asked);
        }
        let (epoch, counts) = (EPOCH.load(Relaxed), Counts { allocated, touched, asked: 0 });
        Work { epoch, unreported: records.unreported, counts, ..work }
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
        let (mut ended, mut evidence) = (0, Vec::new());
        for (task, held) in holdings {
            match held {
                Some(held) => {
                    evidence.push(records.of(task).evidence(task, unreported, noise, held))
                }
                None => ended += records.tasks.remove(&task).map_or(0, |record| record.blame),
            }
        }
        records.unreported = unreported;
        records.share_out(evidence);
        ended
    }

    pub(crate) fn blame(&self, key: TaskKey) -> u64 {
        self.records().tasks.get(&key).map_or(0, |record| record.blame)
    }

    pub(crate) fn suspect(&self) -> Option<Suspect> {
        self.records().suspect
    }

    pub(crate) fn overrun(&self, key: TaskKey) -> Option<Overrun> {
        self.records().tasks.get(&key)?.overrun
    }

    pub(crate) fn note_stopped(&self, key: TaskKey, overrun: Overrun) {
        let mut records = self.records();
        records.of(key).overrun = Some(overrun);
        records.suspect = None;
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

    /// Gives the growth to the likeliest task as far as its counts go, then to the next, and so on.
    fn share_out(&mut self, mut evidence: Vec<Evidence>) {
        let mut left = evidence.iter().map(|it| it.growth).max().unwrap_or(0);
        let explains = |&by: &usize| evidence.iter().map(|it| it.bytes(by)).sum::<u64>() > left / 3;
        let by = (0..2).find(explains).unwrap_or(2);
        evidence.sort_by_key(|it| Reverse(it.likelihood(by)));

        let mut suspect = None;
        for evidence in evidence {
            let (task, blame) = (evidence.task, evidence.bytes(by).min(left));
            let record = self.of(task);
            (record.blame, left) = (blame, left - blame);
            if record.overrun.is_none() && blame > 0 {
                suspect.get_or_insert(Suspect { task, blame, blame_of_all: 0 }).blame_of_all +=
                    blame;
            }
        }
        self.suspect = suspect;
    }
}

impl Record {
    fn evidence(&mut self, task: TaskKey, unreported: u64, noise: u64, held: u64) -> Evidence {
        self.least = self.least.min(unreported);
        if unreported <= self.least + noise {
            (self.counts, self.held_then) = (Counts::default(), held);
        }
        let Counts { allocated, touched, asked } = self.counts;
        let reserved = held.saturating_sub(self.held_then) as i64;
        // The second clears a task that reserves, touches and frees buffer after buffer. It misses one
        // that reuses its buffers and leaks beside them, which the third does not.
        let measures = [allocated - reserved, touched - asked.max(reserved), touched - reserved];
        let measures = measures.map(|bytes| bytes.max(0).unsigned_abs());
        Evidence { task, growth: unreported - self.least, measures }
    }
}

impl Evidence {
    fn bytes(&self, by: usize) -> u64 {
        self.measures[by].min(self.growth)
    }

    /// Of two tasks that could both explain all of the growth, the one that has touched far more is
    /// seen to free what it touches.
    fn likelihood(&self, by: usize) -> u64 {
        let bytes = self.bytes(by) as f64;
        (bytes * (3.0 + bytes / self.measures[by].max(1) as f64)) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: [TaskKey; 2] = [(0, 0), (0, 1)];

    fn touched(touched: i64) -> Counts {
        Counts { touched, ..Counts::default() }
    }

    /// Two tasks begin at 100 unreported bytes, and have counted this much by the time it is `now`.
    fn blames(counts: [Counts; 2], held: [u64; 2], now: u64) -> [u64; 2] {
        let attribution = Attribution::new();
        attribution.update(100, 10, |_| None);
        KEYS.into_iter()
            .zip(counts)
            .for_each(|(key, it)| attribution.records().of(key).counts = it);
        attribution.update(now, 10, |(_, task)| Some(held[task as usize]));
        KEYS.map(|key| attribution.blame(key))
    }

    #[test]
    fn what_a_task_has_reserved_is_not_held_against_it() {
        assert_eq!(blames([touched(900), touched(300)], [900, 0], 400), [0, 300]);
        let buffers = Counts { asked: 400, ..touched(400) };
        assert_eq!(blames([buffers, touched(250)], [0, 0], 400), [0, 250]);
    }

    #[test]
    fn a_task_that_leaks_beside_the_buffers_that_it_reuses_is_blamed() {
        let leaking = Counts { asked: 9000, ..touched(300) };
        assert_eq!(blames([leaking, touched(20)], [0, 0], 400), [300, 0]);
    }

    #[test]
    fn nobody_is_blamed_while_unreported_memory_does_not_grow() {
        assert_eq!(blames([touched(9000), touched(500)], [0, 0], 105), [0, 0]);
    }

    #[test]
    fn growth_that_no_task_explains_is_nobodys() {
        assert_eq!(blames([touched(20), touched(5)], [0, 0], 900), [20, 5]);
    }

    #[test]
    fn a_task_that_frees_what_it_touches_is_cleared() {
        assert_eq!(blames([touched(9000), touched(400)], [0, 0], 500), [0, 400]);
        let counted = |allocated, touched| Counts { allocated, touched, asked: 0 };
        assert_eq!(blames([counted(3, 400), counted(397, 9000)], [0, 0], 500), [3, 397]);
    }

    #[test]
    fn a_task_that_has_just_begun_is_not_blamed_for_earlier_growth() {
        let attribution = Attribution::new();
        attribution.records().of(KEYS[0]).counts = touched(800);
        attribution.update(800, 10, |_| Some(0));
        attribution.records().of(KEYS[1]).counts = touched(9000);
        attribution.update(820, 10, |_| Some(0));
        let suspect = Suspect { task: KEYS[0], blame: 800, blame_of_all: 820 };
        assert_eq!(attribution.suspect(), Some(suspect));
        assert_eq!(attribution.update(820, 10, |key| (key == KEYS[1]).then_some(0)), 800);
    }
}
