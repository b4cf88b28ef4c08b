//! The sizes that some settings lead to, and where each came from.

#[cfg(feature = "system-memory")]
mod cgroup;
mod legacy;
mod sizing;
#[cfg(feature = "system-memory")]
mod system;
mod unified;

use std::sync::Arc;

use ebbpool_policy::{Claim, Layout, Load, Policy, Terms};

pub(crate) use self::sizing::{ProcessLimit, Sizing};

/// How a manager divides memory. See [`ManagerBuilder::plan`](crate::ManagerBuilder::plan).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The memory that the rest is carved from: what Spark calls the heap.
    pub system: Figure,
    /// The part set aside for the engine itself.
    pub reserved: Figure,
    /// What is left for data that the manager is not told about.
    pub user: Figure,
    /// The limit that the whole process is held to, if any. The budgets are then the most that the
    /// pools may have.
    pub process_limit: Option<Figure>,
    /// The heap pool.
    pub heap: PoolPlan,
    /// The off-heap pool, which is in addition to system memory.
    pub off_heap: PoolPlan,
    /// Settings that have no effect or are likely to be mistakes, one sentence each.
    pub warnings: Vec<String>,
}

/// How one pool divides its budget.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolPlan {
    /// The most that execution and storage hold together.
    pub budget: Figure,
    /// What execution can have however full the cache is.
    pub execution: Figure,
    /// The storage that execution does not evict.
    pub protected: Figure,
    /// What unrolling may evict blocks for, if the policy limits that.
    pub unroll: Option<Figure>,
    /// The policy that shares the budget.
    pub policy: Arc<dyn Policy>,
}

/// A size and its provenance.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Figure {
    /// The size.
    pub bytes: u64,
    /// The setting, default or sum that gave it, for people to read.
    pub source: String,
}

impl Figure {
    fn new(bytes: u64, source: impl ToString) -> Self {
        Self { bytes, source: source.to_string() }
    }
}

impl PoolPlan {
    /// Lets `policy` divide `budget`; `source` says what decided the protected region.
    fn new(budget: Figure, policy: Arc<dyn Policy>, source: &str) -> Self {
        let Layout { shared, protected, unroll, .. } = policy.layout(budget.bytes);
        Self {
            execution: Figure::new(budget.bytes.saturating_sub(protected), "budget - storage"),
            protected: Figure::new(protected, source),
            unroll: (!shared).then(|| Figure::new(unroll, source)),
            budget,
            policy,
        }
    }

    /// The policy's division of the budget.
    pub fn layout(&self) -> Layout {
        self.policy.layout(self.budget.bytes)
    }

    /// The terms that each of `tasks` equal tasks gets while caches hold `storage` bytes.
    pub fn terms(&self, tasks: u64, storage: u64) -> Terms {
        let load = Load { layout: self.layout(), execution: 0, storage, weight: tasks };
        self.policy.terms(&load, &Claim::new(1))
    }
}
