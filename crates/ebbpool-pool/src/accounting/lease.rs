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
use ebbpool_sync::atomic::AtomicU64;
use ebbpool_sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use ebbpool_sync::{AsymmetricFence, CachePadded};
use smol_str::SmolStr;

use super::Held;
use crate::pool::Shared;
use crate::report::{Peak, Tally};
use crate::task::TaskState;

const OPEN: u64 = u64::MAX;
const CLOSING: u64 = u64::MAX - 1;
/// The owner has accounted for the lease, or there has never been one.
const ENDED: u64 = u64::MAX - 2;

/// The part of a reservation that other threads can see.
pub(crate) struct Meter {
    words: CachePadded<Words>,
    pub(crate) name: SmolStr,
    pub(crate) tally: Tally,
}

struct Words {
    /// Written by the owner alone.
    size: AtomicU64,
    /// `OPEN`, `CLOSING`, `ENDED`, or the bytes that the arbiter left booked.
    state: AtomicU64,
    /// The largest size that the owner has shrunk from.
    peak: Peak,
}

impl Meter {
    pub(crate) fn new(name: SmolStr) -> Self {
        let words =
            Words { size: AtomicU64::new(0), state: AtomicU64::new(ENDED), peak: Peak::default() };
        Self { words: CachePadded::new(words), name, tally: Tally::default() }
    }

    /// Acquire: what the owner freed before shrinking is freed before we hand the bytes on.
    pub(crate) fn size(&self) -> u64 {
        self.words.size.load(Acquire)
    }

    pub(crate) fn peak(&self) -> u64 {
        self.words.peak.get().max(self.size())
    }

    #[inline]
    pub(crate) fn set_size(&self, size: u64) {
        self.words.size.store(size, Release);
    }

    #[inline]
    pub(crate) fn note_peak(&self, size: u64) {
        self.words.peak.raise_as_owner(size);
    }

    /// The owner's steps 1 to 3. Returns whether the lease covers the new size.
    #[inline]
    pub(crate) fn publish(&self, size: u64, fence: AsymmetricFence) -> bool {
        self.set_size(size);
        fence.light();
        // Relaxed: the fences order it, and any other state is read again by `end`.
        self.words.state.load(Relaxed) == OPEN
    }

    /// The owner's step 4. Returns the bytes that the arbiter left booked, if it got in first.
    pub(crate) fn end(&self) -> Option<u64> {
        Some(self.words.state.swap(ENDED, AcqRel)).filter(|&state| state < ENDED)
    }
}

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

    /// A window around `size` for requests of about `bytes`, if a small part of what is `free`
    /// makes a useful one. The surplus grows with the size, so a ramp renews its lease rarely.
    pub(crate) fn around(size: u64, bytes: u64, free: u64, below_cap: u64) -> Option<Self> {
        let span = Self::SPAN.max(4 * bytes).min(free / 4);
        let surplus = Self::STEP.max(4 * size).min(span / 2).min(below_cap / 2);
        let high = size + surplus;
        (surplus >= bytes).then(|| Self { low: high.saturating_sub(span), high })
    }
}

/// The arbiter's record of a lease. It outlives the lease until the next settle.
pub(crate) struct Lease {
    pub(crate) task: Arc<TaskState>,
    pub(crate) meter: Arc<Meter>,
    pub(crate) booked: u64,
}

impl Lease {
    /// Relaxed: the owner is the caller, and the arbiter's lock publishes it to settlers.
    pub(crate) fn open(&mut self, window: Window) {
        self.booked = window.high;
        self.meter.words.state.store(OPEN, Relaxed);
    }

    /// The arbiter's step 1. Returns whether the lease was open.
    pub(crate) fn start_closing(&self) -> bool {
        self.meter.words.state.compare_exchange(OPEN, CLOSING, AcqRel, Acquire).is_ok()
    }

    /// The arbiter's steps 3 and 4. Returns the credit, unless the owner has got in first.
    pub(crate) fn finish_closing(&self) -> Option<u64> {
        let size = self.meter.size();
        let closed = self.meter.words.state.compare_exchange(CLOSING, size, AcqRel, Acquire);
        closed.ok().map(|_| self.booked - size)
    }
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
