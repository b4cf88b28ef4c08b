use std::fmt;
use std::sync::Arc;

use compact_str::CompactString;

use super::{Pool, Reservation, Spill, Spillable};
use crate::engine::{Request, TaskState};
use crate::error::Error;

/// A unit of work that gets a fair share of a pool, such as a query. Clones are the same task.
///
/// A task counts towards everybody's share only while it holds memory or waits for some. It ends
/// when its last handle and its last reservation are dropped.
#[derive(Clone)]
pub struct Task(pub(super) Arc<TaskState>);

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
        self.0.name()
    }

    /// The bytes that its reservations hold together. This costs what [`Pool::usage`] does.
    pub fn held(&self) -> u64 {
        self.0.held()
    }

    /// Fails every waiting and later request of this task with
    /// [`Cancelled`](crate::ErrorKind::Cancelled). Its reservations keep what they hold.
    pub fn cancel(&self) {
        self.0.cancel();
    }

    /// Call this between batches of work that allocates without reserving.
    ///
    /// In a process with a limit, what this thread allocates from now on is put down to this task,
    /// until the thread works for another. The call usually takes a few nanoseconds.
    ///
    /// # Errors
    ///
    /// [`OverProcessLimit`](crate::ErrorKind::OverProcessLimit) if the task has been stopped to
    /// keep the process within its limit, or [`Cancelled`](crate::ErrorKind::Cancelled).
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        self.0.check()
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.name()).finish()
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
    pub(super) fn new(pool: Pool, name: CompactString) -> Self {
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
    /// that far without fail. It waits in the same queue as every other request, in order of
    /// arrival. Dropping the future gives up the place.
    ///
    /// # Errors
    ///
    /// At once if `minimum` is more than the task could hold alone, or else at the pool's deadline.
    pub async fn admit(self, minimum: u64) -> Result<Task, Error> {
        let task = self.with_guarantee(minimum);
        Request::to_admit(&task.0, minimum).run().await?;
        Ok(task)
    }

    #[inline]
    fn with_guarantee(self, guarantee: u64) -> Task {
        Task(TaskState::new(self.pool.0, self.name, self.weight.into(), self.limit, guarantee))
    }
}
