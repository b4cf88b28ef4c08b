//! The slow path: one decision procedure for blocking and async requests alike.
//!
//! [`Request::step`] decides under the arbiter and says what to do outside it. The two drivers
//! differ only in how they sleep and where they do the work.

mod victims;
mod want;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbpool_policy::{Offer, Terms};
use ebbpool_sync::Alarm;
use victims::{Hunt, Quarry};
pub(crate) use want::{Style, Want};

use crate::accounting::{Flag, Held, InHand, Meter, Queueing, Side};
use crate::arbiter::{Arbiter, Bell, Dismissal, Outlook, Sleep, Ticket};
use crate::pool::Shared;
use crate::report::{Refusal, Tallies, telemetry};
use crate::spill::{Loan, Source, in_spill};
use crate::storage::Proceeds;
use crate::task::TaskState;
use crate::{Error, ErrorKind};

/// The reservation that a request is for.
pub(crate) struct Consumer {
    pub(crate) meter: Arc<Meter>,
    pub(crate) source: Option<Arc<Source>>,
    pub(crate) deadline: Duration,
}

/// One call for execution memory. Dropping it, at any point, withdraws it.
pub(crate) struct Request<'a> {
    task: &'a Arc<TaskState>,
    consumer: Option<Consumer>,
    want: Want,
    in_hand: InHand,
    place: Option<Place>,
    hunt: Hunt,
}

/// A place in the queue. A request takes one before it spills or sleeps.
struct Place {
    bell: Arc<Bell>,
    since: Instant,
    has_slept: bool,
    has_left: bool,
    _deadline: Alarm,
    /// Ending a task takes the arbiter, so the queue must not be its last owner, even if this
    /// request is leaked.
    _task: Arc<TaskState>,
}

enum Step {
    Done(Result<u64, Error>),
    Work(Work),
    Sleep(Arc<Bell>),
}

/// Something slow, to be done with no lock held.
enum Work {
    Evict { proceeds: Proceeds<Arc<Shared>>, bytes: u64, may_write: bool },
    Spill(Loan),
}

enum Outcome {
    Evicted(Proceeds<Arc<Shared>>),
    /// Nothing was evicted, because only this much could have been.
    Unevictable(u64),
    Spilled,
}

/// What one look at the pool comes to.
enum Verdict {
    Granted(u64),
    Refused(ErrorKind, Offer),
    Evict {
        bytes: u64,
        protected: u64,
    },
    /// Somebody has to spill. The request has a place.
    Spill(Quarry, Offer),
    Sleep(Arc<Bell>),
}

impl Work {
    fn run(self) -> Outcome {
        match self {
            Self::Evict { mut proceeds, bytes, may_write } => {
                match proceeds.evict(bytes, may_write, None) {
                    Ok(()) => Outcome::Evicted(proceeds),
                    Err(evictable) => Outcome::Unevictable(evictable),
                }
            }
            Self::Spill(loan) => {
                loan.spill();
                Outcome::Spilled
            }
        }
    }
}

impl<'a> Request<'a> {
    pub(crate) fn new(
        task: &'a Arc<TaskState>,
        mut want: Want,
        consumer: Option<Consumer>,
    ) -> Self {
        let source = consumer.as_ref().and_then(|consumer| consumer.source.as_ref());
        if in_spill() || source.is_some_and(|source| source.is_answering()) {
            want.make_scratch();
        }
        Self { task, consumer, want, in_hand: 0, place: None, hunt: Hunt::default() }
    }

    /// Books bytes to the task, blocking the thread if need be, and returns how many.
    #[cold]
    pub(crate) fn run(mut self) -> Result<u64, Error> {
        self.hunt.blocks_thread = true;
        loop {
            match self.step() {
                Step::Done(result) => return result,
                Step::Work(work) => self.take_in(work.run()),
                Step::Sleep(bell) => bell.signal.wait(),
            }
        }
    }

    /// The same for any executor. The bytes are booked in the poll that returns them, so a
    /// dropped future has none.
    pub(crate) async fn run_async(mut self) -> Result<u64, Error> {
        loop {
            match self.step() {
                Step::Done(result) => return result,
                Step::Work(work) => self.take_in(self.task.pool.run_blocking(|| work.run()).await),
                Step::Sleep(bell) => bell.signal.notified().await,
            }
        }
    }

