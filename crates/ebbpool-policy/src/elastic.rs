use crate::fraction::Fraction;
use crate::{Claim, FractionError, Layout, Load, Policy, Terms};

/// A spillable reservation that stays below this is treated as unable to spill.
const SMALL_RESERVATION: u64 = 4 << 20;
/// In a small budget, the same goes only for a reservation below this part of it.
const SMALL_PART: u64 = 16;

/// Reclaimable memory leaves only this part of the headroom.
const RECLAIMABLE_PART: u64 = 4;

/// Lends idle memory to whoever can use it, and calls it back by spilling.
///
/// - No task is held to `1/N`. One that holds more is the first asked to spill.
/// - Spillable memory stops growing while execution holds all but the headroom, which leaves
///   room for memory that cannot spill, such as a sort's own merge buffers. A reservation that is
///   empty or tiny has nothing worth spilling, so it may use the headroom too.
/// - Memory that the pool can reclaim at any time is in nobody's way, so it leaves only a quarter
///   of the headroom, for the scratch memory of spills and for calls that cannot wait.
/// - The protected cache region yields only to a request that has nothing left to spill.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Elastic {
    storage_fraction: Fraction,
    headroom: Fraction,
}

impl Elastic {
    /// Protects `storage_fraction` of the budget for caches.
    ///
    /// # Errors
    ///
    /// If the fraction is not at least 0 and below 1.
    pub fn new(storage_fraction: f64) -> Result<Self, FractionError> {
        let storage_fraction = Fraction::new("storage fraction", storage_fraction)?;
        Ok(Self { storage_fraction, ..Self::default() })
    }

    /// Keeps `fraction` of the budget from spillable memory. The default is a quarter.
    ///
    /// # Errors
    ///
    /// If the fraction is not at least 0 and below 1.
    pub fn with_headroom(self, fraction: f64) -> Result<Self, FractionError> {
        Ok(Self { headroom: Fraction::new("headroom", fraction)?, ..self })
    }
}

impl Default for Elastic {
    /// Protects half of the budget, and keeps a quarter from spillable memory.
    fn default() -> Self {
        Self { storage_fraction: Fraction::HALF, headroom: Fraction::QUARTER }
    }
}

impl Policy for Elastic {
    fn layout(&self, budget: u64) -> Layout {
        Layout::shared(budget, self.storage_fraction.of(budget))
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        let budget = load.layout.execution;
        let headroom = self.headroom.of(budget);
        let limit = budget - if claim.reclaimable { headroom / RECLAIMABLE_PART } else { headroom };
        let small = SMALL_RESERVATION.min(budget / SMALL_PART);
        let should_spill = claim.spillable
            && claim.reserved > 0
            && claim.reserved.saturating_add(claim.bytes) >= small;

        let fair = Terms::fair(load, claim);
        Terms {
            cap: budget,
            floor: fair.floor,
            share: fair.share.min(load.portion(budget - headroom, claim)),
            execution_limit: if should_spill { limit } else { budget },
            protected: if claim.last_resort && !should_spill { 0 } else { fair.protected },
        }
    }
}
