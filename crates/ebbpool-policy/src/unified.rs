use crate::fraction::Fraction;
use crate::{Claim, FractionError, Layout, Load, Policy, Terms};

/// Spark's `UnifiedMemoryManager`: each side borrows what the other leaves idle.
///
/// Execution takes memory back by evicting blocks, down to a protected region. Storage never
/// evicts execution. Each of `N` active tasks gets between `1/2N` and `1/N`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Unified {
    storage_fraction: Fraction,
}

impl Unified {
    /// Protects `storage_fraction` of the budget, as `spark.memory.storageFraction` does.
    ///
    /// # Errors
    ///
    /// If the fraction is not at least 0 and below 1.
    pub fn new(storage_fraction: f64) -> Result<Self, FractionError> {
        Ok(Self { storage_fraction: Fraction::new("storage fraction", storage_fraction)? })
    }
}

impl Default for Unified {
    /// Protects half of the budget.
    fn default() -> Self {
        Self { storage_fraction: Fraction::HALF }
    }
}

impl Policy for Unified {
    fn layout(&self, budget: u64) -> Layout {
        Layout::shared(budget, self.storage_fraction.of(budget))
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        Terms::fair(load, claim)
    }
}
