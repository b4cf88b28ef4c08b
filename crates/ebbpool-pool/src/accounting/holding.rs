use ebbpool_sync::atomic::AtomicU64;
use ebbpool_sync::atomic::Ordering::{AcqRel, Acquire};

/// All but the last are reasons, other than bytes, for a task to count as active.
#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// One of its requests is in the queue. Changed under the arbiter.
    Waiting = 1,
    /// An `acquire` granted it nothing. Cleared by a grant, or by a shrink that leaves it empty.
    Registered = 2,
    /// It is charged for at least its guarantee, from admission until it ends.
    Admitted = 4,
    /// The pool's total weight may not match this word yet: see [`census`](super::census).
    Recounting = 8,
}

/// Bits 0 to 3: the [`Flag`]s. Bits 4 to 63: bytes held, lease credit included, at most
/// `MAX_BUDGET`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Held(u64);

impl Held {
    const SHIFT: u32 = 4;

    #[inline]
    pub(crate) fn bytes(self) -> u64 {
        self.0 >> Self::SHIFT
    }

    #[inline]
    pub(crate) fn is_active(self) -> bool {
        self.without(Flag::Recounting).0 != 0
    }

    #[inline]
    pub(crate) fn has(self, flag: Flag) -> bool {
        self.0 & flag as u64 != 0
    }

    #[inline]
    pub(crate) fn with(self, flag: Flag) -> Self {
        Self(self.0 | flag as u64)
    }

    #[inline]
    pub(crate) fn without(self, flag: Flag) -> Self {
        Self(self.0 & !(flag as u64))
    }

    /// The word after a grant, unless that would pass `cap`.
    #[inline]
    pub(crate) fn grown(self, bytes: u64, cap: u64) -> Option<Self> {
        let fits = bytes <= cap.min(super::MAX_BUDGET).saturating_sub(self.bytes());
        fits.then(|| Self(self.without(Flag::Registered).0 + (bytes << Self::SHIFT)))
    }

    /// The word after a release.
    #[inline]
    pub(crate) fn shrunk(self, bytes: u64) -> Self {
        let left = Self(self.0 - (bytes << Self::SHIFT));
        if left.bytes() == 0 { left.without(Flag::Registered) } else { left }
    }
}

/// What one task holds. Its threads race on this word, so that two cannot pass a cap together.
#[derive(Default)]
pub(crate) struct Holding(AtomicU64);

impl Holding {
    #[inline]
    pub(crate) fn load(&self) -> Held {
        Held(self.0.load(Acquire))
    }

    /// A load that is also ordered against every change to the word.
    pub(crate) fn meet(&self) -> Held {
        Held(self.0.fetch_add(0, AcqRel))
    }

    /// `AcqRel`, so that a thread that grows after a sibling opened a lease sees that lease.
    #[inline]
    pub(super) fn replace(&self, old: Held, new: Held) -> Result<(), Held> {
        self.0.compare_exchange(old.0, new.0, AcqRel, Acquire).map(drop).map_err(Held)
    }
}
