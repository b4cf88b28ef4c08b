//! Granting and releasing without the lock, and telling when the lock is needed after all.

use ebbpool_policy::Claim;

use super::{Engine, TaskState};
use crate::ledger::{Alert, Free, Side, Take};
use crate::task_counter::{Change, Grant, View};
use crate::wait_queue::Ticket;

impl Engine {
    /// Grants `claim` if nobody waits and the shared figures, which count lease credit as used,
    /// allow all of it.
    pub(super) fn grant_directly(&self, task: &TaskState, claim: &Claim) -> bool {
        let View { load, free, task: figures, .. } = task.counter.view(&self.ledger);
        if claim.bytes > free.available() || free.has(Alert::Waiters) || task.is_cancelled() {
            return false;
        }
        let pool = self.figures_of(load, free);
        let terms = pool.terms(&figures, claim);
        if load.execution + claim.bytes > terms.execution_limit {
            return false;
        }
        let grant = Grant::Bytes { bytes: claim.bytes, cap: terms.cap };
        let take = Take { locked: false, leaving: pool.headroom(terms.execution_limit) };
        let mut in_hand = 0;
        let change = task.counter.grant(&self.ledger, grant, take, &mut in_hand);
        self.free(in_hand);
        let Some(Change { held, mut alerts, .. }) = change else { return false };
        self.note_peaks(task, held, load.execution + claim.bytes);
        // Of this and whoever lowers the cap, the later sees the earlier.
        if alerts.has(Alert::Leases) && self.lease_mark.raise(figures.per_weight(held)) {
            alerts = self.ledger.synchronize();
        }
        self.after_rise(alerts);
        self.refresh_gauges();
        true
    }

    /// Takes `bytes` off a task and frees them, for the request that `beneficiary` names if any.
    #[inline]
    pub(super) fn release(
        &self,
        task: &TaskState,
        bytes: u64,
        beneficiary: impl FnOnce() -> Option<Ticket>,
    ) {
        self.after_release(task, task.counter.release(&self.ledger, bytes), beneficiary);
    }

    /// Follows up a release: somebody may be waiting for it.
    #[inline]
    pub(super) fn after_release(
        &self,
        task: &TaskState,
        change: Change,
        beneficiary: impl FnOnce() -> Option<Ticket>,
    ) {
        if change.alerts.has(Alert::Waiters) {
            self.note_release(task, change.moved, beneficiary());
        } else if change.weight_rose {
            self.after_rise(change.alerts);
        }
        self.refresh_gauges();
    }

    /// Frees bytes that belong to no task.
    #[inline]
    pub(super) fn free(&self, bytes: u64) {
        if bytes > 0 && self.ledger.give(Side::Execution, bytes).has(Alert::Waiters) {
            self.review();
        }
    }

    /// Follows up a rise in use or in weight, which may have lowered a cap.
    #[inline]
    pub(super) fn after_rise(&self, alerts: Free) {
        if alerts.has(Alert::Waiters) || (alerts.has(Alert::Leases) && !self.leases_hold()) {
            self.review();
        }
    }

    pub(super) fn leases_hold(&self) -> bool {
        self.lease_mark.holds(&self.rules, &self.ledger.load().0)
    }

    #[cold]
    fn note_release(&self, task: &TaskState, bytes: u64, beneficiary: Option<Ticket>) {
        let mut locked = self.lock();
        locked.queue().note_release(task.counter.id(), bytes);
        if let Some(ticket) = beneficiary {
            locked.queue().note_reclaimed(ticket, bytes, &self.figures());
        }
    }
}
