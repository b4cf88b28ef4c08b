use std::sync::Arc;

use ebbpool_policy::Claim;
use ebbpool_sync::AsymmetricFence;

use super::meter::Found;
use super::{Free, Meter, Pace, Window};
use crate::task::TaskState;

/// The first grow goes without a lease: many reservations never have a second.
const GROWS_BEFORE_A_LEASE: u16 = 1;
/// Taking a lease back costs a heavy fence, which this many grows without one amortise.
const GROWS_AFTER_REVOCATION: u16 = 1024;
/// How many grows pass before another try, when there was no room for a lease.
const GROWS_AFTER_REFUSAL: u16 = 16;

/// The bytes of one reservation and the owner's side of its lease.
///
/// `size` bytes are booked to the task, or `window.high` while a lease is open.
pub(crate) struct Balance {
    size: u64,
    window: Window,
    meter: Arc<Meter>,
    fence: AsymmetricFence,
    task: Arc<TaskState>,
    /// What it has given back outside a lease since it last grew.
    released: u64,
    grows_until_lease: u16,
    /// Whether the arbiter may have a record of a lease.
    has_leased: bool,
}

impl Balance {
    #[inline]
    pub(crate) fn new(task: Arc<TaskState>, name: &str) -> Self {
        Self {
            size: 0,
            window: Window::CLOSED,
            meter: task.meters.add(name),
            fence: task.pool.fence,
            task,
            released: 0,
            grows_until_lease: GROWS_BEFORE_A_LEASE,
            has_leased: false,
        }
    }

    #[inline]
    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    #[inline]
    pub(crate) fn task(&self) -> &Arc<TaskState> {
        &self.task
    }

    pub(crate) fn meter(&self) -> &Arc<Meter> {
        &self.meter
    }

    /// If this fails, the caller goes on to [`grow_directly`](Self::grow_directly).
    #[inline]
    pub(crate) fn grow_in_lease(&mut self, bytes: u64) -> bool {
        let size = self.size.saturating_add(bytes);
        let covered = size <= self.window.high && self.meter.publish(size, self.fence);
        if covered {
            self.size = size;
        }
        covered
    }

    /// If this fails, the caller goes on to [`shrink_directly`](Self::shrink_directly).
    #[inline]
    pub(crate) fn shrink_in_lease(&mut self, bytes: u64) -> bool {
        self.meter.note_peak(self.size);
        let size = self.size - bytes;
        let covered = size >= self.window.low && self.meter.publish(size, self.fence);
        if covered {
            self.size = size;
        }
        covered
    }

    /// Grows without a lease and without blocking, and opens a lease if it is time for one.
    /// If this fails, no lease is open.
    #[inline]
    pub(crate) fn grow_directly(&mut self, claim: &Claim) -> bool {
        self.drop_lease();
        if claim.bytes == 0 {
            return true;
        }
        if !self.task.pool.grant_directly(&self.task, claim) {
            return false;
        }
        self.set_size(self.size + claim.bytes);
        let released = std::mem::take(&mut self.released);
        match self.grows_until_lease.checked_sub(1) {
            Some(fewer) => self.grows_until_lease = fewer,
            None => self.open_lease(Pace { bytes: claim.bytes, released }),
        }
        self.task.announce();
        true
    }

    /// Returns the alerts that the caller has to act on.
    #[inline]
    pub(crate) fn shrink_directly(&mut self, bytes: u64) -> Free {
        let booked = self.end_lease();
        self.released = self.released.saturating_add(bytes);
        self.set_size(self.size - bytes);
        self.task.pool.unbook(&self.task, booked - self.size)
    }

    /// Adds bytes that are booked to the task already.
    #[inline]
    pub(crate) fn credit(&mut self, bytes: u64) {
        self.drop_lease();
        self.set_size(self.size + bytes);
        self.task.announce();
    }

    /// Hands `bytes` to another balance of the same task.
    pub(crate) fn transfer(&mut self, to: &mut Self, bytes: u64) {
        self.drop_lease();
        self.meter.note_peak(self.size);
        self.set_size(self.size - bytes);
        to.credit(bytes);
    }

    #[inline]
    fn set_size(&mut self, size: u64) {
        self.size = size;
        self.meter.set_size(size);
    }

    /// Opens a lease if the arbiter is free: waiting for it would cost more than a lease saves.
    fn open_lease(&mut self, pace: Pace) {
        let Some(mut arbiter) = self.task.pool.try_arbiter() else { return };
        match arbiter.open_lease(&self.task, &self.meter, pace) {
            Some(window) => (self.window, self.has_leased) = (window, true),
            None => self.grows_until_lease = GROWS_AFTER_REFUSAL,
        }
    }

    /// Ends any lease and frees its credit.
    #[inline]
    fn drop_lease(&mut self) {
        if self.window != Window::CLOSED {
            let alerts = self.shrink_directly(0);
            self.task.pool.heed(alerts);
        }
    }

    /// Ends any lease. Returns the bytes that are still booked for this reservation.
    #[inline]
    fn end_lease(&mut self) -> u64 {
        let window = std::mem::replace(&mut self.window, Window::CLOSED);
        if window == Window::CLOSED {
            return self.size;
        }
        let found = self.meter.end();
        // A busy owner finds it closing, since the heavy fence takes longer than its next call.
        if found != Found::Open {
            self.grows_until_lease = GROWS_AFTER_REVOCATION;
        }
        if let Found::Closed { booked } = found {
            return booked;
        }
        self.task.pool.note_lease_peaks(&self.task, &self.meter, window.high);
        window.high
    }
}

impl Drop for Balance {
    fn drop(&mut self) {
        self.meter.retire();
        if self.has_leased {
            self.task.pool.arbiter().forget_lease(&self.meter);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::Pool;

    #[test]
    fn an_owner_that_interrupts_a_settle_goes_without_a_lease_too() {
        let mut memory = Pool::new(1 << 30).unwrap().task("query").reservation("sort");
        (0..2).for_each(|_| memory.grow(10).unwrap());
        assert!(memory.meter().start_closing(), "the second grow opens a lease");
        (0..100).for_each(|_| memory.grow(10).unwrap());
        assert!(!memory.meter().start_closing());
        assert_eq!(memory.task().held(), 1020);
    }
}
