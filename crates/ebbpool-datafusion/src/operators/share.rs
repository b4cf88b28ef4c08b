//! How much of a budget the operators of one query may fill with rows.
//!
//! DataFusion's own operators can neither wait nor make others spill. So ours keep to half of the
//! budget, and queries divide that half by weight once they need more of it than there is.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::execution::memory_pool::MemoryPool;
use ebbpool::{Pool, Task};

/// What the operators of all queries hold. Relaxed: the pool decides what is granted, not these.
#[derive(Debug, Default)]
pub(crate) struct Buffers {
    held: AtomicU64,
    /// The sum of the weights of the queries that have such operators running.
    weights: AtomicU64,
}

/// One query's part of the [`Buffers`]. Operators find it among the extensions of their session.
#[derive(Debug)]
pub(crate) struct Share {
    buffers: Arc<Buffers>,
    pool: Pool,
    pub(super) task: Task,
    weight: u64,
    limit: u64,
    /// A pool with a limit of its own, which is charged as well.
    pub(super) outer: Option<Arc<dyn MemoryPool>>,
    held: AtomicU64,
    operators: AtomicU64,
}

impl Share {
    pub(crate) fn new(buffers: Arc<Buffers>, pool: Pool, task: Task, weight: u16) -> Self {
        let (held, operators) = Default::default();
        let weight = weight.max(1).into();
        Self { buffers, pool, task, weight, limit: u64::MAX, outer: None, held, operators }
    }

    /// Also keeps within `limit`, and within what `outer` grants.
    pub(crate) fn within(self, limit: u64, outer: Option<Arc<dyn MemoryPool>>) -> Self {
        Self { limit, outer, ..self }
    }

    /// The most that the query's operators may hold while nobody else wants it.
    pub(super) fn most(&self) -> u64 {
        self.budget().min(self.limit) / 2
    }

    /// What they may hold whatever other queries want.
    pub(super) fn fair(&self) -> u64 {
        let weights = self.buffers.weights.load(Relaxed).max(self.weight);
        (self.budget() / 2 / weights * self.weight).min(self.limit / 2)
    }

    pub(super) fn allows(&self, more: u64) -> bool {
        let held = self.held.load(Relaxed).saturating_add(more);
        let total = self.buffers.held.load(Relaxed).saturating_add(more);
        held <= self.fair() || (held <= self.most() && total <= self.budget() / 2)
    }

    /// Whether the query should give memory back, because others have come to take their shares.
    pub(super) fn is_in_the_way(&self) -> bool {
        let (held, total) = (self.held.load(Relaxed), self.buffers.held.load(Relaxed));
        let eighth = self.budget() / 8;
        total > 5 * eighth && total.saturating_sub(held) > eighth && held > self.fair()
    }

    /// Notes that one of its operators has gone from holding `before` to holding `after`.
    pub(super) fn record(&self, before: u64, after: u64) {
        for count in [&self.held, &self.buffers.held] {
            count.fetch_add(after.wrapping_sub(before), Relaxed);
        }
    }

    pub(super) fn enter(&self) {
        if self.operators.fetch_add(1, Relaxed) == 0 {
            self.buffers.weights.fetch_add(self.weight, Relaxed);
        }
    }

    pub(super) fn leave(&self) {
        if self.operators.fetch_sub(1, Relaxed) == 1 {
            self.buffers.weights.fetch_sub(self.weight, Relaxed);
        }
    }

    fn budget(&self) -> u64 {
        self.pool.layout().execution
    }
}
