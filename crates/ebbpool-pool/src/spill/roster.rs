//! Which tasks have spillable consumers, ranked so that a search visits only the largest.
//!
//! A task's rank is an upper bound on what it holds for each unit of weight. Growing past it
//! costs one lock-free push, and no more until a search has ranked the task again; shrinking
//! costs nothing, and is noticed when a search gets that far.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::ControlFlow;
use std::sync::{Arc, Weak};

use crossbeam_queue::SegQueue;
use ebbpool_sync::Mutex;
use ebbpool_sync::atomic::Ordering::Relaxed;
use ebbpool_sync::atomic::{AtomicU64, AtomicUsize};

use super::Source;
use crate::accounting::Alert;
use crate::task::TaskState;

/// The task has never had a spillable consumer.
const UNLISTED: u64 = u64::MAX;
/// The next search will rank the task.
const UNRANKED: u64 = u64::MAX - 1;

/// A task's own copy of its rank.
pub(crate) struct Rank(AtomicU64);

impl Default for Rank {
    fn default() -> Self {
        Self(AtomicU64::new(UNLISTED))
    }
}

/// A task's spillable consumers, oldest first.
pub(crate) type Sources = BTreeMap<u64, Arc<Source>>;

#[derive(Default)]
pub(crate) struct Roster {
    ranking: Mutex<Ranking>,
    /// The ids of tasks that have passed their rank.
    grown: SegQueue<u64>,
    /// How many tasks are listed. Relaxed: `announce` publishes it.
    count: AtomicUsize,
}

#[derive(Default)]
struct Ranking {
    entries: BTreeMap<u64, Entry>,
    /// The rank and the id of each entry.
    order: BTreeSet<(u64, u64)>,
}

struct Entry {
    task: Weak<TaskState>,
    rank: u64,
    sources: Sources,
}

impl Roster {
    pub(crate) fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    pub(super) fn add(&self, task: &Arc<TaskState>, source: Arc<Source>) {
        let Ranking { entries, order } = &mut *self.ranking.lock();
        let entry = entries.entry(task.id).or_insert_with(|| {
            task.rank.0.store(UNRANKED, Relaxed);
            order.insert((UNRANKED, task.id));
            Entry { task: Arc::downgrade(task), rank: UNRANKED, sources: Sources::new() }
        });
        entry.sources.insert(source.id, source);
        self.count.store(entries.len(), Relaxed);
    }

    pub(super) fn remove(&self, task: &TaskState, source: &Source) {
        let Ranking { entries, order } = &mut *self.ranking.lock();
        let Some(entry) = entries.get_mut(&task.id) else { return };
        entry.sources.remove(&source.id);
        if entry.sources.is_empty() {
            order.remove(&(entry.rank, task.id));
            entries.remove(&task.id);
            self.count.store(entries.len(), Relaxed);
        }
    }

    pub(crate) fn sources_of(&self, task: &TaskState) -> Sources {
        self.ranking.lock().entries.get(&task.id).map(|e| e.sources.clone()).unwrap_or_default()
    }

    /// Visits the tasks that hold more than `share` for each unit of weight, the largest first.
    pub(crate) fn visit_above(
        &self,
        share: u64,
        mut visit: impl FnMut(&Arc<TaskState>, &Sources) -> ControlFlow<()>,
    ) {
        // Declared first, so that no task ends under the lock.
        let mut seen = Vec::new();
        let mut ranking = self.ranking.lock();
        // Bounded, since a task that keeps growing would keep coming back.
        for id in std::iter::from_fn(|| self.grown.pop()).take(self.grown.len()) {
            seen.extend(ranking.rerank(id).map(|(task, _)| task));
        }
        let (floor, mut ceiling) = (Excluded((share, u64::MAX)), Unbounded);
        while let Some(&(bound, id)) = ranking.order.range((floor, ceiling)).next_back() {
            let ranked = ranking.rerank(id);
            if ranked.as_ref().is_none_or(|&(_, rank)| rank >= bound) {
                ceiling = Excluded((bound, id));
            }
            let Some((task, rank)) = ranked else { continue };
            let done = rank >= bound && visit(&task, &ranking.entries[&id].sources).is_break();
            seen.push(task);
            if done {
                return;
            }
        }
    }
}

impl Ranking {
    /// Makes a task's rank what it holds now, if it is still listed.
    fn rerank(&mut self, id: u64) -> Option<(Arc<TaskState>, u64)> {
        let entry = self.entries.get_mut(&id)?;
        let task = entry.task.upgrade()?;
        let mut rank = task.per_weight(task.holding.load().bytes());
        loop {
            task.rank.0.store(rank, Relaxed);
            // Of this and a grow, the later sees the earlier: we its bytes, or it the new rank.
            match task.per_weight(task.holding.meet().bytes()) {
                held if held > rank => rank = held,
                _ => break,
            }
        }
        if rank != entry.rank {
            self.order.remove(&(std::mem::replace(&mut entry.rank, rank), id));
            self.order.insert((rank, id));
        }
        Some((task, rank))
    }
}

impl TaskState {
    /// Follows up a grow outside a lease, or a new source: there may be more to spill than a
    /// waiter found when it looked.
    #[inline]
    pub(crate) fn announce(&self) {
        let rank = self.rank.0.load(Relaxed);
        if rank != UNLISTED {
            self.announce_listed(rank);
        }
    }

    fn announce_listed(&self, rank: u64) {
        // If the swap fails, whoever changed the rank has seen our bytes or asked for a new one.
        if self.per_weight(self.holding.load().bytes()) > rank
            && self.rank.0.compare_exchange(rank, UNRANKED, Relaxed, Relaxed).is_ok()
        {
            self.pool.roster.grown.push(self.id);
        }
        if self.pool.ledger.meet().has(Alert::Waiters) {
            self.pool.arbiter().rouse_hunters(self);
        }
    }
}
