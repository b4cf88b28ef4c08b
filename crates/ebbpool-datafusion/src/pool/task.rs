use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use ebbpool::{Pool, Reservation, Task};
use ebbpool_sync::Mutex;

use super::consumers::Consumers;
use crate::version::{self, SpillTurns};

/// Other tasks are in the way once they hold this part of the budget.
pub(crate) const CROWD_PART: u64 = 32;
/// The spare is at most this part of the budget.
const SPARE_PART: u64 = 16;
/// A merge keeps its rows and their sort keys, so it may come to this many times what it began with.
const MERGE_GROWTH: u64 = 2;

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
    /// What the session's own pool allows, which may be less than the budget.
    session_limit: u64,
    /// For a pool whose plans have not been admitted, and so run with their own settings.
    turns: Option<SpillTurns>,
    /// By consumer, because `MemoryReservation::split` and `take` move bytes without telling us.
    consumers: Consumers,
    /// Set aside for requests whose refusal would be fatal.
    spare: Mutex<Option<Reservation>>,
    /// What a query that cannot run again may hold, as debt if need be. Relaxed: it guards no data.
    assured: AtomicU64,
    /// Relaxed: it is read only after the error that follows a refusal has arrived.
    crowded: AtomicBool,
}

impl TaskPool {
    /// A new task of `pool`, for any plans.
    pub(crate) fn new(pool: &Pool, budget_id: BudgetId, name: &str) -> Self {
        Self {
            pool: pool.clone(),
            budget_id,
            task: pool.task(name),
            session_limit: u64::MAX,
            turns: Some(SpillTurns::default()),
            consumers: Consumers::new(),
            spare: Mutex::new(None),
            assured: AtomicU64::new(0),
            crowded: AtomicBool::new(false),
        }
    }

    /// A new task of `pool`, for one admitted plan of a session whose own pool is `session`.
    pub(crate) fn for_plan(
        pool: &Pool,
        budget_id: BudgetId,
        name: &str,
        session: &dyn MemoryPool,
    ) -> Self {
        let session_limit = match session.memory_limit() {
            MemoryLimit::Finite(bytes) => bytes as u64,
            MemoryLimit::Infinite | MemoryLimit::Unknown => u64::MAX,
        };
        Self { session_limit, turns: None, ..Self::new(pool, budget_id, name) }
    }

    /// Whether requests to `other` end up in this budget. It may be any wrapper around one of our
    /// pools, so the only way to know is to make a request.
    pub(super) fn shares_budget_with(&self, other: &Arc<dyn MemoryPool>) -> bool {
        LAST_CHARGED.set(None);
        MemoryConsumer::new("ebbpool").register(other).grow(0);
        LAST_CHARGED.get() == Some(self.budget_id)
    }

    pub(crate) fn task(&self) -> &Task {
        &self.task
    }

    pub(crate) fn session_limit(&self) -> u64 {
        self.session_limit
    }

    /// The most that this task could hold alone.
    pub(crate) fn limit(&self) -> u64 {
        self.budget().min(self.session_limit)
    }

    /// The most that this task could hold while the others keep what they have.
    pub(crate) fn available(&self) -> u64 {
        self.budget().saturating_sub(self.held_by_others()).min(self.session_limit)
    }

    /// Whether a request was refused while other tasks held much of the budget.
    pub(crate) fn was_crowded(&self) -> bool {
        self.crowded.load(Relaxed)
    }

    /// Notes that the query can no longer be rerun, and returns how much to set aside for it. Its
    /// merges free and retake their buffers all the time, and another query could step in between.
    pub(crate) fn commit(&self) -> u64 {
        let held = self.task.held();
        self.assured.store(held.saturating_mul(MERGE_GROWTH), Relaxed);
        (held / 2).min(self.budget() / SPARE_PART)
    }

    /// Tops the spare up to `bytes`, if they are free.
    pub(crate) fn keep_spare(&self, bytes: u64) {
        let held = self.spare.lock().as_ref().map_or(0, Reservation::size);
        if held < bytes {
            // Not under the lock, for the same reason as in `grow_unlocked`.
            let mut more = self.task.reservation("spare");
            let _ = more.try_grow(bytes - held);
            let mut spare = self.spare.lock();
            spare.take().into_iter().for_each(|held| more.merge(held));
            *spare = Some(more);
        }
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
        if let Some(granted) = self.take_spare(asker, bytes) {
            self.with(consumer, |reservation| reservation.merge(granted));
            return Ok(());
        }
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

    fn take_spare(&self, asker: &MemoryReservation, bytes: u64) -> Option<Reservation> {
        let mut spare = self.spare.lock();
        let spare = spare.as_mut()?;
        (bytes.saturating_add(worth_spilling(asker)) <= spare.size()).then(|| spare.split(bytes))
    }

    /// Whether a query that cannot run again lacks only what others have taken. It gets that as
    /// debt, so the refusal goes to them, and they can spill or run again.
    fn may_overdraw(&self, asker: &MemoryReservation, bytes: u64) -> bool {
        let most = self.assured.load(Relaxed).min(self.limit());
        worth_spilling(asker) <= self.budget() / SPARE_PART
            && self.task.held().saturating_add(bytes) <= most
    }
}

/// What `asker` could free if it were refused.
fn worth_spilling(asker: &MemoryReservation) -> u64 {
    if asker.consumer().can_spill() { asker.size() as u64 } else { 0 }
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
