//! The lock around an operator's state, and the requests to spill that are left there.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ebbpool_sync::atomic::AtomicBool;
use ebbpool_sync::atomic::Ordering::Relaxed;
use ebbpool_sync::{Mutex, Signal, ThreadId};

use crate::consumer::Consumer;
use crate::error::{BoxError, Error};
use crate::wait_queue::{Awaited, Ticket};

/// An operator's state and its reservation, with the type erased.
pub(crate) trait Contents: Any + Send {
    fn spill(&mut self, wanted: u64) -> Result<(), BoxError>;
}

/// Taking the contents out is the lock.
enum State {
    Unlocked(Box<dyn Contents>),
    /// The owner has the contents, on this thread if that is known. An operator that spills on its
    /// own thread is always locked, except while it answers a request.
    Locked(Option<ThreadId>),
    Spilling {
        size_before: u64,
        /// The request that is doing the work, if one is.
        by: Option<Ticket>,
    },
    /// The owner has gone, or no longer takes requests.
    Closed,
}

pub(crate) enum Failure {
    /// Reported once.
    Error(BoxError),
    /// Reported on every call, since the state may be torn.
    Panic(String),
}

/// Whether an operator could be spilled now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Idle,
    Locked(Option<ThreadId>),
    Spilling,
}

/// An operator that may have something to free.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) status: Status,
    pub(super) bytes: u64,
    /// What requests have asked of it already.
    pub(super) asked_bytes: u64,
    pub(super) spills: u64,
    /// Its last spill freed nothing, and it has not changed since.
    pub(super) is_spent: bool,
    /// It has grown since its last spill.
    pub(super) has_refilled: bool,
}

/// How long an operator has left a request unanswered.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Silence {
    Brief,
    /// Enough to take it to be on the thread where it last polled for requests.
    Long,
    /// Enough to take it to be on the thread where it was last seen at all. With no thread to go by,
    /// an async request takes it to be waiting if its task is.
    VeryLong,
}

/// A spill that has begun. It ends with [`SpillLock::finish_spill`].
pub(crate) struct Spilling {
    /// `None` for an operator that spills on its own thread.
    pub(crate) contents: Option<Box<dyn Contents>>,
    pub(crate) wanted: u64,
    pub(crate) size_before: u64,
    pub(crate) is_for_debt: bool,
}

/// When an operator last spilled below its task's floor, and for how long others leave it alone.
#[derive(Clone, Copy)]
struct Backoff {
    since: Instant,
    first: Duration,
    length: Duration,
}

struct Slot {
    state: State,
    /// The requests that want it spilled: how to wake each, and the bytes that it needs.
    askers: BTreeMap<Ticket, (Arc<Signal>, u64)>,
    /// What they need together.
    asked_bytes: u128,
    /// Left when its own grow fails for want of its own spill: its size then, and the bytes needed.
    own_turn: Option<(u64, u64)>,
    /// Whether it is to spill for the pool's debt, if there still is any.
    owes_debt: bool,
    /// The operator's own request, while that is in the queue.
    own_request: Option<Arc<Signal>>,
    failure: Option<Failure>,
    /// How often it has spilled, its size after the last time, and whether that freed anything.
    spills: u64,
    size_after_spill: u64,
    has_freed: bool,
    backoff: Option<Backoff>,
    /// Whether it has waited out a deadline for its floor, and has not reached that floor since.
    has_waited_in_vain: bool,
}

/// One spillable operator of a task `T`.
pub(crate) struct SpillLock<T> {
    /// Rises with age, so that ties between victims always fall the same way.
    pub(super) id: u64,
    pub(super) task_id: u64,
    /// Weak, so that a request that once asked does not keep a finished task's guarantee alive.
    pub(crate) task: Weak<T>,
    pub(crate) consumer: Arc<Consumer>,
    pub(crate) spills_on_own_thread: bool,
    slot: Mutex<Slot>,
    /// Whether anybody wants a spill, for the owner to poll. Only a hint: decisions lock the slot.
    is_asked: AtomicBool,
    /// Wakes the owner when it is asked, and when a spill ends.
    pub(crate) owner: Signal,
    /// Where an operator that spills on its own thread was created or last polled, or 0.
    last_thread: AtomicUsize,
    has_polled: std::sync::atomic::AtomicBool,
    /// Whether the registry has it by its size. Set under the slot's lock while it is unlocked.
    is_indexed: std::sync::atomic::AtomicBool,
}

