//! Every spillable operator, indexed so that a search visits only likely victims.
//!
//! A task's rank is an upper bound on what it holds for each unit of weight. Growing past it costs
//! one lock-free push, and no more until a search has ranked the task again; shrinking costs
//! nothing, and is noticed when a search gets that far. Within a task, the operators that have not
//! been locked since the last search are indexed by size.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::ControlFlow::{self, Continue};
use std::sync::{Arc, Weak};

use crossbeam_queue::SegQueue;
use ebbpool_sync::Mutex;
use ebbpool_sync::atomic::Ordering::Relaxed;
use ebbpool_sync::atomic::{AtomicU64, AtomicUsize};

use super::SpillLock;
use crate::need::TaskFigures;
use crate::task_counter::TaskCounter;

/// The task has never had a spillable operator.
const UNLISTED: u64 = u64::MAX;
/// The next search will rank the task.
const UNRANKED: u64 = u64::MAX - 1;

/// A task's own copy of its rank.
pub(crate) struct Rank(AtomicU64);

impl Rank {
    #[inline]
    pub(crate) fn new() -> Self {
        Self(AtomicU64::new(UNLISTED))
    }

    #[inline]
    pub(crate) fn is_listed(&self) -> bool {
        self.0.load(Relaxed) != UNLISTED
    }
}

/// What the registry needs of a task.
pub(crate) trait Ranked {
    fn counter(&self) -> &TaskCounter;

    fn rank(&self) -> &Rank;
}

pub(crate) struct Registry<T> {
    tasks: Mutex<Tasks<T>>,
    /// The ids of tasks that have passed their rank.
    grown: SegQueue<u64>,
    /// How many tasks are listed. Relaxed: whoever adds one synchronizes through the ledger.
    len: AtomicUsize,
}

struct Tasks<T> {
    by_id: BTreeMap<u64, Entry<T>>,
    /// The rank and the id of each.
    by_rank: BTreeSet<(u64, u64)>,
}

struct Entry<T> {
    task: Weak<T>,
    rank: u64,
    operators: Operators<T>,
}

/// The operators of one task.
pub(super) struct Operators<T> {
    /// Each with the size that it is indexed by.
    by_id: BTreeMap<u64, (Arc<SpillLock<T>>, u64)>,
    /// The size and the id of those that have stayed unlocked.
    by_size: BTreeSet<(u64, u64)>,
    /// The same for those whose last spill freed nothing, so that searches do not keep passing them.
    spent: BTreeSet<(u64, u64)>,
    /// The ids of the rest.
    changed: BTreeSet<u64>,
}

