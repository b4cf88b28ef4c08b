use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use ebbpool_sync::{Caller, finish_blocking};

use super::Reservation;
use crate::engine::{Operator, Permit, Request, TaskState};
use crate::error::{BoxError, Error, ErrorKind};
use crate::need::Call;
use crate::spill;

/// An operator's state that can move to disk to free memory.
pub trait Spill: Send + 'static {
    /// Frees memory, at least `wanted` bytes if it can, and shrinks `memory` to match.
    ///
    /// It runs on the thread of whichever request needs the room, never twice at once, and never
    /// while the owner holds a [`SpillGuard`]. The pool measures what was freed, and passes over
    /// a consumer that frees nothing.
    ///
    /// It may grow a reservation for scratch space. That may pass the task's cap and use bytes
    /// that are earmarked for waiters, but it never waits or spills. Even in a full pool it can
    /// have 1 MiB or a 32nd of the budget, up to half of the budget, which shows as debt.
    ///
    /// # Errors
    ///
    /// An error goes to the owner's next call, so leave the state fit for use. After a panic
    /// every call of the owner fails. The request that needed the room goes on without it.
    fn spill(&mut self, memory: &mut Reservation, wanted: u64) -> Result<(), BoxError>;
}

struct Contents<S> {
    // Declared first, so that the memory is freed before its reservation is.
    state: S,
    memory: Reservation,
}

impl<S: Spill> spill::Contents for Contents<S> {
    fn spill(&mut self, wanted: u64) -> Result<(), BoxError> {
        self.state.spill(&mut self.memory, wanted)
    }
}

/// An operator's state and its reservation, behind a lock that lets the pool make it [`Spill`].
///
/// While the state is unlocked, any request that needs its memory may spill it. While it is
/// locked, requests are left for the owner, who serves them in its next `lock` or `grow`.
///
/// ```
/// use ebbpool_pool::{BoxError, Pool, Reservation, Spill};
///
/// #[derive(Default)]
/// struct Sorter { rows: Vec<u64>, runs: usize }
///
/// impl Spill for Sorter {
///     fn spill(&mut self, memory: &mut Reservation, _wanted: u64) -> Result<(), BoxError> {
///         self.rows = Vec::new(); // after writing them out
///         self.runs += 1;
///         memory.free();
///         Ok(())
///     }
/// }
///
/// let pool = Pool::new(800)?;
/// let mut sorter = pool.task("query").spillable("sort", Sorter::default());
/// for row in 0..250 {
///     sorter.grow(8)?.rows.push(row);
/// }
/// assert_eq!(sorter.lock()?.runs, 2);
/// # Ok::<(), ebbpool_pool::Error>(())
/// ```
#[must_use = "the state and its bytes are dropped with this"]
pub struct Spillable<S> {
    operator: Arc<Operator>,
    task: Arc<TaskState>,
    deadline: Duration,
    state: PhantomData<fn() -> S>,
}

impl<S: Spill> Spillable<S> {
    pub(super) fn new(mut memory: Reservation, state: S) -> Self {
        let (operator, task) = (memory.state.make_operator(false), memory.task().0);
        operator.unlock(Box::new(Contents { state, memory }));
        Self { operator, deadline: task.engine().config().deadline, task, state: PhantomData }
    }

