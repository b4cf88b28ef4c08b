//! What a request does under the lock: it looks at exact figures and chooses its next step.

use std::sync::Arc;
use std::time::Duration;

use ebbpool_sync::Signal;

use super::{Place, Request, Seen, Step};
use crate::engine::lock::Locked;
use crate::error::ErrorKind;
use crate::lease::Revocation;
use crate::ledger::Take;
use crate::need::{Call, Need, Want};
use crate::spill::Scope;
use crate::task_counter::{Flag, Grant};
use crate::wait_queue::{Sleep, Ticket};

/// How long a request whose time is up keeps the place that it takes in order to spill.
const LAST_PLACE: Duration = Duration::from_secs(1);

impl<'a> Request<'a> {
    pub(super) fn decide(&mut self) -> Step<'a> {
        let engine = self.engine();
        if let Some(operator) = &self.operator {
            self.want.claim.reserved = operator.consumer.lease.size();
        }
        let mut locked = engine.lock();
        locked.revoke(Revocation::NotWorking);
        loop {
            self.catch_up(&mut locked);
            let view = self.task.counter.view(&engine.ledger);
            if !view.is_exact {
                return Step::Yield;
            }
            let (task, pool) = (view.task, engine.figures_to_evict(view.load, view.free));
            let need = locked.queue().need((self.ticket(), &self.want), &task, &pool, self.in_hand);
            if locked.has_leases() && !need.is_met_in_full() {
                locked.revoke_leases();
                continue;
            }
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
        self.rings = queued.rings;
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
        let widest = match (self.ending, self.rings > 0) {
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
            (_, Some(ErrorKind::Deadlock)) if self.is_in_its_own_way(&seen) => {
                refused(self.bound_met(&seen))
            }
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
        // A sibling may have a lease that was spared. As in a direct grant, whoever lowers the cap
        // later sees the mark, and letting go of the lock sees whoever did so earlier.
        if locked.has_leases() && engine.lease_mark.raise(seen.task.per_weight(change.held)) {
            engine.ledger.synchronize();
        }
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
        locked.revoke_leases();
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

    /// Whether it would not fit even if every other task let go.
    fn is_in_its_own_way(&self, Seen { task, pool, .. }: &Seen<'_>) -> bool {
        self.want.tolerance(task, pool, task.charge()) < Some(task.charge())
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
}
