use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use ebbpool::{Pool, Reservation, Task};

use super::consumers::Consumers;
use crate::sharing::Share;
use crate::version::{self, SpillTurns};

/// Other tasks are in the way once they hold this part of the budget.
pub(crate) const CROWD_PART: u64 = 32;
/// A consumer that could free no more than this part of the budget gains nothing from a refusal.
const NEGLIGIBLE_PART: u64 = 16;
/// One that needs no more than this part of its query's share is not refused for what others hold.
const TINY_PART: u64 = 64;

thread_local! {
    /// The budget in which this thread last opened a reservation.
    static LAST_CHARGED: Cell<Option<BudgetId>> = const { Cell::new(None) };
}

/// Tells one budget's pools from another's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct BudgetId(u64);

impl BudgetId {
    pub(crate) fn new() -> Self {
        // Relaxed: only uniqueness matters.
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// A [`MemoryPool`] that is one ebbpool [`Task`].
///
/// Each consumer is a reservation of that task, under its own name. The pool's policy decides
/// every request: `try_grow` may evict cached blocks and never waits, and `grow`, which cannot
/// fail, runs into debt if it has to.
pub(crate) struct TaskPool {
    pool: Pool,
    budget_id: BudgetId,
    task: Task,
    /// `None` unless it is for an admitted plan.
    share: Option<Arc<Share>>,
    /// For a pool whose plans have not been admitted, and so run with their own settings.
    turns: Option<SpillTurns>,
    /// By consumer, because `MemoryReservation::split` and `take` move bytes without telling us.
    consumers: Consumers,
    /// Relaxed: it is read only after the error that follows a refusal has arrived.
    crowded: AtomicBool,
}

impl TaskPool {
    /// A new task of `pool`, for any plans.
    pub(crate) fn new(pool: &Pool, budget_id: BudgetId, name: &str) -> Self {
        Self { turns: Some(SpillTurns::default()), ..Self::of(pool, budget_id, pool.task(name)) }
    }

    /// For one admitted plan, which is `task` of `pool`.
    pub(crate) fn for_plan(pool: &Pool, id: BudgetId, task: Task, share: &Arc<Share>) -> Self {
        Self { share: Some(Arc::clone(share)), ..Self::of(pool, id, task) }
    }

    fn of(pool: &Pool, budget_id: BudgetId, task: Task) -> Self {
        let (consumers, crowded) = (Consumers::new(), AtomicBool::new(false));
        Self { pool: pool.clone(), budget_id, task, share: None, turns: None, consumers, crowded }
    }

    /// Whether requests to `other` end up in this budget. It may be any wrapper around one of our
    /// pools, so the only way to know is to make a request.
    pub(super) fn shares_budget_with(&self, other: &Arc<dyn MemoryPool>) -> bool {
        LAST_CHARGED.set(None);
        MemoryConsumer::new("ebbpool").register(other).grow(0);
        LAST_CHARGED.get() == Some(self.budget_id)
    }

    /// The most that this task could hold alone.
    fn limit(&self) -> u64 {
        self.share.as_ref().map_or_else(|| self.budget(), |share| share.limit())
    }

    /// The most that DataFusion's operators could hold while all others keep what they have.
    pub(crate) fn available(&self) -> u64 {
        let most = self.budget().saturating_sub(self.held_by_others()).min(self.limit());
        most.saturating_sub(self.share.as_ref().map_or(0, |share| share.buffered()))
    }

    /// Whether a request was refused while other tasks held much of the budget.
    pub(crate) fn was_crowded(&self) -> bool {
        self.crowded.load(Relaxed)
    }

    fn budget(&self) -> u64 {
        self.pool.layout().execution
    }

    fn held_by_others(&self) -> u64 {
        self.pool.usage().execution.saturating_sub(self.task.held())
    }

    #[inline]
    fn with<T>(&self, consumer: &MemoryConsumer, call: impl FnOnce(&mut Reservation) -> T) -> T {
        self.consumers.with(consumer.id(), || self.open(consumer), call)
    }

    /// On first use and not in `register`: many consumers never ask for a byte.
    fn open(&self, consumer: &MemoryConsumer) -> Reservation {
        LAST_CHARGED.set(Some(self.budget_id));
        let mut reservation = self.task.reservation(consumer.name());
        reservation.set_spillable(consumer.can_spill());
        reservation
    }

    /// Grows by what `reserve` gets. That may evict, and so run a cache's listener, which may call
    /// this pool. So it has a reservation of its own, outside the consumer's lock.
    #[cold]
    fn grow_unlocked(
        &self,
        consumer: &MemoryConsumer,
        reserve: impl FnOnce(&mut Reservation) -> Result<(), ebbpool::Error>,
    ) -> Result<(), ebbpool::Error> {
        let mut granted = self.open(consumer);
        reserve(&mut granted)?;
        self.with(consumer, |reservation| reservation.merge(granted));
        Ok(())
    }

    #[cold]
    fn refused(&self, asker: &MemoryReservation, bytes: u64, error: ebbpool::Error) -> Result<()> {
        let consumer = asker.consumer();
        if self.may_overdraw(asker, bytes)
            || self.turns.as_ref().is_some_and(|turns| !turns.may_refuse(consumer))
        {
            self.grow(asker, bytes as usize);
            return Ok(());
        }
        if self.held_by_others() > self.budget() / CROWD_PART {
            self.crowded.store(true, Relaxed);
        }
        Err(version::refusal_for(consumer, DataFusionError::ResourcesExhausted(error.to_string())))
    }

    /// Whether DataFusion's operators have too little to spill, and hold less than they are assured
    /// of. They then get the bytes as debt, which the operators that can be asked to spill will pay.
    fn may_overdraw(&self, asker: &MemoryReservation, bytes: u64) -> bool {
        let could_free = if asker.consumer().can_spill() { asker.size() as u64 } else { 0 };
        self.share.as_ref().is_some_and(|share| {
            let held = self.task.held().saturating_sub(share.buffered());
            let is_tiny = (asker.size() as u64).saturating_add(bytes) <= share.fair() / TINY_PART;
            could_free <= share.limit() / NEGLIGIBLE_PART
                && (is_tiny || held.saturating_add(bytes) <= share.fair() / 2)
        })
    }
}

impl MemoryPool for TaskPool {
    fn name(&self) -> &str {
        "ebbpool"
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        drop(self.consumers.remove(consumer.id()));
        self.turns.iter().for_each(|turns| turns.forget(consumer));
    }

    fn grow(&self, asker: &MemoryReservation, bytes: usize) {
        let (consumer, part, bytes) = (asker.consumer(), asker.size() as u64, bytes as u64);
        if !self.with(consumer, |reservation| reservation.grow_part_if_free(part, bytes)) {
            // It fails only for more bytes than can exist, which `shrink` then does not miss.
            let _ = self.grow_unlocked(consumer, |reservation| reservation.force_grow(bytes));
        }
    }

    fn shrink(&self, asker: &MemoryReservation, bytes: usize) {
        self.with(asker.consumer(), |held| held.shrink(held.size().min(bytes as u64)));
    }

    fn try_grow(&self, asker: &MemoryReservation, bytes: usize) -> Result<()> {
        let (consumer, part, bytes) = (asker.consumer(), asker.size() as u64, bytes as u64);
        let is_free = |reservation: &mut Reservation| reservation.grow_part_if_free(part, bytes);
        // A repartition would spill a batch that has no columns, and then fail to read it back.
        if self.with(consumer, is_free) || bytes == 0 {
            return Ok(());
        }
        self.grow_unlocked(consumer, |reservation| reservation.try_grow_part(part, bytes))
            .or_else(|error| self.refused(asker, bytes, error))
    }

    fn reserved(&self) -> usize {
        usize::try_from(self.task.held()).unwrap_or(usize::MAX)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(usize::try_from(self.limit()).unwrap_or(usize::MAX))
    }
}

impl fmt::Debug for TaskPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskPool").field("task", &self.task).finish_non_exhaustive()
    }
}

impl fmt::Display for TaskPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ebbpool(used: {}, budget: {})", self.task.held(), self.budget())
    }
}
