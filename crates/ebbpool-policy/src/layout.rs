/// How a policy divides a budget between execution and storage, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    /// Whether both sides draw on the whole budget. If not, each has a region of its own and
    /// neither borrows from the other.
    pub shared: bool,
    /// The most that execution can hold.
    pub execution: u64,
    /// The most that storage can hold.
    pub storage: u64,
    /// The storage that execution leaves alone: Spark's storage region.
    pub protected: u64,
    /// Unrolling evicts blocks only until it holds this much. `u64::MAX` for no limit.
    pub unroll: u64,
}

impl Layout {
    /// One region that both sides draw on.
    pub fn shared(budget: u64, protected: u64) -> Self {
        Self { shared: true, execution: budget, storage: budget, protected, unroll: u64::MAX }
    }

    /// Two regions with a fixed boundary.
    pub fn split(execution: u64, storage: u64, unroll: u64) -> Self {
        Self { shared: false, execution, storage, protected: storage, unroll }
    }

    /// The size of all regions together.
    pub fn budget(&self) -> u64 {
        if self.shared { self.execution } else { self.execution.saturating_add(self.storage) }
    }
}
