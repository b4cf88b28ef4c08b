//! Keeping the limits of a session's own pool and of a tenant, beside the budget's.

use std::fmt;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation, UnboundedMemoryPool,
};

use super::task::TaskPool;
use crate::version;

/// The pools for a plan that is `task` of the budget: one that grants what the budget, the session's
/// own pool and the tenant's all grant, and one for what the last two grant, if they have a say.
pub(crate) fn within_limits(
    task: &Arc<TaskPool>,
    session: Arc<dyn MemoryPool>,
    tenant: Option<TaskPool>,
) -> (Arc<dyn MemoryPool>, Option<Arc<dyn MemoryPool>>) {
    let is_charged = task.shares_budget_with(&session);
    let has_no_say =
        session.is::<UnboundedMemoryPool>() || (is_charged && session.is::<TaskPool>());
    let both = |outer, inner| Arc::new(Both { outer, inner }) as Arc<dyn MemoryPool>;
    let limits = Some(session).filter(|_| !has_no_say).into_iter();
    let limits = limits.chain(tenant.map(|tenant| Arc::new(tenant) as _)).reduce(both);
    // A wrapper around one of the budget's pools charges the budget itself.
    let budget: Arc<dyn MemoryPool> = if is_charged && !has_no_say {
        Arc::new(UnboundedMemoryPool::default())
    } else {
        task.clone()
    };
    (limits.iter().cloned().fold(budget, |budget, limits| both(limits, budget)), limits)
}

/// Grants what both pools grant.
#[derive(Debug)]
struct Both {
    outer: Arc<dyn MemoryPool>,
    inner: Arc<dyn MemoryPool>,
}

impl MemoryPool for Both {
    fn name(&self) -> &str {
        "ebbpool"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.outer.register(consumer);
        self.inner.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.outer.unregister(consumer);
        self.inner.unregister(consumer);
    }

    fn grow(&self, asker: &MemoryReservation, bytes: usize) {
        self.outer.grow(asker, bytes);
        self.inner.grow(asker, bytes);
    }

    fn shrink(&self, asker: &MemoryReservation, bytes: usize) {
        self.outer.shrink(asker, bytes);
        self.inner.shrink(asker, bytes);
    }

    fn try_grow(&self, asker: &MemoryReservation, bytes: usize) -> Result<()> {
        // Never refused, as in `TaskPool`.
        if bytes == 0 {
            return Ok(());
        }
        // The outer one first: its refusal evicts nothing.
        let granted = self.outer.try_grow(asker, bytes);
        granted.map_err(|error| version::refusal_for(asker.consumer(), error))?;
        self.inner.try_grow(asker, bytes).inspect_err(|_| self.outer.shrink(asker, bytes))
    }

    fn reserved(&self) -> usize {
        self.inner.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        match self.inner.memory_limit() {
            MemoryLimit::Infinite => self.outer.memory_limit(),
            lower_of_both => lower_of_both,
        }
    }
}

impl fmt::Display for Both {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} within {}", self.inner, self.outer)
    }
}
