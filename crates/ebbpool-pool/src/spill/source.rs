//! The meeting point of a spillable consumer and the requests that want its memory.

use std::any::Any;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use ebbpool_sync::atomic::AtomicBool;
use ebbpool_sync::atomic::Ordering::Relaxed;
use ebbpool_sync::{Mutex, Signal};

use super::{BoxError, IN_SPILL, this_thread};
use crate::accounting::Meter;
use crate::arbiter::{Bell, Ticket};

use crate::report::Tallies;
use crate::task::TaskState;
use crate::{Error, Reservation};

/// An operator's state and its reservation, with the type erased.
pub(super) trait Operator: Any + Send {
    fn spill(&mut self, wanted: u64) -> Result<(), BoxError>;
}

/// Who has the operator's state. Taking it out of the slot is the lock.
pub(super) enum Custody {
    /// Nobody: any request may borrow it.
    Idle(Box<dyn Operator>),
    /// Its owner, on this thread if that is known. So it always is for an operator that spills
    /// on its own thread, except while that answers a request.
    Owner(Option<usize>),
    /// Whoever is making it spill, and what it held when that began.
    Spiller(u64),
    /// The owner has gone, or no longer takes requests.
    Retired,
}

enum Failure {
    /// Reported once.
    Error(BoxError),
    /// Reported on every call, since the state may be torn.
    Panic(String),
}

pub(super) struct Slot {
    pub(super) custody: Custody,
    /// The requests to wake when custody changes, and the bytes that each needs.
    askers: Vec<(Arc<Bell>, u64)>,
    failure: Option<Failure>,
    /// How many spills have freed nothing, and the size after the last of them.
    fruitless: (u64, u64),
}

pub(crate) struct Source {
    /// Rises with age, so that ties between victims always fall the same way.
    pub(crate) id: u64,
    pub(crate) meter: Arc<Meter>,
    /// Weak, so that a request that once asked does not keep a finished task's guarantee alive.
    pub(crate) task: Weak<TaskState>,
    /// Whether the operator spills on its own thread, so that the slot never has its state.
    pub(crate) own_thread: bool,
    pub(super) slot: Mutex<Slot>,
    /// Whether `askers` has any, for the owner to poll. Only a hint: decisions lock the slot.
    asked: AtomicBool,
    /// Wakes the owner when it is asked, and when a spill ends.
    pub(super) owner: Signal,
}

pub(crate) enum Answer {
    Lent(Loan),
    Busy,
    Spilling,
    /// It has changed since it was picked.
    Gone,
}

impl Source {
    /// Makes `memory` spillable, with its owner in custody.
    pub(super) fn attach(memory: &mut Reservation, own_thread: bool) -> Arc<Self> {
        let task = memory.task().0;
        let custody = Custody::Owner(None);
        let source = Arc::new(Self {
            id: task.pool.next_id(),
            meter: memory.meter().clone(),
            task: Arc::downgrade(&task),
            own_thread,
            slot: Mutex::new(Slot {
                custody,
                askers: Vec::new(),
                failure: None,
                fruitless: (0, 0),
            }),
            asked: AtomicBool::new(false),
            owner: Signal::default(),
        });
        task.pool.roster.add(&task, source.clone());
        memory.source = Some(source.clone());
        memory.set_spillable(true);
        task.announce();
        source
    }

    /// Stops being spillable, and drops the state if nobody has it.
    pub(crate) fn retire(&self, task: &TaskState) {
        task.pool.roster.remove(task, self);
        self.hand_over(Custody::Retired, |_| {});
    }

    /// The bytes that a spill might free for a request that has seen `fruitless` such spills
    /// before, and that may be holding up the thread.
    pub(crate) fn prospect(&self, fruitless: Option<u64>, blocks_thread: bool) -> u64 {
        let slot = self.slot.lock();
        let size = self.meter.size();
        let barren =
            fruitless.is_some_and(|seen| slot.fruitless.0 > seen && slot.fruitless.1 == size);
        match slot.custody {
            _ if barren || slot.failure.is_some() => 0,
            Custody::Owner(thread) if blocks_thread && thread == Some(this_thread()) => 0,
            Custody::Retired => 0,
            // What it has shed so far may still be booked to its task.
            Custody::Spiller(size_before) => size.max(size_before),
            Custody::Idle(_) | Custody::Owner(_) => size,
        }
    }

    pub(crate) fn fruitless(&self) -> u64 {
        self.slot.lock().fruitless.0
    }

    /// Borrows the state to free `bytes` for a request. Failing that, if a spill is under way
    /// or `ask` is set, the request is left there, and `bell` rings when there is news.
    pub(crate) fn approach(self: &Arc<Self>, bell: &Arc<Bell>, bytes: u64, ask: bool) -> Answer {
        let mut slot = self.slot.lock();
        if matches!(slot.custody, Custody::Retired) || slot.failure.is_some() {
            return Answer::Gone;
        }
        let idle = matches!(slot.custody, Custody::Idle(_));
        if ask || !matches!(slot.custody, Custody::Owner(_)) {
            slot.askers.retain(|(asker, _)| asker.ticket != bell.ticket);
            // Freed bytes go to the first asker, which should be the one that does the work.
            let place = if idle { 0 } else { slot.askers.len() };
            slot.askers.insert(place, (bell.clone(), bytes));
            self.asked.store(true, Relaxed);
        }
        if let Some(loan) = self.lend(&mut slot) {
            return Answer::Lent(loan);
        }
        if matches!(slot.custody, Custody::Spiller(_)) {
            return Answer::Spilling;
        }
        drop(slot);
        if ask {
            self.owner.notify();
        }
        Answer::Busy
    }