    /// Locks the state. It blocks while a spill is under way, and serves any request for one.
    ///
    /// # Errors
    ///
    /// [`SpillFailed`](ErrorKind::SpillFailed) if a spill has failed since the last call, or has
    /// ever panicked. [`Timeout`](ErrorKind::Timeout) if one is still under way at the deadline.
    pub fn lock(&mut self) -> Result<SpillGuard<'_, S>, Error> {
        self.lock_if_idle(Caller::Blocking)
            .unwrap_or_else(|| finish_blocking(self.serve_and_lock(Caller::Blocking)))
    }

    /// [`lock`](Self::lock) for any executor.
    ///
    /// # Errors
    ///
    /// As `lock`.
    pub async fn lock_async(&mut self) -> Result<SpillGuard<'_, S>, Error> {
        if let Some(result) = self.lock_if_idle(Caller::Async) {
            return result;
        }
        Box::pin(self.serve_and_lock(Caller::Async)).await
    }

    /// Locks the state with `bytes` more reserved: see [`SpillGuard::grow`].
    ///
    /// # Errors
    ///
    /// As [`Reservation::grow`] and [`lock`](Self::lock).
    pub fn grow(&mut self, bytes: u64) -> Result<SpillGuard<'_, S>, Error> {
        self.grow_if_idle(Caller::Blocking, bytes)
            .unwrap_or_else(|| finish_blocking(self.grow_slowly(Caller::Blocking, bytes)))
    }

    /// [`grow`](Self::grow) for any executor. Dropping the future withdraws the request.
    ///
    /// # Errors
    ///
    /// As `grow`.
    pub async fn grow_async(&mut self, bytes: u64) -> Result<SpillGuard<'_, S>, Error> {
        if let Some(result) = self.grow_if_idle(Caller::Async, bytes) {
            return result;
        }
        Box::pin(self.grow_slowly(Caller::Async, bytes)).await
    }

    /// The bytes held. A spill may lower this at any time.
    pub fn size(&self) -> u64 {
        self.operator.consumer.lease.size()
    }

    /// Sets how long each later call may wait, in place of the pool's deadline.
    pub fn set_deadline(&mut self, deadline: Duration) {
        self.deadline = deadline;
    }

    /// Takes the state and its reservation back, once any spill under way has ended. Nobody can
    /// make it spill after that.
    ///
    /// # Errors
    ///
    /// As [`lock`](Self::lock). The error has the operator: see [`from_error`](Self::from_error).
    pub fn into_inner(self) -> Result<(S, Reservation), Error> {
        finish_blocking(self.unwrap(Caller::Blocking))
    }

    /// [`into_inner`](Self::into_inner) for any executor.
    ///
    /// # Errors
    ///
    /// As `into_inner`.
    pub async fn into_inner_async(self) -> Result<(S, Reservation), Error> {
        self.unwrap(Caller::Async).await
    }

    /// Takes the operator out of the error with which [`into_inner`](Self::into_inner) failed. It is
    /// as it was, so a second `into_inner` succeeds unless its spill has panicked or fails again.
    pub fn from_error(error: &mut Error) -> Option<Self> {
        error.take_returned()
    }

    async fn unwrap(self, caller: Caller) -> Result<(S, Reservation), Error> {
        let taken = self.wait_and_lock(caller, self.deadline).await;
        let taken = taken.and_then(|(mut guard, verdict)| verdict.map(|()| guard.contents.take()));
        let Contents { state, mut memory } =
            *taken.map_err(|error| error.returning(self))?.expect(LOCKED);
        memory.state.forget_operator();
        Ok((state, memory))
    }

    /// The fast path of locking: nobody has asked for a spill, and none is under way.
    #[inline]
    fn lock_if_idle(&self, caller: Caller) -> Option<Result<SpillGuard<'_, S>, Error>> {
        if self.operator.is_asked() {
            return None;
        }
        let (contents, verdict) = self.task.engine().try_take(&self.operator, caller.thread())?;
        let guard = self.guard(contents);
        Some(verdict.map(|()| guard))
    }

    #[inline]
    fn grow_if_idle(&self, caller: Caller, bytes: u64) -> Option<Result<SpillGuard<'_, S>, Error>> {
        let locked = self.lock_if_idle(caller)?;
        locked.map(|mut guard| guard.memory().grow_lock_free(bytes).then_some(guard)).transpose()
    }

    async fn grow_slowly(&self, caller: Caller, bytes: u64) -> Result<SpillGuard<'_, S>, Error> {
        let mut guard = self.serve_and_lock(caller).await?;
        if bytes == 0 {
            return Ok(guard);
        }
        let request = self.request(guard.memory(), bytes, caller);
        drop(guard);
        let permit = match request.run().await {
            Err(error) if error.kind() != ErrorKind::SpillFailed => return Err(error),
            granted => granted.map(|bytes| Permit::new(&self.task, bytes)),
        };
        let (mut guard, verdict) = self.wait_and_lock(caller, self.deadline).await?;
        verdict.and(permit)?.add_to(&mut guard.memory().state);
        Ok(guard)
    }

    async fn serve_and_lock(&self, caller: Caller) -> Result<SpillGuard<'_, S>, Error> {
        self.serve_askers(caller).await;
        let (guard, verdict) = self.wait_and_lock(caller, self.deadline).await?;
        verdict.map(|()| guard)
    }

    async fn serve_askers(&self, caller: Caller) {
        if self.operator.is_asked() {
            self.task.engine().serve_askers(&self.operator, caller, self.deadline).await;
        }
    }

    /// Waits out any spill, and also returns whether the last one went well.
    async fn wait_and_lock(
        &self,
        caller: Caller,
        deadline: Duration,
    ) -> Result<(SpillGuard<'_, S>, Result<(), Error>), Error> {
        let (contents, verdict) = self.task.engine().take(&self.operator, caller, deadline).await?;
        Ok((self.guard(contents), verdict))
    }

    #[inline]
    fn guard(&self, contents: Box<dyn Any + Send>) -> SpillGuard<'_, S> {
        let contents = contents.downcast().expect("the lock holds what `new` put there");
        SpillGuard { owner: self, contents: Some(contents) }
    }

    /// A request to run once the state is unlocked. It is made while we have the state, so that
    /// it is not mistaken for the scratch memory of a spill on another thread.
    fn request(&self, memory: &Reservation, bytes: u64, caller: Caller) -> Request<'_> {
        let reservation = (&self.task, &memory.state);
        Request::to_grow(reservation, (Call::Grow, caller), (bytes, memory.size()), self.deadline)
    }
}

