use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::source::{Custody, Operator};
use super::{BoxError, Loan, Source, Spill, this_thread};
use crate::request::{Consumer, Request, Style, Want};
use crate::task::TaskState;
use crate::{Error, Reservation};

struct Contents<S> {
    // Declared first, so that the memory is freed before its reservation is.
    state: S,
    memory: Reservation,
}

/// The contents, and whether their last spill went well.
type Taken<S> = (Box<Contents<S>>, Result<(), Error>);

impl<S> Contents<S> {
    fn detach(self) -> (S, Reservation) {
        let Self { state, mut memory } = self;
        memory.source = None;
        memory.set_spillable(false);
        (state, memory)
    }
}

impl<S: Spill> Operator for Contents<S> {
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
    source: Arc<Source>,
    task: Arc<TaskState>,
    deadline: Duration,
    state: PhantomData<fn() -> S>,
}

impl<S: Spill> Spillable<S> {
    pub(crate) fn new(mut memory: Reservation, state: S) -> Self {
        let (source, task) = (Source::attach(&mut memory, false), memory.task().0);
        source.hand_over(Custody::Idle(Box::new(Contents { state, memory })), |_| {});
        Self { source, deadline: task.pool.deadline, task, state: PhantomData }
    }

    /// Locks the state. It blocks while a spill is under way, and serves any request for one.
    ///
    /// # Errors
    ///
    /// [`SpillFailed`](crate::ErrorKind::SpillFailed) if a spill has failed since the last call,
    /// or has ever panicked.
    pub fn lock(&mut self) -> Result<SpillGuard<'_, S>, Error> {
        self.pending_spill().into_iter().for_each(Loan::spill);
        let (contents, verdict) = self.take();
        let guard = SpillGuard { owner: self, contents: Some(contents) };
        verdict.map(|()| guard)
    }

    /// [`lock`](Self::lock) for any executor.
    ///
    /// # Errors
    ///
    /// As `lock`.
    pub async fn lock_async(&mut self) -> Result<SpillGuard<'_, S>, Error> {
        self.guard_async().await
    }

    /// Locks the state with `bytes` more reserved: see [`SpillGuard::grow`].
    ///
    /// # Errors
    ///
    /// As [`Reservation::grow`] and [`lock`](Self::lock).
    pub fn grow(&mut self, bytes: u64) -> Result<SpillGuard<'_, S>, Error> {
        let mut guard = self.lock()?;
        guard.grow(bytes).map(|()| guard)
    }

    /// [`grow`](Self::grow) for any executor. Dropping the future withdraws the request.
    ///
    /// # Errors
    ///
    /// As `grow`.
    pub async fn grow_async(&mut self, bytes: u64) -> Result<SpillGuard<'_, S>, Error> {
        let mut guard = self.guard_async().await?;
        if guard.memory().grow_lock_free(bytes) {
            return Ok(guard);
        }
        let request = self.request(guard.memory(), bytes);
        drop(guard);
        let granted = Box::pin(request.run_async()).await;
        let granted = granted.map(|bytes| Granted { task: &self.task, bytes });
        let mut guard = self.guard_async().await?;
        granted?.credit(guard.memory());
        Ok(guard)
    }

    /// The bytes held. A spill may lower this at any time.
    pub fn size(&self) -> u64 {
        self.source.meter.size()
    }

    /// Sets how long each later `grow` may wait, in place of the pool's deadline.
    pub fn set_deadline(&mut self, deadline: Duration) {
        self.deadline = deadline;
    }

    /// Takes the state and its reservation back, once any spill under way has ended. Nobody can
    /// make it spill after that.
    ///
    /// # Errors
    ///
    /// As [`lock`](Self::lock). The state is dropped.
    pub fn into_inner(self) -> Result<(S, Reservation), Error> {
        let (contents, verdict) = self.take();
        verdict.map(|()| contents.detach())
    }

    /// [`into_inner`](Self::into_inner) for any executor.
    ///
    /// # Errors
    ///
    /// As `into_inner`.
    pub async fn into_inner_async(self) -> Result<(S, Reservation), Error> {
        let (contents, verdict) = self.take_async().await;
        verdict.map(|()| contents.detach())
    }

    /// The spill that other requests are waiting for, if there is one and it is ours to do.
    #[inline]
    fn pending_spill(&self) -> Option<Loan> {
        self.source.is_asked().then(|| self.source.lend(&mut self.source.slot.lock()))?
    }

    /// Takes the state for this thread, waiting out any spill, with news of a failed one.
    fn take(&self) -> Taken<S> {
        loop {
            match self.try_take(Some(this_thread())) {
                Some(taken) => return taken,
                None => self.source.owner.wait(),
            }
        }
    }

    fn try_take(&self, thread: Option<usize>) -> Option<Taken<S>> {
        let mut slot = self.source.slot.lock();
        let operator: Box<dyn Any> = slot.take_idle(Custody::Owner(thread))?;
        let contents = operator.downcast().expect("the slot holds what `new` put there");
        Some((contents, slot.take_failure(&self.source.meter)))
    }

    async fn guard_async(&self) -> Result<SpillGuard<'_, S>, Error> {
        if let Some(loan) = self.pending_spill() {
            self.task.pool.run_blocking(|| loan.spill()).await;
        }
        let (contents, verdict) = self.take_async().await;
        let guard = SpillGuard { owner: self, contents: Some(contents) };
        verdict.map(|()| guard)
    }

    async fn take_async(&self) -> Taken<S> {
        loop {
            match self.try_take(None) {
                Some(taken) => return taken,
                None => self.source.owner.notified().await,
            }
        }
    }

    /// A request to run once the state is unlocked. It is made while we have the state, so that
    /// it is not mistaken for the scratch memory of a spill on another thread.
    fn request(&self, memory: &Reservation, bytes: u64) -> Request<'_> {
        let want = Want::new(Style::Grow, memory.claim(bytes, memory.size()));
        Request::new(
            &self.task,
            want,
            Some(Consumer { deadline: self.deadline, ..memory.consumer() }),
        )
    }
}

