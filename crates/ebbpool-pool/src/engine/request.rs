//! The slow path, for blocking and async requests alike.
//!
//! [`Request::decide`] looks at exact figures under the lock, and says what to do outside it. It
//! tries free memory, eviction, spilling and waiting in that order, and then refuses.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbpool_policy::Claim;
use ebbpool_sync::{Caller, Signal};

use super::lock::Locked;
use super::spilling::in_spill;
use super::storage::Reclaimed;
use super::{Engine, Operator, ReservationState, TaskState};
use crate::consumer::Consumer;
use crate::error::{Error, ErrorKind, Requester};
use crate::hook::Hook;
use crate::ledger::Take;
use crate::need::{Call, Need, PoolFigures, TaskFigures, Want};
use crate::spill::{Found, Scope, Shortfall, VictimSearch};
use crate::storage::Eviction;
use crate::task_counter::{Flag, Grant};
use crate::wait_queue::{Member, Sleep, Ticket};

/// The scratch memory that a reservation can have even in a full pool is this much, or this part of
/// the budget if that is more, and at most half of the budget.
const SCRATCH: u64 = 1 << 20;
const SCRATCH_PART: u64 = 32;

/// How long a request whose time is up keeps the place that it takes in order to spill.
const LAST_PLACE: Duration = Duration::from_secs(1);

/// One call for execution memory. Dropping it, at any point, withdraws it.
pub(crate) struct Request<'a> {
    task: &'a Arc<TaskState>,
    /// `None` for an admission.
    consumer: Option<Arc<Consumer>>,
    operator: Option<Arc<Operator>>,
    want: Want,
    caller: Caller,
    deadline: Duration,
    /// Whether it is scratch memory that may become debt.
    may_overdraw: bool,
    /// Bytes that were evicted for it, and are neither free nor granted.
    in_hand: u64,
    /// A request takes a place in the queue before it spills, sleeps or uses the hook.
    place: Option<Place>,
    /// One that it has left. Its signal may hold a waker, which is not to be dropped under the lock.
    former_place: Option<Place>,
    /// When it first slept.
    since: Option<Instant>,
    is_impatient: bool,
    /// The error that it ends with, unless a last spill helps.
    ending: Option<ErrorKind>,
    search: VictimSearch<TaskState>,
    /// The last search since it woke, if that found nobody to spill.
    searched: Option<Searched>,
}

struct Place {
    ticket: Ticket,
    signal: Arc<Signal>,
    /// The queue's count of unpins when the request last began to find out what can be evicted.
    unpins: u64,
}

#[derive(Clone, Copy)]
struct Searched {
    scope: Scope,
    /// A task over its cap has to search again whenever this changes.
    excess: u64,
    expects_spill: bool,
}

/// The figures behind a decision.
#[derive(Clone, Copy)]
struct Seen<'a> {
    need: Need,
    task: TaskFigures,
    pool: PoolFigures<'a>,
}

