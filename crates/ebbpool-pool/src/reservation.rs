use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use ebbpool_policy::Claim;

use crate::accounting::{Alert, Balance, Meter};
use crate::request::{Consumer, Request, Style, Want};
use crate::spill::Source;
use crate::task::TaskState;
use crate::{Error, Mode, SpillRequests, Task};

/// Execution memory that one operator holds. Reserve before you allocate; shrink after you free.
///
/// | Call | Grants | When memory is short |
/// | --- | --- | --- |
/// | [`try_grow`](Self::try_grow) | all or nothing | evicts, then refuses |
/// | [`grow`](Self::grow) | all or nothing | evicts, spills, then waits |
/// | [`acquire`](Self::acquire) | up to what is asked | evicts, then waits for a fair minimum |
/// | [`force_grow`](Self::force_grow) | all | evicts, then goes into debt |
///
/// While memory is plentiful, each of these and [`shrink`](Self::shrink) is a few loads and
/// stores on a cache line of the reservation's own.
#[must_use = "the bytes go back to the budget as soon as this is dropped"]
pub struct Reservation {
    balance: Balance,
    /// Where other requests ask this reservation to spill, if they can.
    pub(crate) source: Option<Arc<Source>>,
    spillable: bool,
    deadline: Duration,
}

impl Reservation {
    pub(crate) fn new(task: Arc<TaskState>, name: &str) -> Self {
        let deadline = task.pool.deadline;
        Self { balance: Balance::new(task, name), source: None, spillable: false, deadline }
    }

    /// The bytes held.
    #[inline]
    pub fn size(&self) -> u64 {
        self.balance.size()
    }

    /// The name that the reservation was given.
    pub fn name(&self) -> &str {
        &self.meter().name
    }

    /// The task that it belongs to.
    pub fn task(&self) -> Task {
        Task(self.balance.task().clone())
    }

    /// Where the memory that it stands for should be allocated.
    pub fn mode(&self) -> Mode {
        self.balance.task().pool.mode
    }

    /// Grows by `bytes` or not at all. It may evict blocks, but never waits or does I/O.
    ///
    /// # Errors
    ///
    /// If the bytes are not to be had now. Nothing is evicted for a request that is refused, and
    /// an error that is dropped unread costs little.
    #[inline]
    pub fn try_grow(&mut self, bytes: u64) -> Result<(), Error> {
        self.reserve(Style::Try, bytes, self.size()).map(drop)
    }

    /// [`try_grow`](Self::try_grow) for a reservation that stands for several buffers, which
    /// spill separately. The policy judges the request by `part`, the size of the one that grows.
    ///
    /// # Errors
    ///
    /// As `try_grow`.
    #[inline]
    pub fn try_grow_part(&mut self, part: u64, bytes: u64) -> Result<(), Error> {
        self.reserve(Style::Try, bytes, part).map(drop)
    }

    /// The fast path of [`try_grow_part`](Self::try_grow_part) alone: it grows only if it can
    /// without evicting. No listener or destructor of a cache runs, so the caller may hold a lock
    /// that those take. After `false`, `try_grow_part` may still succeed.
    #[inline]
    #[must_use = "nothing is reserved if this is false"]
    pub fn grow_part_if_free(&mut self, part: u64, bytes: u64) -> bool {
        self.balance.grow_in_lease(bytes) || self.grow_directly(bytes, part)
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
        self.reserve(Style::Grow, bytes, self.size()).map(drop)
    }

    /// [`grow`](Self::grow) for any executor. Dropping the future withdraws the request.
    ///
    /// # Errors
    ///
    /// As `grow`.
    pub async fn grow_async(&mut self, bytes: u64) -> Result<(), Error> {
        self.reserve_async(Style::Grow, bytes).await.map(drop)
    }

    /// Spark's `acquireExecutionMemory`: grows by up to `bytes`, and returns how many.
    ///
    /// It blocks only while the task cannot have its floor, `1/2N` of execution memory, and it
    /// makes nobody spill. A short grant, which may be 0, is the caller's cue to spill.
    ///
    /// # Errors
    ///
    /// At the deadline, on cancellation, or to break a deadlock.
    #[inline]
    pub fn acquire(&mut self, bytes: u64) -> Result<u64, Error> {
        self.reserve(Style::Acquire, bytes, self.size())
    }

