use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use ebbpool::{Pool, Reservation, Task};
use ebbpool_sync::Mutex;

use crate::consumers::Consumers;

/// Other tasks are in the way once they hold this part of the budget.
pub(crate) const CROWD_PART: u64 = 32;
/// The spare is at most this part of the budget.
const SPARE_PART: u64 = 16;

/// A [`MemoryPool`] that is one ebbpool [`Task`].
///
/// Each consumer is a reservation of that task, under its own name. The pool's policy decides
/// every request: `try_grow` may evict cached blocks and never waits, and `grow`, which cannot
/// fail, runs into debt if it has to.
pub(crate) struct TaskPool {
    pool: Pool,
    task: Task,
    /// By consumer, because `MemoryReservation::split` and `take` move bytes without telling us.
    consumers: Consumers,
    /// Set aside for requests whose refusal would be fatal.
    spare: Mutex<Option<Reservation>>,
    /// Relaxed: it is read only after the error that follows a refusal has arrived.
    crowded: AtomicBool,
}

impl TaskPool {
    /// A new task of `pool`.
    pub(crate) fn new(pool: &Pool, name: &str) -> Self {
        Self {
            pool: pool.clone(),
            task: pool.task(name),
            consumers: Consumers::new(),
            spare: Mutex::new(None),
            crowded: AtomicBool::new(false),
        }
    }

    /// The most that this task could hold while the others keep what they have.
    pub(crate) fn available(&self) -> u64 {
        self.budget().saturating_sub(self.held_by_others())
    }

    /// Whether a request was refused while other tasks held much of the budget.
    pub(crate) fn was_crowded(&self) -> bool {
        self.crowded.load(Relaxed)
    }

    /// How much to set aside for a query that can no longer be rerun. Its merges free and retake
    /// their buffers all the time, and another query could step in between.
    pub(crate) fn spare_needed(&self) -> u64 {
        (self.task.held() / 2).min(self.budget() / SPARE_PART)
    }

    /// Tops the spare up to `bytes`, if they are free.
    pub(crate) fn keep_spare(&self, bytes: u64) {
        let mut spare = self.spare.lock();
        let spare = spare.get_or_insert_with(|| self.task.reservation("spare"));
        let _ = spare.try_grow(bytes.saturating_sub(spare.size()));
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
        let mut reservation = self.task.reservation(consumer.name());
        reservation.set_spillable(consumer.can_spill());
        reservation
    }

    #[cold]
    fn refused(&self, asker: &MemoryReservation, bytes: u64, error: ebbpool::Error) -> Result<()> {
        if let Some(granted) = self.take_spare(asker, bytes) {
            self.with(asker.consumer(), |reservation| reservation.merge(granted));
            return Ok(());
        }
        if self.held_by_others() > self.budget() / CROWD_PART {
            self.crowded.store(true, Relaxed);
        }
        Err(DataFusionError::ResourcesExhausted(error.to_string()))
    }

    fn take_spare(&self, asker: &MemoryReservation, bytes: u64) -> Option<Reservation> {
        let mut spare = self.spare.lock();
        let spare = spare.as_mut()?;
        let worth_spilling = if asker.consumer().can_spill() { asker.size() as u64 } else { 0 };
        (bytes.saturating_add(worth_spilling) <= spare.size()).then(|| spare.split(bytes))
    }
}

impl MemoryPool for TaskPool {
    fn name(&self) -> &str {
        "ebbpool"
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        drop(self.consumers.remove(consumer.id()));
    }

    fn grow(&self, asker: &MemoryReservation, bytes: usize) {
        // It fails only for more bytes than can exist, which `shrink` then does not miss.
        let _ = self.with(asker.consumer(), |reservation| reservation.force_grow(bytes as u64));
    }

    fn shrink(&self, asker: &MemoryReservation, bytes: usize) {
        self.with(asker.consumer(), |held| held.shrink(held.size().min(bytes as u64)));
    }

    fn try_grow(&self, asker: &MemoryReservation, bytes: usize) -> Result<()> {
        let (part, bytes) = (asker.size() as u64, bytes as u64);
        self.with(asker.consumer(), |reservation| reservation.try_grow_part(part, bytes))
            .or_else(|error| self.refused(asker, bytes, error))
    }

    fn reserved(&self) -> usize {
        usize::try_from(self.task.held()).unwrap_or(usize::MAX)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(usize::try_from(self.budget()).unwrap_or(usize::MAX))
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