impl<T> SpillLock<T> {
    /// It starts locked.
    pub(crate) fn new(
        id: u64,
        (task_id, task): (u64, Weak<T>),
        consumer: Arc<Consumer>,
        spills_on_own_thread: bool,
    ) -> Self {
        let slot = Mutex::new(Slot {
            state: State::Locked(None),
            askers: BTreeMap::new(),
            owes_debt: false,
            own_request: None,
            failure: None,
            asked_bytes: 0,
            own_turn: None,
            spills: 0,
            size_after_spill: 0,
            has_freed: true,
            backoff: None,
            has_waited_in_vain: false,
        });
        let (is_asked, owner, last_thread, has_polled, is_indexed) = Default::default();
        Self {
            id,
            task_id,
            task,
            consumer,
            spills_on_own_thread,
            slot,
            is_asked,
            owner,
            last_thread,
            has_polled,
            is_indexed,
        }
    }

    // The owner's side.

    /// Takes the contents unless they are being spilled, with news of a spill that failed.
    pub(crate) fn try_lock(
        &self,
        thread: Option<ThreadId>,
    ) -> Option<(Box<dyn Contents>, Result<(), Error>)> {
        let mut slot = self.slot.lock();
        let contents = slot.take_contents(State::Locked(thread))?;
        let cause = match slot.failure.take() {
            None => return Some((contents, Ok(()))),
            Some(Failure::Error(error)) => error,
            Some(Failure::Panic(message)) => {
                let cause = format!("it panicked: {message}").into();
                slot.failure = Some(Failure::Panic(message));
                cause
            }
        };
        Some((contents, Err(Error::spill_failed(self.consumer.name.clone(), cause))))
    }

    pub(crate) fn unlock(&self, contents: Box<dyn Contents>) {
        self.change(State::Unlocked(contents), |_| {});
    }

    /// Ends all requests, and drops the contents unless somebody has them.
    pub(super) fn close(&self) {
        self.change(State::Closed, Slot::clear_requests);
    }

    #[inline]
    pub(crate) fn is_asked(&self) -> bool {
        self.is_asked.load(Relaxed)
    }

    pub(crate) fn is_closed(&self) -> bool {
        matches!(self.slot.lock().state, State::Closed)
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.slot.lock().failure.is_some()
    }

    #[inline]
    pub(crate) fn note_thread(&self, thread: Option<ThreadId>, is_poll: bool) {
        self.has_polled.store(is_poll, Relaxed);
        self.last_thread.store(thread.map_or(0, |thread| thread.0), Relaxed);
    }

    // The side of whoever spills it.

    /// Begins a spill if anybody wants one and the caller can do it. `debt` is the pool's.
    pub(crate) fn start_spill(&self, by: Option<Ticket>, debt: u64) -> Option<Spilling> {
        let mut slot = self.slot.lock();
        let size_before = self.consumer.lease.size();
        slot.owes_debt &= debt > 0;
        slot.own_turn.take_if(|&mut (size, _)| size_before < size);
        self.is_asked.store(slot.is_asked(), Relaxed);
        let is_for_debt = slot.owes_debt;
        if !slot.is_asked() || slot.failure.is_some() || size_before == 0 {
            return None;
        }
        let spilling = State::Spilling { size_before, by };
        let contents = if self.spills_on_own_thread && matches!(slot.state, State::Locked(_)) {
            slot.state = spilling;
            None
        } else {
            Some(slot.take_contents(spilling)?)
        };
        // Each request's shortfall has the debt in it.
        let asked = slot.asked_bytes().saturating_add(slot.own_turn.map_or(0, |(_, bytes)| bytes));
        Some(Spilling { contents, wanted: asked.max(debt), size_before, is_for_debt })
    }

