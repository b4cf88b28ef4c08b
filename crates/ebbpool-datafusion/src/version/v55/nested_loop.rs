//! Keeping a nested-loop join out of its fallback.
//!
//! When loading the left input ends in `ResourcesExhausted`, the join executes that input again,
//! which loses rows or panics (#24676). It then repeats or drops unmatched rows (#22641, #24745).
//! So the join must never see that error: not from the pool, and not from its input.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_plan::joins::NestedLoopJoinExec;
use datafusion::physical_plan::{ExecutionPlan, replace_children_if_necessary};

use super::barrier::{BarrierExec, hide};

/// The form in which `consumer` may be given a pool's refusal.
pub(crate) fn refusal_for(consumer: &MemoryConsumer, error: DataFusionError) -> DataFusionError {
    if consumer.name().starts_with("NestedLoopJoinLoad") { hide(error) } else { error }
}

pub(super) fn prevent_fallback(
    operator: Arc<dyn ExecutionPlan>,
) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    let Some(join) = operator.downcast_ref::<NestedLoopJoinExec>() else {
        return Ok(Transformed::no(operator));
    };
    let inputs = vec![BarrierExec::above(Arc::clone(join.left())), Arc::clone(join.right())];
    replace_children_if_necessary(operator, inputs).map(Transformed::yes)
}
