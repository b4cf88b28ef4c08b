//! DataFusion's `MemoryPool` on a budget.

mod consumers;
mod limit;
mod task;

pub(crate) use self::limit::within_limits;
pub(crate) use self::task::{BudgetId, CROWD_PART, TaskPool};
