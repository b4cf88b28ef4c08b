use crate::{Claim, Layout, Load, Policy, Terms};

/// Spark's legacy `StaticMemoryManager`: two fixed regions, and no borrowing either way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Static {
    execution: u64,
    storage: u64,
    unroll: u64,
}

impl Static {
    /// Regions of these sizes for a budget of `execution + storage`, and in the same proportions
    /// for any other. Unrolling may evict blocks until it holds `unroll` of the storage region.
    pub fn new(execution: u64, storage: u64, unroll: u64) -> Self {
        Self { execution, storage, unroll }
    }
}

impl Default for Static {
    /// The proportions of Spark's defaults: 16% of a heap for execution and 54% for storage, a
    /// fifth of that for unrolling.
    fn default() -> Self {
        Self::new(160, 540, 108)
    }
}

impl Policy for Static {
    fn layout(&self, budget: u64) -> Layout {
        let whole = u128::from(self.execution) + u128::from(self.storage);
        let scaled = |part: u64| {
            let bytes = (u128::from(part) * u128::from(budget)).checked_div(whole).unwrap_or(0);
            u64::try_from(bytes).unwrap_or(u64::MAX)
        };
        let storage = scaled(self.storage);
        Layout::split(budget - storage, storage, scaled(self.unroll))
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        Terms::fair(load, claim)
    }
}
