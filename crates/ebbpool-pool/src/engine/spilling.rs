//! Locking operators and running their spills.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbpool_sync::{Alarm, Caller, Signal, ThreadId};

use super::{Engine, ReservationState, TaskState};
use crate::error::Error;
use crate::ledger::{Alert, Side};
use crate::spill::{Contents, Failure, Ranked, SpillLock, Spilling};
use crate::wait_queue::Ticket;

pub(crate) type Operator = SpillLock<TaskState>;

/// An operator's contents, and whether their last spill went well.
type Taken = (Box<dyn Contents>, Result<(), Error>);

ebbpool_sync::thread_local! {
    static IN_SPILL: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside an operator's spill.
pub(super) fn in_spill() -> bool {
    IN_SPILL.with(Cell::get)
}

impl ReservationState {
    /// Makes the reservation spillable. The operator starts locked.
    pub(crate) fn make_operator(&mut self, spills_on_own_thread: bool) -> Arc<Operator> {
        let (task, engine) = (&self.task, &self.task.engine);
        let owner = (task.counter.id(), Arc::downgrade(task));
        let operator =
            Operator::new(engine.next_id(), owner, self.consumer.clone(), spills_on_own_thread);
        let operator = Arc::new(operator);
        engine.operators.add(task, &operator);
        (self.operator, self.is_spillable) = (Some(operator.clone()), true);
        if self.size() > 0 {
            task.note_growth();
            engine.ask_for_debt();
        }
        operator
    }

    pub(crate) fn is_operator(&self) -> bool {
        self.operator.as_ref().is_some_and(|operator| !operator.is_closed())
    }

    pub(crate) fn forget_operator(&mut self) {
        (self.operator, self.is_spillable) = (None, false);
    }
}

impl TaskState {
    /// Follows up a grow outside a lease, or a new operator: there may be more to spill than a
    /// waiter found when it looked.
    #[inline]
    pub(super) fn note_growth(&self) {
        if self.rank().is_listed() {
            self.engine.note_spillable(self);
        }
    }
}

impl Engine {
    fn note_spillable(&self, task: &TaskState) {
        self.operators.note_growth(task);
        if self.ledger.synchronize().has(Alert::Waiters) {
            let is_above_share = self.figures().above_share(&task.counter.figures(), 0) > 0;
            self.lock().queue().note_spillable(is_above_share);
        }
    }

    pub(crate) fn close(&self, operator: &Operator) {
        self.operators.close(operator);
    }

    /// Takes an operator's contents for its owner, unless they are being spilled.
    #[inline]
    pub(crate) fn try_take(&self, operator: &Operator, thread: Option<ThreadId>) -> Option<Taken> {
        operator.try_lock(thread).inspect(|_| self.operators.note_locked(operator))
    }

    /// Takes an operator's contents for its owner, once any spill under way has ended.
    pub(crate) async fn take(
        &self,
        operator: &Arc<Operator>,
        caller: Caller,
        deadline: Duration,
    ) -> Result<Taken, Error> {
        let mut alarm = None;
        loop {
            if let Some(taken) = self.try_take(operator, caller.thread()) {
                return Ok(taken);
            }
            let (since, _) = alarm.get_or_insert_with(|| {
                let operator = operator.clone();
                (Instant::now(), Alarm::set(deadline, move || operator.owner.notify()))
            });
            if since.elapsed() >= deadline {
                return Err(Error::still_spilling(operator.consumer.name.clone()));
            }
            caller.wait(&operator.owner).await;
        }
    }

    /// Has the owner of an idle operator serve those who have asked it to spill.
    pub(crate) async fn serve_askers(
        &self,
        operator: &Arc<Operator>,
        caller: Caller,
        deadline: Duration,
    ) {
        let (engine, victim) = (self.share(), operator.clone());
        self.run_blocking(caller, deadline, move || _ = engine.spill(&victim, None)).await;
    }

    /// Runs `work` here, or through the hook if the caller is async and there is one.
    pub(crate) async fn run_blocking<T: Send + 'static>(
        &self,
        caller: Caller,
        deadline: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let Some(hook) = self.config.hook.as_ref().filter(|_| caller == Caller::Async) else {
            return work();
        };
        let result = hook.run(work, (&Arc::new(Signal::default()), deadline), || true).await;
        result.expect("work that is always needed is never given up")
    }

    /// Spills an operator on this thread, if it is asked and idle. Returns the bytes freed.
    pub(super) fn spill(&self, operator: &Operator, by: Option<Ticket>) -> u64 {
        let Some(mut spilling) = self.start_spill(operator, by) else { return 0 };
        self.operators.note_locked(operator);
        let outer = IN_SPILL.with(|in_spill| in_spill.replace(true));
        let spill = || spilling.contents.as_mut().map_or(Ok(()), |it| it.spill(spilling.wanted));
        let result = catch_unwind(AssertUnwindSafe(spill));
        IN_SPILL.with(|in_spill| in_spill.set(outer));
        let failure = result.map_or_else(
            |panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied());
                Some(Failure::Panic(text.unwrap_or("no message").to_owned()))
            },
            |result| result.err().map(Failure::Error),
        );
        self.finish_spill(operator, spilling, failure)
    }

    pub(crate) fn start_spill(&self, operator: &Operator, by: Option<Ticket>) -> Option<Spilling> {
        operator.start_spill(by, self.debt())
    }

    /// Returns the bytes freed.
    pub(crate) fn finish_spill(
        &self,
        operator: &Operator,
        spilling: Spilling,
        failure: Option<Failure>,
    ) -> u64 {
        let freed = spilling.size_before.saturating_sub(operator.consumer.lease.size());
        let was_below_floor = operator.task.upgrade().is_some_and(|task| {
            self.count_spill(&task, &operator.consumer, freed);
            let figures = task.counter.figures();
            figures.held + freed < self.figures().terms(&figures, &figures.claim(0)).floor
        });
        let is_for_debt = spilling.is_for_debt;
        operator.finish_spill(spilling, failure, was_below_floor.then_some(self.config.patience));
        if is_for_debt {
            self.ask_for_debt();
        }
        freed
    }

    /// Pays as much debt as idle operators can, and asks busy ones for the rest.
    pub(crate) fn spill_debt(&self) {
        while let Some(operator) = self.ask_for_debt().filter(|_| !in_spill()) {
            self.spill(&operator, None);
        }
    }

    pub(crate) fn ask_for_debt(&self) -> Option<Arc<Operator>> {
        let debt = self.debt();
        (debt > 0 && !self.operators.is_empty()).then(|| self.operators.ask_for_debt(debt))?
    }

    fn debt(&self) -> u64 {
        self.ledger.free(Side::Execution).debt()
    }
}