enum Step<'a> {
    Granted(u64),
    Refused(ErrorKind, Seen<'a>),
    Overdraw,
    Evict {
        bytes: u64,
        protected: u64,
    },
    Spill(Scope, Seen<'a>),
    Sleep,
    /// A sibling is in the middle of changing the total weight, which takes a few instructions.
    Yield,
}

impl<'a> Request<'a> {
    pub(crate) fn to_admit(task: &'a Arc<TaskState>, minimum: u64) -> Self {
        let want = Want::new(Call::Admit, task.counter.figures().claim(minimum));
        Self::new(task, want, Caller::Async, task.engine.config.deadline)
    }

    /// A request for `reservation`, which the policy judges as one of `reserved` bytes. It borrows
    /// only `task`, so that the reservation can be spilled while the request waits.
    pub(crate) fn to_grow(
        (task, reservation): (&'a Arc<TaskState>, &ReservationState),
        (call, caller): (Call, Caller),
        (bytes, reserved): (u64, u64),
        deadline: Duration,
    ) -> Self {
        let want = Want::new(call, reservation.claim(bytes, reserved));
        let mut request = Self::new(task, want, caller, deadline);
        request.consumer = Some(reservation.consumer.clone());
        request.operator = reservation.operator.clone();
        request.operator.as_ref().inspect(|operator| operator.note_thread(caller.thread()));

        let size_before = request.operator.as_ref().and_then(|it| it.size_before_spill());
        if size_before.is_some() || in_spill() {
            let budget = task.engine.layout().execution;
            let modest = SCRATCH.max(budget / SCRATCH_PART).min(budget / 2);
            let scratch = reservation.size().saturating_sub(size_before.unwrap_or(0));
            request.may_overdraw = scratch.saturating_add(bytes) <= modest;
            let is_partial = call.is_partial() && !request.may_overdraw;
            request.want.call = if is_partial { Call::TryAcquire } else { Call::TryGrow };
            (request.want.is_scratch, request.want.claim.spillable) = (true, false);
        }
        request
    }

    fn new(task: &'a Arc<TaskState>, want: Want, caller: Caller, deadline: Duration) -> Self {
        Self {
            task,
            consumer: None,
            operator: None,
            want,
            caller,
            deadline,
            may_overdraw: false,
            in_hand: 0,
            place: None,
            former_place: None,
            since: None,
            is_impatient: false,
            ending: (deadline.is_zero() && want.call.may_wait()).then_some(ErrorKind::Timeout),
            search: VictimSearch::new(),
            searched: None,
        }
    }

    /// Grants bytes to the task, and returns how many. They are granted in the poll that returns
    /// them, so a dropped future has none.
    pub(crate) async fn run(mut self) -> Result<u64, Error> {
        loop {
            let step = self.decide();
            self.withdraw();
            match step {
                Step::Granted(bytes) => return Ok(bytes),
                Step::Refused(kind, seen) => return Err(self.refuse(kind, &seen)),
                Step::Overdraw => {
                    let bytes = self.want.claim.bytes;
                    return self.engine().lock().overdraw(self.task, bytes).map(|()| bytes);
                }
                Step::Evict { bytes, protected } => self.evict(bytes, protected).await,
                Step::Spill(scope, seen) => {
                    self.spill(scope, seen).await.map_err(|kind| self.refuse(kind, &seen))?;
                }
                Step::Sleep => self.sleep().await,
                Step::Yield => ebbpool_sync::yield_now(),
            }
        }
    }

    fn decide(&mut self) -> Step<'a> {
        let engine = self.engine();
        if let Some(operator) = &self.operator {
            self.want.claim.reserved = operator.consumer.lease.size();
        }
        let mut locked = engine.lock();
        locked.revoke_leases();
        loop {
            self.catch_up(&mut locked);
            let view = self.task.counter.view(&engine.ledger);
            if !view.is_exact {
                return Step::Yield;
            }
            let (task, pool) = (view.task, engine.figures_to_evict(view.load, view.free));
            let need = locked.queue().need((self.ticket(), &self.want), &task, &pool, self.in_hand);
            // `None` means that something has changed, by our hand or another's: look again.
            if let Some(step) = self.next_step(&mut locked, Seen { need, task, pool }) {
                return step;
            }
        }
    }

    /// Tells the queue what the request wants now, and learns what has happened to it.
    fn catch_up(&mut self, locked: &mut Locked<'_>) {
        let Some(Place { ticket, unpins, .. }) = &mut self.place else { return };
        if self.want.evictable == u64::MAX {
            *unpins = locked.queue().unpins();
        }
        let ticket = *ticket;
        let Some(queued) = locked.queue().member(ticket) else {
            // Its deadline has passed, or its task was cancelled.
            (self.former_place, self.ending) = (self.place.take(), Some(ErrorKind::Timeout));
            return;
        };
        self.is_impatient = queued.is_impatient();
        if locked.queue().resume(ticket, self.want) {
            self.ending.get_or_insert(ErrorKind::Deadlock);
        }
    }

    fn next_step(&mut self, locked: &mut Locked<'_>, seen: Seen<'a>) -> Option<Step<'a>> {
        let (need, Want { call, claim, .. }) = (seen.need, self.want);
        let refused = |kind| Some(Step::Refused(kind, seen));
        if self.task.is_cancelled() {
            return refused(ErrorKind::Cancelled);
        }
        if need.eviction() > 0 {
            if self.hook_for_eviction().is_some() {
                self.enqueue(locked)?;
            }
            self.deposit(locked);
            return Some(Step::Evict { bytes: need.eviction(), protected: need.terms.protected });
        }
        if let Some(bytes) = need.grant() {
            return self.take(locked, bytes, &seen).map(|()| Step::Granted(bytes));
        }

        let can_spill = call.may_wait() && !self.engine().operators.is_empty();
        let may_fit = can_spill && call == Call::Grow && claim.bytes <= need.terms.cap;
        if need.excess > 0 && !may_fit && !self.may_overdraw {
            return refused(self.bound_met(&seen));
        }
        let widest = match (self.ending, self.is_impatient) {
            (Some(_), _) => Scope::LastChance,
            (None, true) => Scope::Anybody,
            (None, false) => Scope::AboveShare,
        };
        let searched = self.searched.filter(|searched| searched.excess == need.excess);
        if can_spill && searched.is_none() {
            return self.start_search(locked, Scope::AboveShare, seen);
        }
        if self.ending.is_some() || searched.is_none_or(|searched| !searched.expects_spill) {
            // Running tasks may soon make room for an admission, so it waits a while first.
            if !claim.last_resort && (call != Call::Admit || widest > Scope::AboveShare) {
                self.want.claim.last_resort = true;
                return None;
            }
            if searched.is_some_and(|searched| searched.scope < widest) {
                return self.start_search(locked, widest, seen);
            }
        }

        match (call, self.ending) {
            _ if self.may_overdraw => Some(Step::Overdraw),
            (Call::TryGrow, _) => refused(ErrorKind::Exhausted),
            (Call::TryAcquire, _) => refused(ErrorKind::WouldBlock),
            (_, Some(ErrorKind::Deadlock)) if self.has_asked_more(locked) => {
                self.go_to_sleep(locked, &need)
            }
            (_, Some(ErrorKind::Deadlock)) if need.excess > 0 => refused(self.bound_met(&seen)),
            (_, Some(kind)) => refused(kind),
            (_, None) => self.go_to_sleep(locked, &need),
        }
    }

    /// Takes `bytes`, unless a lock-free caller has overtaken the request.
    fn take(&mut self, locked: &mut Locked<'_>, bytes: u64, seen: &Seen<'_>) -> Option<()> {
        let (engine, terms) = (self.engine(), seen.need.terms);
        let grant = match (self.want.call, bytes) {
            (Call::Admit, _) => Grant::Flag(Flag::Admitted),
            (_, 0) => Grant::Flag(Flag::Registered),
            _ => Grant::Bytes { bytes, cap: terms.cap },
        };
        let take = Take { locked: true, leaving: seen.pool.headroom(terms.execution_limit) };
        let change = self.task.counter.grant(&engine.ledger, grant, take, &mut self.in_hand)?;
        locked.free(std::mem::take(&mut self.in_hand));
        let ticket = self.ticket();
        if let Some(ticket) = ticket {
            locked.dequeue(ticket);
            self.former_place = self.place.take();
        }
        locked.queue().note_grant(ticket, seen.task.id, change.moved);
        engine.note_peaks(self.task, change.held, engine.ledger.load().0.execution);
        Some(())
    }

    /// Returns the request's ticket, or takes a place and returns `None`: figures and evictions
    /// from before that may have missed a release or an unpin that woke nobody.
    fn enqueue(&mut self, locked: &mut Locked<'_>) -> Option<Ticket> {
        if self.place.is_some() {
            return self.ticket();
        }
        self.want.evictable = u64::MAX;
        let signal = Arc::new(Signal::default());
        let deadline = if self.ending.is_some() { LAST_PLACE } else { self.deadline };
        let ticket = locked.enqueue(self.task, self.want, signal.clone(), deadline);
        self.place = Some(Place { ticket, signal, unpins: 0 });
        None
    }

    /// Turns what is in hand into an earmark, which the deadline frees if nobody polls the request.
    fn deposit(&mut self, locked: &mut Locked<'_>) {
        if let Some(ticket) = self.ticket().filter(|_| self.in_hand > 0) {
            let bytes = std::mem::take(&mut self.in_hand);
            locked.free(bytes);
            locked.queue().note_reclaimed(ticket, bytes, &self.engine().figures());
        }
    }

    fn start_search(
        &mut self,
        locked: &mut Locked<'_>,
        scope: Scope,
        seen: Seen<'a>,
    ) -> Option<Step<'a>> {
        self.enqueue(locked)?;
        self.deposit(locked);
        Some(Step::Spill(scope, seen))
    }

    /// Whether it awaits an operator that the search for deadlocks knew nothing of.
    fn has_asked_more(&self, locked: &mut Locked<'_>) -> bool {
        let queued = self.ticket().and_then(|ticket| locked.queue().member(ticket));
        let known = queued.map_or(&[][..], |queued| &queued.awaited);
        self.search.awaited().iter().any(|new| !known.iter().any(|old| Arc::ptr_eq(old, new)))
    }

    fn go_to_sleep(&mut self, locked: &mut Locked<'_>, need: &Need) -> Option<Step<'a>> {
        let ticket = self.enqueue(locked)?;
        self.deposit(locked);
        let can_spill = self.want.call == Call::Grow && self.searched.is_some();
        let sleep = Sleep {
            thread: self.caller.thread(),
            excess: need.excess,
            awaits_floor: can_spill && need.is_below_floor(),
            unpins: self.place.as_ref()?.unpins,
        };
        locked.queue().member(ticket)?.awaited = self.search.awaited().to_vec();
        locked.queue().sleep(ticket, sleep);
        Some(Step::Sleep)
    }

    async fn sleep(&mut self) {
        if self.since.is_none() {
            self.since = Some(Instant::now());
            self.engine().note_sleep(self.task, self.want.claim.bytes);
        }
        let place = self.place.as_ref().expect("a request takes a place before it sleeps");
        self.caller.wait(&place.signal).await;
        (self.want.evictable, self.want.claim.last_resort) = (u64::MAX, false);
        (self.searched, self.ending) = (None, None);
        self.search.doubt();
    }

    async fn evict(&mut self, bytes: u64, protected: u64) {
        let (engine, may_write) = (self.engine(), self.want.call.may_wait());
        let mut reclaimed = Reclaimed::new(engine.share(), Eviction::sparing(protected, bytes));
        let evict = move || reclaimed.evict(bytes, may_write, None).map(|()| reclaimed);
        match self.work(self.hook_for_eviction(), evict).await {
            Some(Ok(reclaimed)) => self.in_hand += reclaimed.into_execution(),
            Some(Err(evictable)) => self.want.evictable = evictable,
            None => {}
        }
    }

    async fn spill(
        &mut self,
        scope: Scope,
        Seen { need, task, pool }: Seen<'_>,
    ) -> Result<(), ErrorKind> {
        let (engine, own) = (self.engine(), self.operator.as_ref());
        if own.is_some_and(|own| own.has_failed()) {
            // The owner could not use the bytes. It replaces this error with the spill's own.
            return Err(ErrorKind::SpillFailed);
        }
        let Place { ticket, ref signal, .. } = *self.place.as_ref().expect("it has taken a place");
        let (want, asker, thread) = (&self.want, (ticket, signal), self.caller.thread());
        let is_patient = !self.is_impatient && self.ending.is_none();
        let has_slept = self.since.is_some();
        let shortfall =
            Shortfall { want, need, task, pool, scope, is_patient, has_slept, asker, thread, own };
        match self.search.find(&engine.operators, &shortfall) {
            Found::Victim(victim) => {
                let engine = engine.share();
                let spill = move || engine.spill(&victim, Some(ticket));
                if self.work(self.hook(), spill).await == Some(0) {
                    self.search.doubt();
                }
                // Whether there still is a deadlock is for the queue to say.
                self.ending.take_if(|kind| *kind == ErrorKind::Deadlock);
            }
            Found::OwnTurn => return Err(ErrorKind::SpillRequested),
            // Another request's spill may have done the job since we looked.
            Found::Hopeless if self.task.counter.figures().held < task.held => {}
            Found::Hopeless => return Err(self.bound_met(&Seen { need, task, pool })),
            Found::Nobody { expects_spill, is_spent } => {
                self.want.claim.spillable &= !is_spent;
                self.searched = Some(Searched { scope, excess: need.excess, expects_spill });
            }
        }
        Ok(())
    }

    /// Does something that may block. `None` means that the request was served, or lost its place,
    /// while the work waited for the hook.
    async fn work<T: Send + 'static>(
        &mut self,
        hook: Option<&Hook>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let (Some(hook), Some(Place { ticket, signal, .. })) = (hook, &self.place) else {
            return Some(work());
        };
        // An `acquire` that has been served its floor still evicts for the rest.
        let is_needed = || {
            let mut locked = self.task.engine.lock();
            let is_queued = locked.queue().member(*ticket).is_some();
            locked.queue().is_unserved(*ticket) || (is_queued && self.want.call.is_partial())
        };
        let deadline = if self.ending.is_some() { Duration::ZERO } else { self.deadline };
        let result = Box::pin(hook.run(work, (signal, deadline), is_needed)).await;
        // The wait for the hook may have taken a notification from an operator.
        self.searched = None;
        result
    }

    /// Takes back what it asked of operators from a place that it has left.
    fn withdraw(&mut self) {
        if let Some(Place { ticket, .. }) = self.former_place.take() {
            self.search.withdraw(ticket, self.operator.as_ref());
        }
    }

    fn hook(&self) -> Option<&'a Hook> {
        self.engine().config.hook.as_ref().filter(|_| self.caller == Caller::Async)
    }

    fn hook_for_eviction(&self) -> Option<&'a Hook> {
        self.hook().filter(|_| self.want.call.may_wait() && self.engine().eviction_may_block())
    }

    /// Names the bound that a request above its cap has met.
    fn bound_met(&self, Seen { task, pool, .. }: &Seen<'_>) -> ErrorKind {
        let Claim { bytes, .. } = self.want.claim;
        if bytes > pool.load.layout.execution {
            ErrorKind::OverBudget
        } else if bytes > task.limit.saturating_sub(task.held) {
            ErrorKind::OverLimit
        } else {
            ErrorKind::OverCap
        }
    }

    #[cold]
    fn refuse(&self, kind: ErrorKind, Seen { need, task, .. }: &Seen<'_>) -> Error {
        let (engine, Want { call, claim, .. }) = (self.engine(), self.want);
        engine.count_refusal(self.task, self.consumer.as_deref());
        let requester = Requester::Task {
            consumer: self.consumer.as_ref().map(|consumer| consumer.name.clone()),
            held: task.held,
            below_cap: need.terms.cap.saturating_sub(task.held),
            limit: task.limit,
            awaited: self.search.awaited().iter().map(|it| it.consumer.name.clone()).collect(),
        };
        let available = need.available() + (task.charge() - task.held);
        engine.refuse(kind, (self.task.name(), requester), claim.bytes, available, call.may_wait())
    }

    fn engine(&self) -> &'a Engine {
        &self.task.engine
    }

    fn ticket(&self) -> Option<Ticket> {
        self.place.as_ref().map(|place| place.ticket)
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        let engine = self.engine();
        engine.free(self.in_hand);
        if let Some(ticket) = self.ticket() {
            engine.lock().dequeue(ticket);
            self.former_place = self.place.take();
        }
        self.withdraw();
        if let Some(since) = self.since {
            engine.count_wait(self.task, self.consumer.as_deref(), since.elapsed());
        }
    }
}
