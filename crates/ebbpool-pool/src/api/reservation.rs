use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use ebbpool_sync::{Caller, finish_blocking};

use super::{SpillRequests, Task};
use crate::engine::{Request, ReservationState, TaskState};
use crate::error::Error;
use crate::need::Call;
use crate::stats::Mode;

/// Execution memory that one operator holds. Reserve before you allocate; shrink after you free.
///
/// | Call | Grants | When memory is short |
/// | --- | --- | --- |
/// | [`try_grow`](Self::try_grow) | all or nothing | evicts, then refuses |
/// | [`grow`](Self::grow) | all or nothing | evicts, spills, then waits |
/// | [`acquire`](Self::acquire) | up to what is asked | evicts, then waits for a fair minimum |
/// | [`force_grow`](Self::force_grow) | all | goes into debt, and evicts and spills to pay it |
///
/// While memory is plentiful, each of these and [`shrink`](Self::shrink) is a few loads and
/// stores on a cache line of the reservation's own.
#[must_use = "the bytes go back to the budget as soon as this is dropped"]
pub struct Reservation {
    pub(super) state: ReservationState,
    deadline: Duration,
}

impl Reservation {
    #[inline]
    pub(super) fn new(task: Arc<TaskState>, name: &str) -> Self {
        let deadline = task.engine().config().deadline;
        Self { state: ReservationState::new(task, name), deadline }
    }

    /// The bytes held.
    #[inline]
    pub fn size(&self) -> u64 {
        self.state.size()
    }

    /// The name that the reservation was given.
    pub fn name(&self) -> &str {
        self.state.name()
    }

    /// The task that it belongs to.
    pub fn task(&self) -> Task {
        Task(self.state.task().clone())
    }

    /// Where the memory that it stands for should be allocated.
    pub fn mode(&self) -> Mode {
        self.state.task().engine().config().mode
    }

    /// Grows by `bytes` or not at all. It may evict blocks, but never waits or does I/O.
    ///
    /// # Errors
    ///
    /// If the bytes are not to be had now. Nothing is evicted for a request that is refused, and
    /// an error that is dropped unread costs little.
    #[inline]
    pub fn try_grow(&mut self, bytes: u64) -> Result<(), Error> {
        self.reserve(Call::TryGrow, bytes, self.size()).map(drop)
    }

    /// [`try_grow`](Self::try_grow) for a reservation that stands for several buffers, which
    /// spill separately. The policy judges the request by `part`, the size of the one that grows.
    ///
    /// # Errors
    ///
    /// As `try_grow`.
    #[inline]
    pub fn try_grow_part(&mut self, part: u64, bytes: u64) -> Result<(), Error> {
        self.reserve(Call::TryGrow, bytes, part).map(drop)
    }

    /// The fast path of [`try_grow_part`](Self::try_grow_part) alone: it grows only if it can
    /// without evicting. No listener or destructor of a cache runs, so the caller may hold a lock
    /// that those take. After `false`, `try_grow_part` may still succeed.
    #[inline]
    #[must_use = "nothing is reserved if this is false"]
    pub fn grow_part_if_free(&mut self, part: u64, bytes: u64) -> bool {
        self.state.grow_in_lease(bytes) || self.state.grow_directly(bytes, part)
    }

    /// Grows by `bytes` or not at all. In order, it takes free memory, evicts blocks, makes other
    /// consumers [spill](crate::Spill), and blocks the thread until memory is released.
    ///
    /// # Errors
    ///
    /// At once if no wait could help, as when the task would be above its cap after spilling all
    /// that it can. Otherwise at the deadline, on cancellation, or to break a deadlock.
    #[inline]
    pub fn grow(&mut self, bytes: u64) -> Result<(), Error> {
        self.reserve(Call::Grow, bytes, self.size()).map(drop)
    }

