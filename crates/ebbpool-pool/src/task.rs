use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use ebbpool_policy::Claim;

use ebbpool_sync::atomic::Ordering::Relaxed;
use ebbpool_sync::atomic::{AtomicBool, AtomicU64};

use compact_str::CompactString;

use crate::accounting::{Flag, Held, Holding, Meters};
use crate::arbiter::Dismissal;
use crate::pool::Shared;
use crate::report::{Peak, Tally};
use crate::request::{Request, Style, Want};
use crate::spill::Rank;
use crate::{Error, Pool, Reservation, Spill, Spillable};

/// A unit of work that gets a fair share of a pool, such as a query. Clones are the same task.
///
/// A task counts towards everybody's share only while it holds memory or waits for some. It ends
/// when its last handle and its last reservation are dropped.
#[derive(Clone)]
pub struct Task(pub(crate) Arc<TaskState>);

pub(crate) struct TaskState {
    pub(crate) pool: Arc<Shared>,
    pub(crate) holding: Holding,
    /// How often its weight has been added to the pool's total or taken off.
    pub(crate) recounts: AtomicU64,
    pub(crate) weight: u64,
    pub(crate) limit: u64,
    pub(crate) guarantee: u64,
    /// Set under the arbiter. A lock-free request that misses it came before the cancellation.
    cancelled: AtomicBool,
    /// How many of its requests are in the queue. Only the arbiter touches it.
    pub(crate) waiters: AtomicU32,
    pub(crate) rank: Rank,

    // For reports only.
    pub(crate) id: u64,
    pub(crate) name: CompactString,
    pub(crate) meters: Meters,
    pub(crate) peak: Peak,
    pub(crate) tally: Tally,
}

impl Task {
    /// An empty reservation for one operator. The name is for reports.
    pub fn reservation(&self, name: impl AsRef<str>) -> Reservation {
        Reservation::new(self.0.clone(), name.as_ref())
    }

    /// Puts an operator's `state` where the pool can make it [`Spill`], with a reservation.
    pub fn spillable<S: Spill>(&self, name: impl AsRef<str>, state: S) -> Spillable<S> {
        Spillable::new(self.reservation(name), state)
    }

    /// The name that the task was given.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The bytes that its reservations hold together. This costs what [`Pool::usage`] does.
    pub fn held(&self) -> u64 {
        self.0.pool.settle();
        self.0.holding.load().bytes()
    }

    /// Fails every waiting and later request of this task with
    /// [`Cancelled`](crate::ErrorKind::Cancelled). Its reservations keep what they hold.
    pub fn cancel(&self) {
        let mut arbiter = self.0.pool.arbiter();
        self.0.cancelled.store(true, Relaxed);
        arbiter.settle();
        arbiter.dismiss_task(&self.0, Dismissal::Cancelled);
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.0.name).finish()
    }
}

impl TaskState {
    #[inline]
    pub(crate) fn claim(&self, bytes: u64) -> Claim {
        let mut claim = Claim::new(bytes);
        claim.weight = self.weight;
        claim
    }

    /// What the pool charges the task while its word is `held`.
    #[inline]
    pub(crate) fn charge(&self, held: Held) -> u64 {
        held.bytes().max(if held.has(Flag::Admitted) { self.guarantee } else { 0 })
    }

    #[inline]
    pub(crate) fn per_weight(&self, bytes: u64) -> u64 {
        if self.weight == 1 { bytes } else { bytes.div_ceil(self.weight) }
    }

    #[inline]
    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }
}

impl Drop for TaskState {
    fn drop(&mut self) {
        self.pool.tasks.remove(&self.id);
        for flag in [Flag::Registered, Flag::Admitted] {
            if self.holding.load().has(flag) {
                self.pool.heed(self.pool.clear_flag(self, flag));
            }
        }
    }
}

/// The settings of a [`Task`].
#[derive(Debug)]
#[must_use]
pub struct TaskBuilder {
    pool: Pool,
    name: CompactString,
    limit: u64,
    weight: u16,
}

impl TaskBuilder {
    #[inline]
    pub(crate) fn new(pool: Pool, name: CompactString) -> Self {
        Self { pool, name, limit: u64::MAX, weight: 1 }
    }

    /// The most that the task may hold, whatever the policy would allow.
    pub fn limit(self, bytes: u64) -> Self {
        Self { limit: bytes, ..self }
    }

    /// Makes the task count as this many in every share. The default and the least is 1.
    pub fn weight(self, weight: u16) -> Self {
        Self { weight: weight.max(1), ..self }
    }

    /// Creates the task.
    #[inline]
    pub fn build(self) -> Task {
        self.with_guarantee(0)
    }

    /// Waits until `minimum` bytes can be set aside for the task, then creates it.
    ///
    /// Until the task ends it counts as active, is charged for at least `minimum`, and can grow
    /// that far without fail. Tasks are admitted in order of arrival, from memory that running
    /// tasks are not waiting for. Dropping the future gives up the place.
    ///
    /// # Errors
    ///
    /// If `minimum` is more than the task could ever hold, or the pool's deadline passes.
    pub async fn admit(self, minimum: u64) -> Result<Task, Error> {
        let task = self.with_guarantee(minimum);
        let want = Want::new(Style::Admit, task.0.claim(minimum));
        Request::new(&task.0, want, None).run_async().await?;
        Ok(task)
    }

    #[inline]
    fn with_guarantee(self, guarantee: u64) -> Task {
        let pool = self.pool.0;
        let task = Arc::new(TaskState {
            holding: Holding::default(),
            recounts: AtomicU64::new(0),
            weight: self.weight.into(),
            limit: self.limit,
            guarantee,
            cancelled: AtomicBool::new(false),
            waiters: AtomicU32::new(0),
            rank: Rank::default(),
            id: pool.next_id(),
            name: self.name,
            meters: Meters::default(),
            peak: Peak::default(),
            tally: Tally::default(),
            pool,
        });
        task.pool.tasks.insert(task.id, Arc::downgrade(&task));
        Task(task)
    }
}