impl<S> Drop for Spillable<S> {
    /// If another thread is spilling the state, that thread drops it.
    fn drop(&mut self) {
        self.source.retire(&self.task);
    }
}

impl<S> fmt::Debug for Spillable<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meter = &self.source.meter;
        f.debug_struct("Spillable").field("name", &meter.name).field("size", &meter.size()).finish()
    }
}

/// Bytes that are booked to a task and wait for their reservation to be locked.
struct Granted<'a> {
    task: &'a TaskState,
    bytes: u64,
}

impl Granted<'_> {
    fn credit(self, memory: &mut Reservation) {
        memory.credit(self.bytes);
        std::mem::forget(self);
    }
}

impl Drop for Granted<'_> {
    fn drop(&mut self) {
        self.task.pool.heed(self.task.pool.unbook(self.task, self.bytes));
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
    ///
    /// # Errors
    ///
    /// As `Reservation::grow` and [`Spillable::lock`].
    #[inline]
    pub fn grow(&mut self, bytes: u64) -> Result<(), Error> {
        if !self.owner.source.is_asked() && self.memory().grow_lock_free(bytes) {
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
        let request = owner.request(self.memory(), bytes);
        self.unlock();
        let result = catch_unwind(AssertUnwindSafe(|| {
            owner.pending_spill().into_iter().for_each(Loan::spill);
            request.run().map(|bytes| Granted { task: &owner.task, bytes })
        }));
        let (contents, verdict) = owner.take();
        self.contents = Some(contents);
        let granted = result.unwrap_or_else(|panic| resume_unwind(panic));
        verdict.and(granted).map(|granted| granted.credit(self.memory()))
    }

    fn unlock(&mut self) {
        if let Some(contents) = self.contents.take() {
            self.owner.source.hand_over(Custody::Idle(contents), |_| {});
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