impl<S> Drop for Spillable<S> {
    /// If another thread is spilling the state, that thread drops it.
    fn drop(&mut self) {
        self.task.engine().close(&self.operator);
    }
}

impl<S> fmt::Debug for Spillable<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let consumer = &self.operator.consumer;
        let size = consumer.lease.size();
        f.debug_struct("Spillable").field("name", &consumer.name).field("size", &size).finish()
    }
}

/// The locked state of a [`Spillable`]. It derefs to the state.
///
/// Nobody else can spill the state while this lives, so hold it for a batch of work, and drop it
/// before waiting for input.
#[must_use = "the state is unlocked as soon as this is dropped"]
pub struct SpillGuard<'a, S: Spill> {
    owner: &'a Spillable<S>,
    /// `None` only inside `grow` and `drop`.
    contents: Option<Box<Contents<S>>>,
}

impl<S: Spill> SpillGuard<'_, S> {
    /// Reserves `bytes` more, as [`Reservation::grow`] does. If memory is short, for this request
    /// or another, the state is unlocked meanwhile and may have been spilled when this returns.
    /// If another thread is spilling it then, this waits for that spill even past the deadline.
    ///
    /// # Errors
    ///
    /// As `Reservation::grow` and [`Spillable::lock`].
    #[inline]
    pub fn grow(&mut self, bytes: u64) -> Result<(), Error> {
        if !self.owner.operator.is_asked() && self.memory().grow_lock_free(bytes) {
            return Ok(());
        }
        self.grow_unlocked(bytes)
    }

    /// [`Reservation::try_grow`]: the state stays locked and unspilled.
    ///
    /// # Errors
    ///
    /// As `Reservation::try_grow`.
    #[inline]
    pub fn try_grow(&mut self, bytes: u64) -> Result<(), Error> {
        self.memory().try_grow(bytes)
    }

    /// [`Reservation::shrink`].
    #[inline]
    #[track_caller]
    pub fn shrink(&mut self, bytes: u64) {
        self.memory().shrink(bytes);
    }

    /// The state and its reservation, side by side: for instance, to call [`Spill::spill`] yourself.
    #[inline]
    pub fn parts(&mut self) -> (&mut S, &mut Reservation) {
        let Contents { state, memory } = &mut **self.contents.as_mut().expect(LOCKED);
        (state, memory)
    }

    #[inline]
    fn memory(&mut self) -> &mut Reservation {
        self.parts().1
    }

    #[cold]
    fn grow_unlocked(&mut self, bytes: u64) -> Result<(), Error> {
        if bytes == 0 {
            return Ok(());
        }
        let owner = self.owner;
        let request = owner.request(self.memory(), bytes, Caller::Blocking);
        self.unlock();
        let result = catch_unwind(AssertUnwindSafe(|| {
            finish_blocking(owner.serve_askers(Caller::Blocking));
            finish_blocking(request.run()).map(|bytes| Permit::new(&owner.task, bytes))
        }));
        // A guard cannot be left without its state, so this wait has no deadline.
        let relocked = finish_blocking(owner.wait_and_lock(Caller::Blocking, Duration::MAX));
        let verdict;
        (*self, verdict) = relocked?;
        let permit = result.unwrap_or_else(|panic| resume_unwind(panic));
        verdict.and(permit).map(|permit| permit.add_to(&mut self.memory().state))
    }

    fn unlock(&mut self) {
        if let Some(contents) = self.contents.take() {
            self.owner.operator.unlock(contents);
        }
    }
}

const LOCKED: &str = "a guard has the state between calls";

impl<S: Spill> Deref for SpillGuard<'_, S> {
    type Target = S;

    #[inline]
    fn deref(&self) -> &S {
        &self.contents.as_ref().expect(LOCKED).state
    }
}

impl<S: Spill> DerefMut for SpillGuard<'_, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut S {
        self.parts().0
    }
}

impl<S: Spill> Drop for SpillGuard<'_, S> {
    fn drop(&mut self) {
        self.unlock();
    }
}

impl<S: Spill> fmt::Debug for SpillGuard<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SpillGuard").field(self.owner).finish()
    }
}
