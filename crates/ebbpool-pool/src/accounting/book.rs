//! Moving bytes between the pool and a task, lock-free.
//!
//! A grant takes from `free` and then adds to the task; a release goes the other way round. In
//! between, the bytes belong to nobody and count as used, so the budget is never exceeded.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ebbpool_policy::{Claim, Load, Terms};
use ebbpool_sync::atomic::Ordering::Relaxed;

use super::{Alert, Flag, Free, Held, Queueing, Side, View};
use crate::pool::Shared;
use crate::task::TaskState;

/// Bytes that are neither free nor booked: evicted for a request, or taken ahead of a booking.
/// Whoever has some must book them or give them back.
pub(crate) type InHand = u64;

impl Shared {
    /// Asks the policy. One that panics grants nothing, so that no caller unwinds with counters
    /// half moved, and no `Drop` panics.
    #[inline]
    pub(crate) fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        catch_unwind(AssertUnwindSafe(|| self.policy.terms(load, claim))).unwrap_or_else(|_| {
            self.policy_panicked.store(true, Relaxed);
            Terms { cap: 0, floor: 0, share: u64::MAX, execution_limit: 0, protected: u64::MAX }
        })
    }

    /// The terms of `claim` for one task, between its guarantee and its limit.
    #[inline]
    pub(crate) fn terms_for(&self, task: &TaskState, view: &View, claim: &Claim) -> Terms {
        let (mut terms, held) = (self.terms(&view.load, claim), view.held);
        let guarantee = if held.has(Flag::Admitted) { task.guarantee } else { 0 };
        terms.cap = terms.cap.max(guarantee).min(task.limit);
        terms.floor = terms.floor.min(terms.cap);
        terms.share = terms.share.max(guarantee);
        terms
    }

    /// Grants `claim` if nobody waits and the shared figures, which count lease credit as used,
    /// allow all of it.
    pub(crate) fn grant_directly(&self, task: &TaskState, claim: &Claim) -> bool {
        let view @ View { load, free, .. } = self.view(task);
        let covered = u64::try_from(free.bytes()).is_ok_and(|free| claim.bytes <= free);
        if !covered || free.has(Alert::Waiters) || task.is_cancelled() {
            return false;
        }
        let terms = self.terms_for(task, &view, claim);
        if load.execution + claim.bytes > terms.execution_limit {
            return false;
        }
        let mut in_hand = 0;
        let grow = |held: Held| held.grown(claim.bytes, terms.cap);
        let booked = self.book(task, &mut in_hand, Queueing::Yields, grow);
        if in_hand > 0 {
            self.heed(self.ledger.give(Side::Execution, in_hand));
        }
        let Some((held, alerts)) = booked else { return false };
        self.note_peaks(task, held, load.execution + claim.bytes, 0);
        self.heed_rise(alerts);
        true
    }

    /// Applies `change` to the task's word, paying for it from `in_hand` and then from `free`.
    /// Returns the new word, and the alerts to pass to [`heed_rise`](Self::heed_rise).
    #[inline]
    pub(crate) fn book(
        &self,
        task: &TaskState,
        in_hand: &mut InHand,
        queueing: Queueing,
        change: impl Fn(Held) -> Option<Held>,
    ) -> Option<(Held, Free)> {
        let mut old = task.holding.load();
        let (new, weight_rose) = loop {
            let new = change(old)?;
            let price = task.charge(new) - task.charge(old);
            if price > *in_hand {
                self.ledger.take(Side::Execution, price - *in_hand, queueing).then_some(())?;
                *in_hand = price;
            }
            match self.replace(task, old, new) {
                Ok(weight_rose) => {
                    *in_hand -= price;
                    break (new, weight_rose);
                }
                Err(current) => old = current,
            }
        };
        // If every cap has just fallen, a lease that is opening sees our weight or we see it.
        let mut alerts =
            if weight_rose { self.ledger.meet() } else { self.ledger.free(Side::Execution) };
        if alerts.has(Alert::Leases) && self.raise_lease_mark(task, new) {
            alerts = self.ledger.meet();
        }
        Some((new, alerts))
    }

    /// Takes `bytes` off a task and frees them. Returns the alerts to [`heed`](Self::heed).
    #[inline]
    pub(crate) fn unbook(&self, task: &TaskState, bytes: u64) -> Free {
        self.reduce(task, |held| held.shrunk(bytes))
    }

    /// Sets a flag that costs nothing. The caller holds the arbiter.
    pub(crate) fn set_flag(&self, task: &TaskState, flag: Flag) {
        self.book(task, &mut 0, Queueing::Cleared, |held| Some(held.with(flag)));
    }

    /// Clears a flag. Returns the alerts to [`heed`](Self::heed).
    pub(crate) fn clear_flag(&self, task: &TaskState, flag: Flag) -> Free {
        self.reduce(task, |held| held.without(flag))
    }

    /// Applies `change` to the task's word, and frees what it is no longer charged for.
    #[inline]
    fn reduce(&self, task: &TaskState, change: impl Fn(Held) -> Held) -> Free {
        let mut old = task.holding.load();
        let weight_rose = loop {
            match self.replace(task, old, change(old)) {
                Ok(weight_rose) => break weight_rose,
                Err(current) => old = current,
            }
        };
        // Last, so that a waiter who enrols before this sees the rest, or else we see the waiter.
        let alerts = self.ledger.give(Side::Execution, task.charge(old) - task.charge(change(old)));
        // A sibling made the task active again, and left the counting to us.
        if weight_rose { alerts.needing_review() } else { alerts }
    }

    /// Follows up a release: somebody may be waiting for it.
    #[inline]
    pub(crate) fn heed(&self, alerts: Free) {
        if alerts.has(Alert::Waiters) {
            self.review();
        }
    }

    /// Follows up a rise in use or in weight, which may have lowered a cap.
    #[inline]
    pub(crate) fn heed_rise(&self, alerts: Free) {
        if alerts.has(Alert::Waiters) || (alerts.has(Alert::Leases) && !self.leases_hold()) {
            self.review();
        }
    }

    /// Records the peaks of a task and of the pool, leaving out `idle` bytes of lease credit.
    #[inline]
    pub(crate) fn note_peaks(&self, task: &TaskState, held: Held, execution: u64, idle: u64) {
        task.peak.raise(held.bytes().saturating_sub(idle));
        self.peak_execution.raise(execution.saturating_sub(idle));
    }
}
