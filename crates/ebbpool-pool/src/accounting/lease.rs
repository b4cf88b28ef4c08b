//! Revocable leases: growing and shrinking with no read-modify-write and no shared cache line.
//!
//! A lease books a little more to the task than its reservation uses. The owner then moves within
//! that window by storing its size, and the arbiter may take the unused credit back at any time:
//!
//! | The owner | The arbiter |
//! | --- | --- |
//! | 1. stores the new size | 1. changes the state from `OPEN` to `CLOSING` |
//! | 2. light fence | 2. heavy fence |
//! | 3. loads the state | 3. loads the size |
//! | 4. is done if it is `OPEN`, else ends the lease | 4. changes `CLOSING` to that size |
//!
//! By the fences, the arbiter sees every size that the owner went on to rely on. If it also sees
//! one that the owner is about to withdraw, the owner learns so from the state and returns the
//! difference. Whoever replaces `OPEN` or `CLOSING` returns the credit, so that happens once.

use std::sync::Arc;

use ebbpool_policy::{Claim, Load};
use ebbpool_sync::atomic::Ordering::Relaxed;

use super::{Held, Meter};
use crate::pool::Shared;

use crate::task::TaskState;

/// The sizes that a reservation's lease covers. The owner's private copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Window {
    /// Below this, too much credit would lie idle.
    pub(crate) low: u64,
    /// The bytes booked to the reservation.
    pub(crate) high: u64,
}

impl Window {
    pub(crate) const CLOSED: Self = Self { low: u64::MAX, high: 0 };

    /// The most idle credit, unless single requests are large.
    const SPAN: u64 = 16 << 20;
    /// The least surplus worth opening with, where there is room.
    const STEP: u64 = 64 << 10;

    /// A window around `size` for requests of about `bytes`, if there is room for a useful one.
    ///
    /// The surplus grows with the size, so a ramp renews its lease rarely. It is a small part of
    /// what is `free`, or else what the reservation has just `released`: beside a full cache that
    /// is all the free memory there is.
    pub(crate) fn around(size: u64, pace: Pace, free: u64, below_cap: u64) -> Option<Self> {
        let Pace { bytes, released } = pace;
        let most = Self::SPAN.max(4 * bytes);
        let span = most.min(released.max(free / 4));
        let ample = Self::STEP.max(4 * size).min(span / 2).min(free / 8);
        let retaken = released.min(span).saturating_sub(bytes).min(free);
        let surplus = ample.max(retaken).min(below_cap / 2);
        let high = size + surplus;
        (surplus.max(released) >= bytes).then(|| Self { low: high.saturating_sub(span), high })
    }
}

/// How a reservation has been moving, outside any lease.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    /// Its latest grow.
    pub(crate) bytes: u64,
    /// What it gave back just before that, if anything.
    pub(crate) released: u64,
}

/// The arbiter's record of a lease. It outlives the lease until the next settle.
pub(crate) struct Lease {
    pub(crate) task: Arc<TaskState>,
    pub(crate) meter: Arc<Meter>,
    pub(crate) booked: u64,
}

impl Shared {
    /// Keeps `lease_mark` at or above what `task` holds for each unit of its weight. Returns
    /// whether it had to be raised.
    #[inline]
    pub(super) fn raise_lease_mark(&self, task: &TaskState, held: Held) -> bool {
        let mark = task.per_weight(held.bytes());
        mark > self.lease_mark.load(Relaxed) && mark > self.lease_mark.fetch_max(mark, Relaxed)
    }

    /// Whether every open lease could still be granted in full.
    pub(crate) fn leases_hold(&self) -> bool {
        self.would_allow(&self.ledger.load().0, self.lease_mark.load(Relaxed))
    }

    /// Whether the least favoured claim may hold `mark` bytes under `load`.
    pub(crate) fn would_allow(&self, load: &Load, mark: u64) -> bool {
        let mut claim = Claim::new(mark);
        (claim.reserved, claim.spillable) = (super::MAX_BUDGET, true);
        let terms = self.terms(load, &claim);
        mark <= terms.cap && load.execution <= terms.execution_limit
    }

    /// Records the peaks reached inside a lease of `booked` bytes that is about to be returned.
    pub(crate) fn note_lease_peaks(&self, task: &TaskState, meter: &Meter, booked: u64) {
        let idle = booked.saturating_sub(meter.peak());
        self.note_peaks(task, task.holding.load(), self.ledger.load().0.execution, idle);
    }
}