    fn step(&mut self) -> Step {
        loop {
            self.note_own_size();
            let (kind, offer) = match self.look() {
                Verdict::Granted(bytes) => return Step::Done(Ok(bytes)),
                Verdict::Refused(kind, offer) => (kind, offer),
                Verdict::Evict { bytes, protected } => {
                    let proceeds = Proceeds::sparing(self.task.pool.clone(), protected, bytes);
                    let may_write = self.want.style.may_wait();
                    return Step::Work(Work::Evict { proceeds, bytes, may_write });
                }
                Verdict::Spill(quarry, offer) => match self.find_victim(quarry) {
                    Ok(Some(loan)) => return Step::Work(Work::Spill(loan)),
                    Ok(None) => continue,
                    Err(kind) => (kind, offer),
                },
                Verdict::Sleep(bell) => {
                    self.prepare_to_sleep();
                    return Step::Sleep(bell);
                }
            };
            return Step::Done(Err(self.refuse(kind, &offer)));
        }
    }

    /// Decides on exact figures, in one hold of the arbiter.
    fn look(&mut self) -> Verdict {
        let task = self.task;
        let mut arbiter = task.pool.arbiter();
        arbiter.settle();
        loop {
            let view = task.pool.exact_view(task);
            let others = arbiter.earmarked_for_others(self.ticket(), view.free);
            let (offer, terms) = self.want.offer(task, view, others, self.in_hand);
            // `None` means that something changed, by our hand or another's: look again.
            if let Some(verdict) = self.decide(&mut arbiter, offer, &terms) {
                return verdict;
            }
        }
    }

    fn decide(
        &mut self,
        arbiter: &mut Arbiter<'_>,
        offer: Offer,
        terms: &Terms,
    ) -> Option<Verdict> {
        let Want { style, claim, .. } = self.want;
        let refused = |kind| Some(Verdict::Refused(kind, offer));
        if self.task.is_cancelled() {
            return refused(ErrorKind::Cancelled);
        }
        let behind = style == Style::Admit && arbiter.has_older_admission(self.ticket());
        let outlook = self.want.outlook(&offer);
        let eviction = self.want.eviction(&offer);
        let dismissal = self.place.as_ref().and_then(|place| place.bell.dismissal.get());

        if outlook == Outlook::Ready && !behind && eviction == 0 {
            return self.take(arbiter, self.want.grant(&offer), terms.cap);
        }
        match dismissal {
            Some(Dismissal::Expired) => return refused(ErrorKind::Timeout),
            Some(Dismissal::Deadlocked) => return refused(ErrorKind::Deadlock),
            Some(Dismissal::Cancelled) | None => {}
        }
        if outlook == Outlook::Ready && !behind {
            self.ticket().into_iter().for_each(|ticket| arbiter.note_evicting(ticket));
            self.stay_awake(arbiter, &offer);
            return Some(Verdict::Evict { bytes: eviction, protected: terms.protected });
        }
        if let Some(kind) = self.hopeless(outlook, terms.cap) {
            return refused(kind);
        }

        let may_spill = style == Style::Grow && !self.task.pool.roster.is_empty();
        if may_spill && let Some(quarry) = self.hunt.quarry(outlook) {
            self.enrol(arbiter)?;
            self.stay_awake(arbiter, &offer);
            return Some(Verdict::Spill(quarry, offer));
        }
        if !claim.last_resort && style != Style::Admit && !self.hunt.is_patient() {
            self.want.claim.last_resort = true;
            return None;
        }
        match style {
            Style::Try => refused(ErrorKind::Exhausted),
            Style::TryAcquire => refused(ErrorKind::WouldBlock),
            _ if self.deadline().is_zero() => refused(ErrorKind::Timeout),
            Style::Grow | Style::Acquire | Style::Admit => {
                let bell = self.enrol(arbiter)?;
                self.stay_awake(arbiter, &offer);
                let stuck = style != Style::Admit && !self.hunt.awaits_spill();
                arbiter.note_asleep(bell.ticket, self.want, Sleep { outlook, stuck });
                Some(Verdict::Sleep(bell))
            }
        }
    }

    /// Why the request fails now, if neither spilling nor waiting could change its outlook.
    fn hopeless(&self, outlook: Outlook, cap: u64) -> Option<ErrorKind> {
        let Outlook::OverCap(_) = outlook else { return None };
        let (load, _) = self.task.pool.ledger.load();
        let bytes = self.want.claim.bytes;
        let may_improve = match self.want.style {
            Style::Grow => !self.task.pool.roster.is_empty() && bytes <= cap,
            Style::Admit => load.weight > 0,
            _ => false,
        };
        (!may_improve || bytes > load.layout.execution.min(self.task.limit))
            .then(|| self.over_cap())
    }

    /// Names the bound that a request above its cap has met.
    fn over_cap(&self) -> ErrorKind {
        let bytes = self.want.claim.bytes;
        if bytes > self.task.pool.ledger.layout().execution {
            ErrorKind::OverBudget
        } else if bytes > self.task.limit.saturating_sub(self.task.holding.load().bytes()) {
            ErrorKind::OverLimit
        } else {
            ErrorKind::OverCap
        }
    }