impl<T: Ranked> Registry<T> {
    pub(crate) fn new() -> Self {
        let tasks = Mutex::new(Tasks { by_id: BTreeMap::new(), by_rank: BTreeSet::new() });
        Self { tasks, grown: SegQueue::new(), len: AtomicUsize::new(0) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len.load(Relaxed) == 0
    }

    pub(crate) fn add(&self, task: &T, operator: &Arc<SpillLock<T>>) {
        let Tasks { by_id, by_rank } = &mut *self.tasks.lock();
        let entry = by_id.entry(operator.task_id).or_insert_with(|| {
            task.rank().0.store(UNRANKED, Relaxed);
            by_rank.insert((UNRANKED, operator.task_id));
            let (by_id, by_size, spent, changed) = Default::default();
            let operators = Operators { by_id, by_size, spent, changed };
            Entry { task: operator.task.clone(), rank: UNRANKED, operators }
        });
        entry.operators.by_id.insert(operator.id, (operator.clone(), 0));
        entry.operators.changed.insert(operator.id);
        if entry.rank == 0 {
            self.grown.push(operator.task_id);
        }
        self.len.store(by_id.len(), Relaxed);
    }

    /// Makes an operator unspillable for good.
    pub(crate) fn close(&self, operator: &SpillLock<T>) {
        let mut tasks = self.tasks.lock();
        let Tasks { by_id, by_rank } = &mut *tasks;
        if let Some(Entry { operators, rank, .. }) = by_id.get_mut(&operator.task_id) {
            operators.unindex(operator.id);
            operators.changed.remove(&operator.id);
            operators.by_id.remove(&operator.id);
            if operators.by_id.is_empty() {
                by_rank.remove(&(*rank, operator.task_id));
                by_id.remove(&operator.task_id);
                self.len.store(by_id.len(), Relaxed);
            }
        }
        drop(tasks);
        operator.close();
    }

    /// For whoever has just taken an operator's contents, and so may change its size.
    #[inline]
    pub(crate) fn note_locked(&self, operator: &SpillLock<T>) {
        if operator.take_indexed()
            && let Some(entry) = self.tasks.lock().by_id.get_mut(&operator.task_id)
        {
            entry.operators.unindex(operator.id);
            if entry.rank == 0 {
                self.grown.push(operator.task_id);
            }
        }
    }

    /// For a listed task that has grown outside a lease. It is lock-free.
    pub(crate) fn note_growth(&self, task: &T) {
        let (figures, rank) = (task.counter().figures(), task.rank().0.load(Relaxed));
        // If the swap fails, whoever changed the rank has seen our bytes or asked for a new one.
        if figures.per_weight(figures.held) > rank
            && task.rank().0.compare_exchange(rank, UNRANKED, Relaxed, Relaxed).is_ok()
        {
            self.grown.push(figures.id);
        }
    }

    pub(super) fn visit_task(
        &self,
        id: u64,
        visit: impl FnOnce(&mut Operators<T>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.tasks.lock().by_id.get_mut(&id).map_or(Continue(()), |it| visit(&mut it.operators))
    }

    /// Visits the tasks that hold more than `least` for each unit of weight, the largest first.
    pub(super) fn visit_above(
        &self,
        least: u64,
        mut visit: impl FnMut(&TaskFigures, &mut Operators<T>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        // Declared first, so that no task ends under the lock.
        let mut seen = Vec::new();
        let mut tasks = self.tasks.lock();
        // Bounded, since a task that keeps growing would keep coming back.
        for id in std::iter::from_fn(|| self.grown.pop()).take(self.grown.len()) {
            tasks.rerank(id, &mut seen);
        }
        let (floor, mut ceiling) = (Excluded((least, u64::MAX)), Unbounded);
        while let Some(&(bound, id)) = tasks.by_rank.range((floor, ceiling)).next_back() {
            match tasks.rerank(id, &mut seen) {
                // It has shrunk, and will come up again in its turn.
                Some((figures, _)) if figures.per_weight(figures.held) < bound => continue,
                Some((figures, operators)) => {
                    visit(&figures, operators)?;
                    // It is of no use to any search until one of its operators is locked.
                    if operators.are_empty() {
                        tasks.set_rank(id, 0);
                    }
                }
                None => {}
            }
            ceiling = Excluded((bound, id));
        }
        Continue(())
    }
}

impl<T: Ranked> Tasks<T> {
    /// Makes a task's rank what it holds now, if it is still listed.
    fn rerank(
        &mut self,
        id: u64,
        seen: &mut Vec<Arc<T>>,
    ) -> Option<(TaskFigures, &mut Operators<T>)> {
        let task = self.by_id.get(&id)?.task.upgrade()?;
        let mut figures = task.counter().figures();
        loop {
            task.rank().0.store(figures.per_weight(figures.held), Relaxed);
            // Of this and a grow, the later sees the earlier: we its bytes, or it the new rank.
            match task.counter().synchronize() {
                later if later.held > figures.held => figures = later,
                _ => break,
            }
        }
        seen.push(task);
        Some((figures, &mut self.set_rank(id, figures.per_weight(figures.held))?.operators))
    }

    fn set_rank(&mut self, id: u64, rank: u64) -> Option<&mut Entry<T>> {
        let entry = self.by_id.get_mut(&id)?;
        if rank != entry.rank {
            self.by_rank.remove(&(std::mem::replace(&mut entry.rank, rank), id));
            self.by_rank.insert((rank, id));
        }
        Some(entry)
    }
}

impl<T> Operators<T> {
    /// The idle operators and then the busy ones. Among each, the smallest that covers `bytes`
    /// comes first, then the largest of those that do not, and those that are spent come last.
    pub(super) fn best_for(&mut self, bytes: u64) -> impl Iterator<Item = &Arc<SpillLock<T>>> {
        let mut busy = Vec::new();
        self.changed.retain(|&id| {
            let (operator, indexed) = self.by_id.get_mut(&id).expect("a changed id is listed");
            let Some((size, is_spent)) = operator.index() else {
                busy.push((operator.consumer.lease.size(), id));
                return true;
            };
            *indexed = size;
            if is_spent { &mut self.spent } else { &mut self.by_size }.insert((size, id));
            false
        });
        busy.sort_by_key(|&(size, _)| if size >= bytes { (0, size) } else { (1, u64::MAX - size) });
        let covering = self.by_size.range((bytes.max(1), 0)..);
        let smaller = self.by_size.range((1, 0)..(bytes.max(1), 0)).rev();
        let idle = covering.chain(smaller).chain(self.spent.iter().rev()).copied();
        idle.chain(busy).map(|(_, id)| &self.by_id[&id].0)
    }

    fn are_empty(&self) -> bool {
        self.changed.is_empty()
            && self.spent.is_empty()
            && self.by_size.last().is_none_or(|&(size, _)| size == 0)
    }

    fn unindex(&mut self, id: u64) {
        if let Some(&(_, size)) = self.by_id.get(&id) {
            self.by_size.remove(&(size, id));
            self.spent.remove(&(size, id));
            self.changed.insert(id);
        }
    }
}
