//! Keeping the limit of a session's own pool, beside the budget's.

use std::fmt;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation, UnboundedMemoryPool,
};

use super::task::TaskPool;
use crate::version;

/// The pool for a plan that is `task` of the budget, in a session whose pool is `session`.
pub(crate) fn within_session_limit(
    task: &Arc<TaskPool>,
    session: Arc<dyn MemoryPool>,
) -> Arc<dyn MemoryPool> {
    let is_charged = task.shares_budget_with(&session);
    if session.is::<UnboundedMemoryPool>() || (is_charged && session.is::<TaskPool>()) {
        return task.clone();
    }
    // A wrapper around one of the budget's pools charges the budget itself.
    let task: Arc<dyn MemoryPool> =
        if is_charged { Arc::new(UnboundedMemoryPool::default()) } else { task.clone() };
    Arc::new(Both { session, task })
}

/// Grants what both pools grant.
#[derive(Debug)]
struct Both {
    session: Arc<dyn MemoryPool>,
    task: Arc<dyn MemoryPool>,
}

impl MemoryPool for Both {
    fn name(&self) -> &str {
        "ebbpool"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.session.register(consumer);
        self.task.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.session.unregister(consumer);
        self.task.unregister(consumer);
    }

    fn grow(&self, asker: &MemoryReservation, bytes: usize) {
        self.session.grow(asker, bytes);
        self.task.grow(asker, bytes);
    }

    fn shrink(&self, asker: &MemoryReservation, bytes: usize) {
        self.session.shrink(asker, bytes);
        self.task.shrink(asker, bytes);
    }

    fn try_grow(&self, asker: &MemoryReservation, bytes: usize) -> Result<()> {
        // Never refused, as in `TaskPool`.
        if bytes == 0 {
            return Ok(());
        }
        // The session first: its refusal evicts nothing.
        let granted = self.session.try_grow(asker, bytes);
        granted.map_err(|error| version::refusal_for(asker.consumer(), error))?;
        self.task.try_grow(asker, bytes).inspect_err(|_| self.session.shrink(asker, bytes))
    }

    fn reserved(&self) -> usize {
        self.task.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        match self.task.memory_limit() {
            MemoryLimit::Infinite => self.session.memory_limit(),
            lower_of_both => lower_of_both,
        }
    }
}

impl fmt::Display for Both {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} within {}", self.task, self.session)
    }
}
