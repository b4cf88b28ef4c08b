//! Finding the sleepers that wait for each other, by reduction as in the banker's algorithm.
//!
//! Suppose that every running holder lets go. A sleeper that could then be served may finish and
//! let go too, and so on. Whoever is left over is deadlocked.

use std::collections::{BTreeMap, BTreeSet};

use ebbpool_sync::ThreadId;

use super::Ticket;
use crate::need::{TaskFigures, Want};

/// A busy operator that has been asked to spill.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Awaited {
    pub(crate) operator: u64,
    pub(crate) task: u64,
    pub(crate) bytes: u64,
    /// The thread that has to run before it can spill, if there is one and it is known.
    pub(crate) thread: Option<ThreadId>,
    /// Whether it is taken to be held up for as long as any request of its task is.
    pub(crate) waits_with_task: bool,
}

/// A waiter that is short of memory.
pub(super) struct Short {
    pub(super) ticket: Ticket,
    pub(super) want: Want,
    pub(super) task: TaskFigures,
    pub(super) thread: Option<ThreadId>,
    pub(super) awaited: Vec<Awaited>,
    /// See [`Want::tolerance`].
    pub(super) tolerance: Option<u64>,
    /// If so, only a spill of its own task can help it.
    pub(super) is_over_cap: bool,
}

impl Short {
    pub(super) fn keeps_at_most(&self) -> u64 {
        self.awaited
            .iter()
            .map(|operator| operator.bytes)
            .fold(self.task.charge(), u64::saturating_add)
    }
}

/// What the task of each is charged. It counts as waiting even if another of its threads is
/// running.
pub(super) fn waiting_tasks(waiters: &[Short]) -> BTreeMap<u64, u64> {
    waiters.iter().map(|waiter| (waiter.task.id, waiter.task.charge())).collect()
}

/// The sleepers to tell, so that the rest can go on once those have let go.
pub(super) fn victims(mut sleepers: Vec<Short>) -> Vec<Ticket> {
    sleepers.sort_by_key(|sleeper| sleeper.tolerance);
    let mut waiting = waiting_tasks(&sleepers);
    let mut victims = Vec::new();
    loop {
        let stuck = reduce(&mut sleepers, &mut waiting);
        let Some(victim) = choose(&sleepers, stuck) else { return victims };
        let (ticket, task, is_over_cap) = (victim.ticket, victim.task.id, victim.is_over_cap);
        // A sibling that stayed would keep the task waiting, and doom another. But among threads
        // that wait for each other's operators, it is enough that one wakes.
        let is_told = |it: &mut Short| it.ticket == ticket || (it.task.id == task && !is_over_cap);
        victims.extend(sleepers.extract_if(.., is_told).map(|sleeper| sleeper.ticket));
        waiting.remove(&task);
    }
}

/// Removes every sleeper that may yet be served. Returns the bytes that the others keep.
fn reduce(sleepers: &mut Vec<Short>, waiting: &mut BTreeMap<u64, u64>) -> u64 {
    loop {
        let before = sleepers.len();
        let threads: BTreeSet<_> = sleepers.iter().filter_map(|sleeper| sleeper.thread).collect();
        let tasks: BTreeSet<_> = waiting.keys().copied().collect();
        let is_stuck = |operator: &Awaited| {
            operator.thread.is_some_and(|thread| threads.contains(&thread))
                || (operator.waits_with_task && tasks.contains(&operator.task))
        };

        // A waiting task can still spill, and a running one cannot free what a sleeper has locked.
        let mut kept = waiting.clone();
        let awaited = sleepers.iter().flat_map(|sleeper| &sleeper.awaited);
        for operator in awaited.map(|it| (it.operator, it)).collect::<BTreeMap<_, _>>().values() {
            let bytes = kept.entry(operator.task).or_insert(0);
            match (waiting.contains_key(&operator.task), is_stuck(operator)) {
                (true, false) => *bytes = bytes.saturating_sub(operator.bytes),
                (false, true) => *bytes += operator.bytes,
                _ => {}
            }
        }
        let mut stuck: u64 = kept.values().sum();
        let mut asleep = BTreeMap::<u64, usize>::new();
        sleepers.iter().for_each(|sleeper| *asleep.entry(sleeper.task.id).or_default() += 1);
        // A task lets go once the last of its sleepers has been served.
        let mut let_go = |&Short { task, .. }: &Short| {
            let is_last = *asleep.entry(task.id).and_modify(|count| *count -= 1).or_default() == 0;
            if is_last && waiting.remove(&task.id).is_some() { kept[&task.id] } else { 0 }
        };
        let will_spill = |it: &mut Short| it.is_over_cap && !it.awaited.iter().all(is_stuck);
        for served in sleepers.extract_if(.., will_spill) {
            stuck -= let_go(&served);
        }
        while let Some(served) = sleepers.pop_if(|sleeper| sleeper.tolerance >= Some(stuck)) {
            stuck -= let_go(&served);
        }
        if sleepers.len() == before || sleepers.is_empty() {
            return stuck;
        }
    }
}

/// The youngest whose memory would be enough for another task, or else the youngest that holds
/// any, or else the youngest.
fn choose(deadlocked: &[Short], stuck: u64) -> Option<&Short> {
    let nearest = deadlocked.last()?;
    let second = deadlocked.iter().rfind(|other| other.task.id != nearest.task.id);
    deadlocked.iter().max_by_key(|&Short { ticket, task, .. }| {
        let other = if task.id == nearest.task.id { second } else { Some(nearest) };
        let left = Some(stuck.saturating_sub(task.charge()));
        (other.is_some_and(|other| other.tolerance >= left), task.charge() > 0, *ticket)
    })
}