    /// Ends a spill. Those who still need more will ask again. If the task was `below_floor`, others
    /// leave the operator alone for twice that long, and for twice as long again each time.
    pub(crate) fn finish_spill(
        &self,
        Spilling { contents, size_before, .. }: Spilling,
        failure: Option<Failure>,
        below_floor: Option<Duration>,
    ) {
        let size = self.consumer.lease.size();
        self.change(contents.map_or(State::Locked(None), State::Unlocked), |slot| {
            slot.clear_requests();
            slot.failure = failure;
            (slot.spills, slot.size_after_spill) = (slot.spills + 1, size);
            slot.has_freed = size < size_before;
            if !slot.has_freed {
                return;
            }
            let recent = slot.backoff.filter(|last| last.since.elapsed() / 4 < last.length);
            slot.backoff = below_floor.map(|first| {
                let length = recent.map_or(first, |last| last.length).saturating_mul(2);
                Backoff { since: Instant::now(), first, length }
            });
            slot.has_waited_in_vain &= below_floor.is_some();
        });
    }

    /// What it held when the spill that is under way began.
    pub(crate) fn size_before_spill(&self) -> Option<u64> {
        match self.slot.lock().state {
            State::Spilling { size_before, .. } => Some(size_before),
            _ => None,
        }
    }

    /// The request that bytes freed now belong to: the one that does the work, or else the oldest.
    pub(crate) fn beneficiary(&self) -> Option<Ticket> {
        let slot = self.slot.lock();
        match slot.state {
            State::Spilling { by: Some(ticket), .. } => Some(ticket),
            _ => slot.askers.keys().next().copied(),
        }
    }

    // The side of requests.

    pub(super) fn candidate(&self) -> Option<Candidate> {
        let slot = self.slot.lock();
        let size = self.consumer.lease.size();
        let (status, bytes) = match slot.state {
            State::Unlocked(_) => (Status::Idle, size),
            State::Locked(thread) => (Status::Locked(thread), size),
            // What it has shed so far may still be charged to its task.
            State::Spilling { size_before, .. } => (Status::Spilling, size.max(size_before)),
            State::Closed => return None,
        };
        (bytes > 0 && slot.failure.is_none()).then(|| Candidate {
            status,
            bytes,
            asked_bytes: slot.asked_bytes(),
            spills: slot.spills,
            is_spent: !slot.has_freed && size == slot.size_after_spill,
            has_refilled: size > slot.size_after_spill,
        })
    }

    /// Whether it has just written a small run. With `is_brief`, only the first two doublings count.
    pub(super) fn is_backing_off(&self, is_brief: bool) -> bool {
        self.slot.lock().backoff.is_some_and(|Backoff { since, first, length }| {
            since.elapsed() < if is_brief { length.min(first.saturating_mul(4)) } else { length }
        })
    }

    /// Lets the owner find, by polling, the spill that its own grow has just failed for.
    pub(super) fn note_own_turn(&self, bytes: u64) {
        self.slot.lock().own_turn = Some((self.consumer.lease.size(), bytes));
        self.is_asked.store(true, Relaxed);
    }

    /// Whether its own request should wait for its task's floor. One wait that `has_ended` at the
    /// deadline or in a deadlock is enough: the next would only end the same way.
    pub(super) fn waits_for_floor(&self, has_ended: bool) -> bool {
        let mut slot = self.slot.lock();
        slot.has_waited_in_vain |= has_ended;
        !slot.has_waited_in_vain
    }

    /// Leaves a request for `bytes`, or for the pool's debt if there is no `asker`. Returns whether
    /// the operator is busy, in which case the asker is woken when that changes.
    pub(super) fn ask(&self, asker: Option<(Ticket, &Arc<Signal>)>, bytes: u64) -> bool {
        let mut slot = self.slot.lock();
        let is_busy = match slot.state {
            State::Closed => return false,
            State::Unlocked(_) => false,
            State::Locked(_) | State::Spilling { .. } => true,
        };
        let was_asked = !slot.askers.is_empty() || slot.owes_debt;
        match asker {
            Some((ticket, signal)) => {
                slot.remove_asker(ticket);
                slot.asked_bytes += u128::from(bytes);
                slot.askers.insert(ticket, (signal.clone(), bytes));
            }
            None => slot.owes_debt = true,
        }
        self.is_asked.store(true, Relaxed);
        let own_request = slot.own_request.clone().filter(|_| is_busy && !was_asked);
        drop(slot);
        if is_busy {
            own_request.inspect(|signal| signal.notify());
            self.owner.notify();
        }
        is_busy
    }