    pub(crate) fn withdraw(&self, ticket: Ticket) {
        let mut slot = self.slot.lock();
        slot.askers.retain(|(asker, _)| asker.ticket != ticket);
        self.asked.store(!slot.askers.is_empty(), Relaxed);
    }

    #[inline]
    pub(crate) fn is_asked(&self) -> bool {
        self.asked.load(Relaxed)
    }

    /// Whether a spill is under way, which makes the reservation's own requests scratch memory.
    pub(crate) fn is_answering(&self) -> bool {
        matches!(self.slot.lock().custody, Custody::Spiller(_))
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.slot.lock().failure.is_some()
    }

    pub(super) fn is_retired(&self) -> bool {
        matches!(self.slot.lock().custody, Custody::Retired)
    }

    /// The request that bytes freed now belong to.
    pub(crate) fn first_asker(&self) -> Option<Ticket> {
        self.slot.lock().askers.first().map(|(asker, _)| asker.ticket)
    }

    /// Takes idle state out of the slot, if anybody wants it spilled.
    pub(super) fn lend(self: &Arc<Self>, slot: &mut Slot) -> Option<Loan> {
        let wanted = slot.wanted().filter(|_| slot.failure.is_none())?;
        let operator = Some(slot.take_idle(Custody::Spiller(self.meter.size()))?);
        Some(Loan { source: self.clone(), operator, wanted })
    }

    /// Changes custody, unless the source has retired, and wakes whoever was waiting for that.
    pub(super) fn hand_over(&self, custody: Custody, amend: impl FnOnce(&mut Slot)) {
        let mut slot = self.slot.lock();
        let owner_may_wait =
            matches!(slot.custody, Custody::Spiller(_)) || matches!(custody, Custody::Retired);
        let left_over = match slot.custody {
            Custody::Retired => custody,
            _ => std::mem::replace(&mut slot.custody, custody),
        };
        let askers: Vec<_> = slot.askers.iter().map(|(asker, _)| asker.clone()).collect();
        amend(&mut slot);
        self.asked.store(!slot.askers.is_empty(), Relaxed);
        drop(slot);
        drop(left_over);
        askers.iter().for_each(|asker| asker.signal.notify());
        if owner_may_wait {
            self.owner.notify();
        }
    }

    /// Ends a spill that started at `size_before`. Those who still need more will ask again.
    pub(super) fn finish_spill(&self, custody: Custody, size_before: u64) {
        self.finish_spill_with(custody, size_before, None);
    }

    fn finish_spill_with(&self, custody: Custody, size_before: u64, failure: Option<Failure>) {
        let size = self.meter.size();
        let freed = size_before.saturating_sub(size);
        self.hand_over(custody, |slot| {
            slot.askers.clear();
            slot.failure = failure;
            if freed == 0 {
                slot.fruitless = (slot.fruitless.0 + 1, size);
            }
        });
        if let Some(task) = self.task.upgrade() {
            Tallies { task: &task, meter: Some(&self.meter) }.spilled(freed);
        }
    }
}

impl Slot {
    /// The bytes that the askers need together, if there are any.
    pub(super) fn wanted(&self) -> Option<u64> {
        self.askers.iter().map(|&(_, bytes)| bytes).reduce(u64::saturating_add)
    }

    pub(super) fn take_idle(&mut self, custody: Custody) -> Option<Box<dyn Operator>> {
        match std::mem::replace(&mut self.custody, custody) {
            Custody::Idle(operator) => Some(operator),
            other => {
                self.custody = other;
                None
            }
        }
    }

    /// What went wrong in a spill since the owner last looked.
    pub(super) fn take_failure(&mut self, meter: &Meter) -> Result<(), Error> {
        let cause = match self.failure.take() {
            None => return Ok(()),
            Some(Failure::Error(error)) => error,
            Some(Failure::Panic(message)) => {
                let cause = format!("it panicked: {message}").into();
                self.failure = Some(Failure::Panic(message));
                cause
            }
        };
        Err(Error::spill_failed(meter.name.clone(), cause))
    }
}

/// An operator's state, out of its slot to be spilled. Dropping it puts the state back.
pub(crate) struct Loan {
    source: Arc<Source>,
    operator: Option<Box<dyn Operator>>,
    wanted: u64,
}

impl Loan {
    pub(crate) fn spill(mut self) {
        let Some(mut operator) = self.operator.take() else { return };
        let size_before = self.source.meter.size();
        let outer = IN_SPILL.with(|in_spill| in_spill.replace(true));
        let result = catch_unwind(AssertUnwindSafe(|| operator.spill(self.wanted)));
        IN_SPILL.with(|in_spill| in_spill.set(outer));
        let failure = match result {
            Ok(result) => result.err().map(Failure::Error),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied());
                Some(Failure::Panic(text.unwrap_or("no message").to_owned()))
            }
        };
        self.source.finish_spill_with(Custody::Idle(operator), size_before, failure);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(operator) = self.operator.take() {
            self.source.hand_over(Custody::Idle(operator), |_| {});
        }
    }
}
