//! How much credit a lease gets. This changes only speed.

/// The most idle credit, unless single requests are large.
const SPAN: u64 = 16 << 20;
/// The least surplus worth opening with, where there is room.
const STEP: u64 = 64 << 10;

/// How a reservation has been moving, outside any lease.
#[derive(Clone, Copy)]
pub(crate) enum Pattern {
    /// It has grown by `bytes`, just after it `released` some, if it did.
    Grown { bytes: u64, released: u64 },
    /// It is about to shrink by `bytes`.
    Shrinking { bytes: u64 },
}

impl Pattern {
    pub(crate) fn bytes(self) -> u64 {
        let (Self::Grown { bytes, .. } | Self::Shrinking { bytes }) = self;
        bytes
    }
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

    /// A window for a reservation of `size` that suits `pattern`, if there is room for a useful one.
    pub(crate) fn new(size: u64, pattern: Pattern, free: u64, below_cap: u64) -> Option<Self> {
        match pattern {
            Pattern::Grown { bytes, released } => {
                Self::with_surplus(size, (bytes, released), free, below_cap)
            }
            Pattern::Shrinking { bytes } => {
                (bytes <= SPAN).then(|| Self { low: size.saturating_sub(SPAN), high: size })
            }
        }
    }

    /// The surplus grows with the size, so a ramp renews its lease rarely. It is a small part of
    /// what is `free`, or else what the reservation has just released: beside a full cache that is
    /// all the free memory there is.
    fn with_surplus(
        size: u64,
        (bytes, released): (u64, u64),
        free: u64,
        below_cap: u64,
    ) -> Option<Self> {
        let most = SPAN.max(4 * bytes);
        let span = most.min(released.max(free / 4));
        let ample = STEP.max(4 * size).min(span / 2).min(free / 8);
        let retaken = released.min(span).saturating_sub(bytes).min(free);
        let surplus = ample.max(retaken).min(below_cap / 2);
        let high = size + surplus;
        (surplus.max(released) >= bytes).then(|| Self { low: high.saturating_sub(span), high })
    }
}