    pub(super) fn is_asked_by(&self, ticket: Ticket) -> bool {
        self.slot.lock().askers.contains_key(&ticket)
    }

    pub(super) fn withdraw(&self, ticket: Ticket) {
        let mut slot = self.slot.lock();
        slot.remove_asker(ticket);
        self.is_asked.store(slot.is_asked(), Relaxed);
    }

    /// Has the operator's own request woken when it is asked or has spilled. Returns whether it has
    /// been asked already.
    pub(super) fn set_own_request(&self, signal: Option<Arc<Signal>>, debt: u64) -> bool {
        let mut slot = self.slot.lock();
        slot.own_request = signal;
        !slot.askers.is_empty() || (slot.owes_debt && debt > 0)
    }

    /// The operator, for the search for deadlocks. One that spills on its own thread may have moved
    /// since it was last seen, and an async guard has no thread, so those count only after a silence.
    pub(crate) fn as_awaited(&self, silence: Silence, is_async: bool) -> Awaited {
        let (status, bytes) =
            self.candidate().map_or((Status::Idle, 0), |it| (it.status, it.bytes));
        let enough = if self.has_polled.load(Relaxed) { Silence::Long } else { Silence::VeryLong };
        let thread = match status {
            Status::Locked(None) if self.spills_on_own_thread && silence >= enough => {
                Some(ThreadId(self.last_thread.load(Relaxed)))
            }
            Status::Locked(thread) => thread,
            Status::Idle | Status::Spilling => None,
        };
        let waits_with_task =
            is_async && status == Status::Locked(None) && silence == Silence::VeryLong;
        Awaited { operator: self.id, task: self.task_id, bytes, thread, waits_with_task }
    }

    // The registry's side.

    /// Its size and whether it [is spent](Candidate::is_spent), if it is unlocked. Those stay true
    /// until [`take_indexed`](Self::take_indexed).
    pub(super) fn index(&self) -> Option<(u64, bool)> {
        let slot = self.slot.lock();
        let (is_unlocked, size) =
            (matches!(slot.state, State::Unlocked(_)), self.consumer.lease.size());
        self.is_indexed.store(is_unlocked, Relaxed);
        is_unlocked.then_some((size, !slot.has_freed && size == slot.size_after_spill))
    }

    /// For whoever has just taken the contents.
    #[inline]
    pub(super) fn take_indexed(&self) -> bool {
        self.is_indexed.load(Relaxed) && self.is_indexed.swap(false, Relaxed)
    }

    /// Changes the state, unless it is closed, and wakes whoever was waiting for that.
    fn change(&self, state: State, amend: impl FnOnce(&mut Slot)) {
        let mut slot = self.slot.lock();
        let owner_may_wait =
            matches!(slot.state, State::Spilling { .. }) || matches!(state, State::Closed);
        let left_over = match slot.state {
            State::Closed => state,
            _ => std::mem::replace(&mut slot.state, state),
        };
        let own_request = slot.own_request.iter().filter(|_| owner_may_wait);
        let askers = slot.askers.values().map(|(signal, _)| signal);
        let to_wake: Vec<_> = askers.chain(own_request).cloned().collect();
        amend(&mut slot);
        self.is_asked.store(slot.is_asked(), Relaxed);
        drop(slot);
        drop(left_over);
        to_wake.iter().for_each(|signal| signal.notify());
        if owner_may_wait {
            self.owner.notify();
        }
    }
}

impl Slot {
    fn is_asked(&self) -> bool {
        !self.askers.is_empty() || self.owes_debt || self.own_turn.is_some()
    }

    fn asked_bytes(&self) -> u64 {
        self.asked_bytes.try_into().unwrap_or(u64::MAX)
    }

    fn remove_asker(&mut self, ticket: Ticket) {
        self.asked_bytes -= self.askers.remove(&ticket).map_or(0, |(_, bytes)| bytes.into());
    }

    fn clear_requests(&mut self) {
        self.askers.clear();
        (self.asked_bytes, self.owes_debt, self.own_turn) = (0, false, None);
    }

    fn take_contents(&mut self, state: State) -> Option<Box<dyn Contents>> {
        match std::mem::replace(&mut self.state, state) {
            State::Unlocked(contents) => Some(contents),
            other => {
                self.state = other;
                None
            }
        }
    }
}