    /// Books `bytes`, unless a lock-free caller has overtaken the request.
    fn take(&mut self, arbiter: &mut Arbiter<'_>, bytes: u64, cap: u64) -> Option<Verdict> {
        let (task, pool) = (self.task, &self.task.pool);

        let change = |held: Held| match (self.want.style, bytes) {
            (Style::Admit, _) => Some(held.with(Flag::Admitted)),
            (_, 0) => Some(held.with(Flag::Registered)),
            _ => held.grown(bytes, cap),
        };
        let (held, _) = pool.book(task, &mut self.in_hand, Queueing::Cleared, change)?;
        arbiter.deposit(None, std::mem::take(&mut self.in_hand));
        if let Some(place) = &mut self.place {
            place.has_left = true;
            arbiter.leave(place.bell.ticket);
        }
        pool.note_peaks(task, held, pool.ledger.load().0.execution, 0);
        Some(Verdict::Granted(bytes))
    }

    /// Returns the request's bell, or takes a place and returns `None`: figures and evictions
    /// from before that may have missed a release or an unpin that woke nobody.
    fn enrol(&mut self, arbiter: &mut Arbiter<'_>) -> Option<Arc<Bell>> {
        if let Some(place) = &self.place {
            return Some(place.bell.clone());
        }
        let bell = arbiter.enrol(self.task, self.want);
        let (pool, ticket) = (self.task.pool.clone(), bell.ticket);
        // A request that may not wait ends where it would sleep, so the timer need not race it.
        let deadline = if self.deadline().is_zero() { Duration::MAX } else { self.deadline() };
        let expire = move || pool.arbiter().dismiss(ticket, Dismissal::Expired);
        let _deadline = Alarm::set(deadline, expire);
        self.place = Some(Place {
            bell,
            since: Instant::now(),
            has_slept: false,
            has_left: false,
            _deadline,
            _task: self.task.clone(),
        });
        self.want.start_afresh();
        None
    }

    /// Brings the request's place, if it has one, up to date, and moves what is in hand to it.
    fn stay_awake(&mut self, arbiter: &mut Arbiter<'_>, offer: &Offer) {
        if let Some(ticket) = self.ticket() {
            arbiter.note_awake(ticket, self.want.target(self.task, offer));
            arbiter.deposit(Some(ticket), std::mem::take(&mut self.in_hand));
        }
    }

    /// Forgets what will be stale on waking.
    fn prepare_to_sleep(&mut self) {
        self.want.start_afresh();
        self.hunt.start_afresh();
        if let Some(place) = &mut self.place
            && !std::mem::replace(&mut place.has_slept, true)
        {
            telemetry::waiting(self.task, self.want.claim.bytes);
        }
    }

    fn take_in(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Evicted(proceeds) => self.in_hand += proceeds.into_execution(),
            Outcome::Unevictable(evictable) => self.want.evictable = evictable,
            Outcome::Spilled => {}
        }
    }

    /// Keeps the claim true to a reservation that may have been spilled.
    fn note_own_size(&mut self) {
        if let Some(Consumer { meter, source: Some(_), .. }) = &self.consumer {
            self.want.claim.reserved = meter.size();
        }
    }

    #[cold]
    fn refuse(&self, kind: ErrorKind, offer: &Offer) -> Error {
        let meter = self.consumer.as_ref().map(|consumer| &*consumer.meter);
        Tallies { task: self.task, meter }.refused();
        let mut refusal = Refusal::of_task(self.task, meter, self.want.claim.bytes, offer);
        refusal.awaited = self.hunt.awaited();
        Error::refusal(kind, refusal, self.want.style.may_wait())
    }

    fn deadline(&self) -> Duration {
        self.consumer.as_ref().map_or(self.task.pool.deadline, |consumer| consumer.deadline)
    }

    fn ticket(&self) -> Option<Ticket> {
        self.place.as_ref().map(|place| place.bell.ticket)
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        let pool = &self.task.pool;
        if self.in_hand > 0 {
            pool.heed(pool.ledger.give(Side::Execution, self.in_hand));
        }
        let Some(place) = &self.place else { return };
        self.hunt.withdraw(place.bell.ticket);
        if !place.has_left {
            drop(pool.arbiter().leave(place.bell.ticket));
        }
        if place.has_slept {
            let meter = self.consumer.as_ref().map(|consumer| &*consumer.meter);
            Tallies { task: self.task, meter }.waited(place.since.elapsed());
        }
    }
}