    /// [`acquire`](Self::acquire) without the wait, and without I/O. Evictions stand even if it fails.
    ///
    /// # Errors
    ///
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock) where `acquire` would wait.
    #[inline]
    pub fn try_acquire(&mut self, bytes: u64) -> Result<u64, Error> {
        self.reserve(Style::TryAcquire, bytes, self.size())
    }

    /// [`acquire`](Self::acquire) for any executor. Dropping the future withdraws the request.
    ///
    /// # Errors
    ///
    /// As `acquire`.
    pub async fn acquire_async(&mut self, bytes: u64) -> Result<u64, Error> {
        self.reserve_async(Style::Acquire, bytes).await
    }

    /// Records memory that exists already, past any cap or limit. What eviction cannot make room
    /// for becomes [debt](crate::Usage::debt), and nothing is granted until that is paid.
    ///
    /// # Errors
    ///
    /// Only if execution would hold more than [`MAX_BUDGET`](crate::MAX_BUDGET).
    #[inline]
    pub fn force_grow(&mut self, bytes: u64) -> Result<(), Error> {
        if self.grow_lock_free(bytes) { Ok(()) } else { self.overdraw(bytes) }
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
        if !self.balance.shrink_in_lease(bytes) {
            self.release(bytes);
        }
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
        let mut part = Self::new(self.balance.task().clone(), self.name());
        part.deadline = self.deadline;
        self.balance.transfer(&mut part.balance, bytes);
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
            Arc::ptr_eq(self.balance.task(), other.balance.task()),
            "cannot merge {other:?} into {self:?}: they belong to different tasks"
        );
        let bytes = other.size();
        other.balance.transfer(&mut self.balance, bytes);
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
        self.spillable = spillable;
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

    pub(crate) fn meter(&self) -> &Arc<Meter> {
        self.balance.meter()
    }

    #[inline]
    pub(crate) fn grow_lock_free(&mut self, bytes: u64) -> bool {
        self.grow_part_if_free(self.size(), bytes)
    }

    /// What a request needs to know of this reservation, detached from it.
    pub(crate) fn consumer(&self) -> Consumer {
        Consumer {
            meter: self.meter().clone(),
            source: self.source.clone(),
            deadline: self.deadline,
        }
    }

    pub(crate) fn claim(&self, bytes: u64, reserved: u64) -> Claim {
        let mut claim = self.balance.task().claim(bytes);
        (claim.reserved, claim.spillable) = (reserved, self.spillable);
        claim.reclaimable = self.source.as_ref().is_some_and(|source| !source.own_thread);
        claim
    }

    /// Adds bytes that a request has booked to the task.
    pub(crate) fn credit(&mut self, bytes: u64) {
        self.balance.credit(bytes);
    }

    #[inline]
    fn reserve(&mut self, style: Style, bytes: u64, reserved: u64) -> Result<u64, Error> {
        if self.balance.grow_in_lease(bytes) {
            Ok(bytes)
        } else {
            self.reserve_outside_lease(style, bytes, reserved)
        }
    }

    #[inline(never)]
    fn reserve_outside_lease(
        &mut self,
        style: Style,
        bytes: u64,
        reserved: u64,
    ) -> Result<u64, Error> {
        if self.grow_directly(bytes, reserved) {
            return Ok(bytes);
        }
        let granted = self.request(style, bytes, reserved).run()?;
        self.credit(granted);
        Ok(granted)
    }

    async fn reserve_async(&mut self, style: Style, bytes: u64) -> Result<u64, Error> {
        if self.grow_lock_free(bytes) {
            return Ok(bytes);
        }
        // Boxed, so that callers' futures do not carry a slow path that they rarely take.
        let granted = Box::pin(self.request(style, bytes, self.size()).run_async()).await?;
        self.credit(granted);
        Ok(granted)
    }

    fn grow_directly(&mut self, bytes: u64, reserved: u64) -> bool {
        self.balance.grow_directly(&self.claim(bytes, reserved))
    }

    fn request(&self, style: Style, bytes: u64, reserved: u64) -> Request<'_> {
        let want = Want::new(style, self.claim(bytes, reserved));
        Request::new(self.balance.task(), want, Some(self.consumer()))
    }

    #[cold]
    fn overdraw(&mut self, bytes: u64) -> Result<(), Error> {
        let task = self.balance.task().clone();
        task.pool.arbiter().overdraw(&task, bytes)?;
        self.credit(bytes);
        task.pool.evict_debt(false);
        Ok(())
    }

    #[inline(never)]
    fn release(&mut self, bytes: u64) {
        if self.balance.shrink_directly(bytes).has(Alert::Waiters) {
            let asker = self.source.as_ref().and_then(|source| source.first_asker());
            let task = self.balance.task();
            let mut arbiter = task.pool.arbiter();
            asker.into_iter().for_each(|ticket| arbiter.earmark(ticket, bytes));
            if task.guarantee > 0 {
                // Bytes within a guarantee stay with the task, and skip the queue.
                arbiter.watch_task(task);
            }
        }
    }

    #[cold]
    fn overdrawn(&self, bytes: u64) -> Error {
        Error::invalid(format!(
            "cannot take {bytes} B from {self:?}; give back only what was granted, and only once"
        ))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release(self.size());
        if let Some(source) = self.source.as_ref().filter(|source| source.own_thread) {
            source.retire(self.balance.task());
        }
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation")
            .field("task", &self.balance.task().name)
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
