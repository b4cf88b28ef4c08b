//! The arbiter's side of leases: opening them, and settling.

use std::sync::Arc;

use ebbpool_policy::Load;
use ebbpool_sync::atomic::Ordering::Relaxed;

use super::Arbiter;
use crate::accounting::{Alert, Lease, Meter, Pace, Queueing, View, Window};
use crate::task::TaskState;

impl Arbiter<'_> {
    /// Books a surplus for a reservation that has just grown, if there is room.
    pub(crate) fn open_lease(
        &mut self,
        task: &Arc<TaskState>,
        meter: &Arc<Meter>,
        pace: Pace,
    ) -> Option<Window> {
        let pool = self.pool;
        if !self.books.queue.is_empty() || task.is_cancelled() {
            return None;
        }
        let view @ View { load, free, held, .. } = pool.view(task);
        let (size, cap) = (meter.size(), pool.terms_for(task, &view, &task.claim(pace.bytes)).cap);
        let below_cap = cap.saturating_sub(held.bytes());
        let window = Window::around(size, pace, free.bytes().try_into().ok()?, below_cap)?;
        let surplus = window.high - size;
        let with_lease = Load { execution: load.execution + surplus, ..load };
        if !pool.would_allow(&with_lease, task.per_weight(held.bytes() + surplus)) {
            return None;
        }

        // First the alert, so that whoever lowers the cap after the booking checks the leases.
        // One who lowers it before is seen by the check that ends this hold of the arbiter.
        pool.ledger.raise(Alert::Leases);
        let mut in_hand = 0;
        let booked =
            pool.book(task, &mut in_hand, Queueing::Cleared, |held| held.grown(surplus, cap));
        self.deposit(None, in_hand);
        if booked.is_none() {
            self.note_if_no_leases();
            return None;
        }
        pool.ledger.meet();
        let record = || Lease { task: task.clone(), meter: meter.clone(), booked: 0 };
        self.books.leases.entry(address(meter)).or_insert_with(record).booked = window.high;
        meter.open();
        Some(window)
    }

    /// Drops the record of a lease that has ended.
    pub(crate) fn forget_lease(&mut self, meter: &Arc<Meter>) {
        self.books.leases.remove(&address(meter));
        self.note_if_no_leases();
    }

    /// Closes every lease and frees its credit, so that the shared figures are exact. The cost
    /// depends on the number of leases, not of tasks.
    pub(crate) fn settle(&mut self) {
        if self.books.leases.is_empty() {
            return;
        }
        let pool = self.pool;
        let mut leases = std::mem::take(&mut self.books.leases);
        leases.retain(|_, lease| lease.meter.start_closing());
        if !leases.is_empty() {
            pool.fence.heavy();
        }
        // No record is the last owner of its task: a reservation that has had a lease takes the
        // arbiter before it lets go of its own.
        for lease in leases.values() {
            if let Some(size) = lease.meter.finish_closing() {
                pool.note_lease_peaks(&lease.task, &lease.meter, lease.booked);
                pool.unbook(&lease.task, lease.booked - size);
            }
        }
        self.note_if_no_leases();
    }

    fn note_if_no_leases(&mut self) {
        if self.books.leases.is_empty() {
            self.pool.lease_mark.store(0, Relaxed);
            self.pool.ledger.lower(Alert::Leases);
        }
    }
}

fn address(meter: &Arc<Meter>) -> usize {
    Arc::as_ptr(meter).addr()
}
