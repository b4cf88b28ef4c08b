//! The bytes of one reservation, and every way of changing them that does not wait.

use std::sync::Arc;

use ebbpool_policy::Claim;

use super::{Operator, TaskState};
use crate::consumer::Consumer;
use crate::error::Error;
use crate::lease::{LeaseOwner, Pattern};

pub(crate) struct ReservationState {
    lease: LeaseOwner,
    pub(super) consumer: Arc<Consumer>,
    pub(super) task: Arc<TaskState>,
    /// Where other requests ask it to spill, if they can.
    pub(super) operator: Option<Arc<Operator>>,
    /// Whether its owner spills when it is refused.
    pub(crate) is_spillable: bool,
}

impl ReservationState {
    #[inline]
    pub(crate) fn new(task: Arc<TaskState>, name: &str) -> Self {
        let (lease, consumer) = (LeaseOwner::new(), task.consumers.add(name));
        Self { lease, consumer, task, operator: None, is_spillable: false }
    }

    #[inline]
    pub(crate) fn size(&self) -> u64 {
        self.lease.size()
    }

    pub(crate) fn name(&self) -> &str {
        &self.consumer.name
    }

    #[inline]
    pub(crate) fn task(&self) -> &Arc<TaskState> {
        &self.task
    }

    /// If this fails, the caller goes on to [`grow_directly`](Self::grow_directly).
    #[inline]
    pub(crate) fn grow_in_lease(&mut self, bytes: u64) -> bool {
        self.lease.grow(&self.consumer.lease, bytes)
    }

    /// Grows without a lease and without blocking, and opens a lease if it is time for one. The
    /// policy judges it as a reservation of `reserved` bytes. If this fails, no lease is open.
    pub(crate) fn grow_directly(&mut self, bytes: u64, reserved: u64) -> bool {
        self.end_lease();
        if let Some(monitor) = self.task.engine.monitor() {
            monitor.note_grow(self.task.id(), bytes);
        }
        if bytes == 0 {
            return !self.task.is_stopped();
        }
        if !self.task.engine.grant_directly(&self.task, &self.claim(bytes, reserved)) {
            return false;
        }
        self.lease.add(&self.consumer.lease, bytes);
        if let Some(pattern) = self.lease.count_grow(bytes) {
            self.open_lease(pattern);
        }
        self.task.note_growth();
        true
    }

    /// Grows whether or not the bytes are free, and pays what it can of any debt.
    #[cold]
    pub(crate) fn overdraw(&mut self, bytes: u64) -> Result<(), Error> {
        self.task.engine.lock().overdraw(&self.task, bytes)?;
        self.add(bytes);
        self.task.engine.evict_debt(false);
        self.task.engine.spill_debt();
        self.task.engine.refresh_gauges();
        Ok(())
    }

    /// Adds bytes that have been granted to the task.
    #[inline]
    pub(crate) fn add(&mut self, bytes: u64) {
        self.end_lease();
        self.lease.add(&self.consumer.lease, bytes);
        self.task.note_growth();
    }

    /// [`add`](Self::add), for the bytes of a request that took the slow path.
    pub(crate) fn add_requested(&mut self, bytes: u64) {
        self.add(bytes);
        self.lease.count_short_grow();
    }

    #[inline]
    pub(crate) fn shrink(&mut self, bytes: u64) {
        if !self.lease.shrink(&self.consumer.lease, bytes) {
            self.shrink_outside_lease(bytes);
        }
    }

    #[inline(never)]
    fn shrink_outside_lease(&mut self, bytes: u64) {
        if self.lease.keeps_releases() {
            self.end_lease();
        }
        // Ending the lease may have shown that it was revoked.
        if self.lease.keeps_releases() {
            self.open_lease(Pattern::Shrinking { bytes });
            if self.lease.shrink(&self.consumer.lease, bytes) {
                return;
            }
        }
        self.release(bytes);
    }

    /// Hands `bytes` to another reservation of the same task.
    pub(crate) fn transfer(&mut self, to: &mut Self, bytes: u64) {
        self.end_lease();
        self.lease.subtract(&self.consumer.lease, bytes);
        to.add(bytes);
    }

    #[inline]
    pub(super) fn claim(&self, bytes: u64, reserved: u64) -> Claim {
        let mut claim = Claim::new(bytes);
        (claim.weight, claim.reserved) = (self.task.counter.weight(), reserved);
        claim.spillable = self.is_spillable;
        claim.reclaimable = self.operator.as_ref().is_some_and(|it| !it.spills_on_own_thread);
        claim
    }

    /// Opens a lease if the lock is free: waiting for it would cost more than a lease saves.
    fn open_lease(&mut self, pattern: Pattern) {
        if let Some(mut locked) = self.task.engine.try_lock()
            && locked.open_lease(&self.task, (&mut self.lease, &self.consumer), pattern).is_none()
        {
            self.lease.note_refusal(pattern);
        }
    }

    #[inline]
    fn end_lease(&mut self) {
        if self.lease.has_lease() {
            self.release(0);
        }
    }

    /// Ends any lease, and frees its credit and `bytes`.
    #[inline(never)]
    fn release(&mut self, bytes: u64) {
        let Self { lease, consumer, task, operator, .. } = self;
        let had_lease = lease.has_lease();
        let charged = lease.end(&consumer.lease);
        if had_lease {
            task.engine.note_lease_peaks(task, consumer, charged);
        }
        lease.subtract(&consumer.lease, bytes);
        task.engine.release(task, charged - lease.size(), || operator.as_ref()?.beneficiary());
    }
}

impl Drop for ReservationState {
    fn drop(&mut self) {
        self.release(self.size());
        self.consumer.end();
        if let Some(operator) = self.operator.as_ref().filter(|it| it.spills_on_own_thread) {
            self.task.engine.close(operator);
        }
    }
}

/// Bytes that have been granted to a task, until their reservation can be locked. Dropping it
/// frees them.
pub(crate) struct Permit<'a> {
    task: &'a TaskState,
    bytes: u64,
}

impl<'a> Permit<'a> {
    pub(crate) fn new(task: &'a TaskState, bytes: u64) -> Self {
        Self { task, bytes }
    }

    pub(crate) fn add_to(self, reservation: &mut ReservationState) {
        reservation.add_requested(self.bytes);
        std::mem::forget(self);
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.task.engine.release(self.task, self.bytes, || None);
    }
}
