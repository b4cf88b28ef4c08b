//! The slow path, for blocking and async requests alike.
//!
//! [`Request::decide`] looks at exact figures under the lock, and says what to do outside it. It
//! tries free memory, eviction, spilling and waiting in that order, and then refuses.

mod decide;
mod work;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbpool_policy::Claim;
use ebbpool_sync::{Alarm, Caller, Signal};

use super::spilling::in_spill;
use super::{Engine, Operator, ReservationState, TaskState};
use crate::consumer::Consumer;
use crate::error::{Error, ErrorKind, Requester};
use crate::need::{Call, Need, PoolFigures, TaskFigures, Want};
use crate::spill::{Scope, VictimSearch};
use crate::wait_queue::Ticket;

/// The scratch memory that a reservation can have even in a full pool is this much, or this part of
/// the budget if that is more, and at most half of the budget.
const SCRATCH: u64 = 1 << 20;
const SCRATCH_PART: u64 = 32;
/// How often a request looks whether a budget that was cut has come back.
const CUT_RETRY: Duration = Duration::from_millis(10);

/// One call for execution memory. Dropping it, at any point, withdraws it.
pub(crate) struct Request<'a> {
    task: &'a Arc<TaskState>,
    /// `None` for an admission.
    consumer: Option<Arc<Consumer>>,
    operator: Option<Arc<Operator>>,
    want: Want,
    caller: Caller,
    /// How long it may wait in its next place, and in all of them.
    deadline: Duration,
    whole_deadline: Duration,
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
    /// How often its alarm has rung.
    rings: u32,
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

        let size_before = request.operator.as_ref().and_then(|it| it.size_before_spill());
        if size_before.is_some() || in_spill() {
            let budget = task.engine.layout().execution;
            let modest = SCRATCH.max(budget / SCRATCH_PART).min(budget / 2);
            let scratch = reservation.size().saturating_sub(size_before.unwrap_or(0));
            request.may_overdraw = scratch.saturating_add(bytes) <= modest;
            let is_partial = call.is_partial() && !request.may_overdraw;
            request.want.call = if is_partial { Call::TryAcquire } else { Call::TryGrow };
            (request.want.is_scratch, request.want.has_floor) = (true, false);
            request.want.claim.spillable = false;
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
            whole_deadline: deadline,
            may_overdraw: false,
            in_hand: 0,
            place: None,
            former_place: None,
            since: None,
            rings: 0,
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
                Step::Refused(kind, seen) => self.outwait_cut(kind, &seen).await?,
                Step::Overdraw => {
                    let bytes = self.want.claim.bytes;
                    return self.engine().lock().overdraw(self.task, bytes).map(|()| bytes);
                }
                Step::Evict { bytes, protected } => self.evict(bytes, protected).await,
                Step::Spill(scope, seen) => {
                    if let Err(kind) = self.spill(scope, seen).await {
                        self.outwait_cut(kind, &seen).await?;
                    }
                }
                Step::Sleep => self.sleep().await,
                Step::Yield => ebbpool_sync::yield_now(),
            }
        }
    }

    /// Fails the request, unless it lacks only what the process's monitor has just taken off the
    /// budget. Then it steps aside for a while and starts again, since a burst soon passes.
    async fn outwait_cut(&mut self, kind: ErrorKind, seen: &Seen<'_>) -> Result<(), Error> {
        let (engine, Want { call, claim, .. }) = (self.engine(), self.want);
        let lacks = match seen.need.excess {
            0 => claim.bytes.saturating_sub(seen.need.available()),
            excess => excess,
        };
        let may_pass = call.may_wait()
            && matches!(kind, ErrorKind::OverBudget | ErrorKind::OverCap | ErrorKind::Deadlock)
            && engine.monitor().is_some_and(|monitor| {
                // What the task has taken itself will not come back while it waits.
                let by_others =
                    engine.recent_cut().saturating_sub(monitor.unreported(self.task.id()));
                (1..=by_others).contains(&lacks)
            });
        if !may_pass {
            return Err(self.refuse(kind, seen));
        }
        let start = *self.since.get_or_insert_with(Instant::now);
        let left = self.whole_deadline.saturating_sub(start.elapsed());
        if left.is_zero() {
            return Err(self.refuse(ErrorKind::Timeout, seen));
        }
        self.leave();
        let signal = Arc::new(Signal::default());
        let ring = signal.clone();
        let _alarm = Alarm::set(left.min(CUT_RETRY), move || ring.notify());
        self.caller.wait(&signal).await;
        (self.deadline, self.rings, self.search) = (left, 0, VictimSearch::new());
        self.forget_findings();
        Ok(())
    }

    /// Gives up its place, and what it has in hand.
    fn leave(&mut self) {
        let engine = self.engine();
        engine.free(std::mem::take(&mut self.in_hand));
        if let Some(ticket) = self.ticket() {
            engine.lock().dequeue(ticket);
            self.former_place = self.place.take();
        }
        self.withdraw();
    }

    /// Takes back what it asked of operators from a place that it has left.
    fn withdraw(&mut self) {
        if let Some(Place { ticket, .. }) = self.former_place.take() {
            self.search.withdraw(ticket, self.operator.as_ref());
        }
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
        if kind == ErrorKind::Cancelled
            && let Some(overrun) = self.task.overrun()
        {
            return Error::stopped(self.task.name(), Some(overrun));
        }
        let requester = Requester::Task {
            consumer: self.consumer.as_ref().map(|consumer| consumer.name.clone()),
            held: task.held,
            // If it is within its cap, the bound that it met is the policy's limit on all tasks.
            below_cap: if need.excess > 0 {
                need.terms.cap.saturating_sub(task.held)
            } else {
                need.available()
            },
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
        self.leave();
        self.engine().refresh_gauges();
        if let Some(since) = self.since {
            self.engine().count_wait(self.task, self.consumer.as_deref(), since.elapsed());
        }
    }
}
