//! How much credit a lease gets. This changes only speed.

/// The most idle credit, unless single requests are large.
const SPAN: u64 = 16 << 20;
/// The least surplus worth opening with, where there is room.
const STEP: u64 = 64 << 10;

/// How a reservation has been moving, outside any lease.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    pub(crate) size: u64,
    /// Its latest grow.
    pub(crate) bytes: u64,
    /// What it gave back just before that, if anything.
    pub(crate) released: u64,
}

/// The sizes that a lease covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Window {
    /// Below this, too much credit would lie idle.
    pub(super) low: u64,
    /// The bytes that the task is charged for the reservation.
    pub(crate) high: u64,
}

impl Window {
    pub(super) const CLOSED: Self = Self { low: u64::MAX, high: 0 };

    /// A window that suits `pattern`, if there is room for a useful one.
    ///
    /// The surplus grows with the size, so a ramp renews its lease rarely. It is a small part of
    /// what is `free`, or else what the reservation has just released: beside a full cache that is
    /// all the free memory there is.
    pub(crate) fn new(pattern: Pattern, free: u64, below_cap: u64) -> Option<Self> {
        let Pattern { size, bytes, released } = pattern;
        let most = SPAN.max(4 * bytes);
        let span = most.min(released.max(free / 4));
        let ample = STEP.max(4 * size).min(span / 2).min(free / 8);
        let retaken = released.min(span).saturating_sub(bytes).min(free);
        let surplus = ample.max(retaken).min(below_cap / 2);
        let high = size + surplus;
        (surplus.max(released) >= bytes).then(|| Self { low: high.saturating_sub(span), high })
    }
}