    /// [`grow`](Self::grow) for any executor. Dropping the future withdraws the request.
    ///
    /// # Errors
    ///
    /// As `grow`.
    pub async fn grow_async(&mut self, bytes: u64) -> Result<(), Error> {
        self.reserve_async(Call::Grow, bytes).await.map(drop)
    }

    /// Spark's `acquireExecutionMemory`: grows by up to `bytes`, and returns how many.
    ///
    /// It blocks only while the task cannot have its floor, `1/2N` of execution memory, and it
    /// makes others spill only if that takes long. A short grant, which may be 0, is the caller's
    /// cue to spill.
    ///
    /// # Errors
    ///
    /// At the deadline, on cancellation, or to break a deadlock.
    #[inline]
    pub fn acquire(&mut self, bytes: u64) -> Result<u64, Error> {
        self.reserve(Call::Acquire, bytes, self.size())
    }

    /// [`acquire`](Self::acquire) without the wait, and without I/O. Evictions stand even if it fails.
    ///
    /// # Errors
    ///
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock) where `acquire` would wait.
    #[inline]
    pub fn try_acquire(&mut self, bytes: u64) -> Result<u64, Error> {
        self.reserve(Call::TryAcquire, bytes, self.size())
    }

    /// [`acquire`](Self::acquire) for any executor. Dropping the future withdraws the request.
    ///
    /// # Errors
    ///
    /// As `acquire`.
    pub async fn acquire_async(&mut self, bytes: u64) -> Result<u64, Error> {
        self.reserve_async(Call::Acquire, bytes).await
    }

    /// Records memory that exists already, past any cap or limit. If it is not free, this evicts
    /// blocks and then spills idle operators on this thread. The rest becomes
    /// [debt](crate::Usage::debt), and nothing is granted until that is paid.
    ///
    /// # Errors
    ///
    /// Only if execution would hold more than [`MAX_BUDGET`](crate::MAX_BUDGET).
    #[inline]
    pub fn force_grow(&mut self, bytes: u64) -> Result<(), Error> {
        if self.grow_lock_free(bytes) { Ok(()) } else { self.state.overdraw(bytes) }
    }

    /// Gives `bytes` back. It never waits for memory.
    ///
    /// # Panics
    ///
    /// If the reservation holds fewer, before anything changes.
    #[inline]
    #[track_caller]
    pub fn shrink(&mut self, bytes: u64) {
        if let Err(error) = self.try_shrink(bytes) {
            error.raise();
        }
    }

    /// [`shrink`](Self::shrink) for a count that may be wrong.
    ///
    /// # Errors
    ///
    /// If the reservation holds fewer than `bytes`. Nothing changes.
    #[inline]
    pub fn try_shrink(&mut self, bytes: u64) -> Result<(), Error> {
        if bytes > self.size() {
            return Err(self.overdrawn(bytes));
        }
        self.state.shrink(bytes);
        Ok(())
    }

    /// Gives everything back, and returns how much that was.
    #[inline]
    pub fn free(&mut self) -> u64 {
        let size = self.size();
        self.shrink(size);
        size
    }

    /// Moves `bytes` into a new reservation of the same task and name, which nobody asks to spill.
    ///
    /// # Panics
    ///
    /// If the reservation holds fewer, before anything changes.
    #[track_caller]
    pub fn split(&mut self, bytes: u64) -> Self {
        if bytes > self.size() {
            self.overdrawn(bytes).raise();
        }
        let mut part = Self::new(self.state.task().clone(), self.name());
        part.deadline = self.deadline;
        self.state.transfer(&mut part.state, bytes);
        part
    }

    /// Takes over the bytes of `other`.
    ///
    /// # Panics
    ///
    /// If `other` belongs to another task.
    #[track_caller]
    pub fn merge(&mut self, mut other: Self) {
        assert!(
            Arc::ptr_eq(self.state.task(), other.state.task()),
            "cannot merge {other:?} into {self:?}: they belong to different tasks"
        );
        let bytes = other.size();
        other.state.transfer(&mut self.state, bytes);
    }

    /// Sets how long each later call may wait, in place of the pool's deadline. With a deadline of
    /// zero, a call evicts and spills as usual, and fails where it would have waited.
    pub fn set_deadline(&mut self, deadline: Duration) {
        self.deadline = deadline;
    }

    /// Sets the deadline of one call: `sort.within(timeout).grow(bytes)`.
    pub fn within(&mut self, deadline: Duration) -> Within<'_> {
        let usual = std::mem::replace(&mut self.deadline, deadline);
        Within { reservation: self, usual }
    }

    /// Tells the policy whether the operator spills when it is refused. `Elastic` then refuses
    /// it early, to leave room for operators that cannot.
    pub fn set_spillable(&mut self, spillable: bool) {
        self.state.is_spillable = spillable;
    }

    /// Lets other requests ask this operator to spill, which it does on its own thread.
    ///
    /// Where any thread could do the spilling, [`Task::spillable`] is simpler, and also works
    /// while the operator is idle.
    ///
    /// # Panics
    ///
    /// If the reservation takes requests already, or belongs to a [`Spillable`](crate::Spillable).
    #[track_caller]
    pub fn spill_requests(&mut self) -> SpillRequests {
        SpillRequests::attach(self)
    }

    #[inline]
    pub(super) fn grow_lock_free(&mut self, bytes: u64) -> bool {
        self.grow_part_if_free(self.size(), bytes)
    }

    #[inline]
    fn reserve(&mut self, call: Call, bytes: u64, reserved: u64) -> Result<u64, Error> {
        if self.state.grow_in_lease(bytes) {
            Ok(bytes)
        } else {
            self.reserve_outside_lease(call, bytes, reserved)
        }
    }

    #[inline(never)]
    fn reserve_outside_lease(
        &mut self,
        call: Call,
        bytes: u64,
        reserved: u64,
    ) -> Result<u64, Error> {
        if self.state.grow_directly(bytes, reserved) {
            return Ok(bytes);
        }
        self.request_blocking(call, (bytes, reserved))
    }

    #[cold]
    fn request_blocking(&mut self, call: Call, sizes: (u64, u64)) -> Result<u64, Error> {
        finish_blocking(self.request((call, Caller::Blocking), sizes))
    }

    async fn reserve_async(&mut self, call: Call, bytes: u64) -> Result<u64, Error> {
        if self.grow_lock_free(bytes) {
            return Ok(bytes);
        }
        // Boxed, so that callers' futures do not carry a slow path that they rarely take.
        Box::pin(self.request((call, Caller::Async), (bytes, self.size()))).await
    }

    async fn request(&mut self, call: (Call, Caller), sizes: (u64, u64)) -> Result<u64, Error> {
        let reservation = (self.state.task(), &self.state);
        let granted = Request::to_grow(reservation, call, sizes, self.deadline).run().await?;
        self.state.add_requested(granted);
        Ok(granted)
    }

    #[cold]
    fn overdrawn(&self, bytes: u64) -> Error {
        Error::invalid(format!(
            "cannot take {bytes} B from {self:?}; give back only what was granted, and only once"
        ))
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation")
            .field("task", &self.state.task().name())
            .field("name", &self.name())
            .field("size", &self.size())
            .finish()
    }
}

/// A [`Reservation`] with another deadline, for as long as this lives.
#[derive(Debug)]
#[must_use = "the deadline applies only to calls made through this"]
pub struct Within<'a> {
    reservation: &'a mut Reservation,
    usual: Duration,
}

impl Deref for Within<'_> {
    type Target = Reservation;

    fn deref(&self) -> &Reservation {
        self.reservation
    }
}

impl DerefMut for Within<'_> {
    fn deref_mut(&mut self) -> &mut Reservation {
        self.reservation
    }
}

impl Drop for Within<'_> {
    fn drop(&mut self) {
        self.reservation.deadline = self.usual;
    }
}
