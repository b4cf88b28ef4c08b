//! Where a plan relies on the order of rows.
//!
//! The optimizer may have removed a sort because a join keeps the order of its probe side, and then
//! the column that the rows are sorted by. So what an operator says of its own output is not enough.

use std::sync::Arc;

use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

/// The order that `plan` claims. Some sources have it only among their equivalences.
pub(super) fn claimed_order(plan: &dyn ExecutionPlan) -> Option<LexOrdering> {
    plan.properties().equivalence_properties().output_ordering()
}

/// Whether the rows of `plan` are in some order, even by a column that has gone.
pub(super) fn has_order(plan: &Arc<dyn ExecutionPlan>) -> bool {
    let mut inputs = plan.children().into_iter().zip(plan.maintains_input_order());
    claimed_order(plan.as_ref()).is_some()
        || inputs.any(|(input, is_kept)| is_kept && has_order(input))
}

/// Whether the order of an input of `operator` may matter, given whether that of its output may.
pub(super) fn order_matters(operator: &Arc<dyn ExecutionPlan>, input: usize, above: bool) -> bool {
    if let Some(aggregate) = operator.downcast_ref::<AggregateExec>() {
        aggregate.maintains_input_order()[0]
            || aggregate.aggr_expr().iter().any(|function| !function.order_bys().is_empty())
    } else if let Some(sort) = operator.downcast_ref::<SortExec>() {
        // It skips whatever part of its work the input claims to have done.
        let first = [sort.expr().first().clone()];
        sort.input().equivalence_properties().ordering_satisfy(first).unwrap_or(true)
    } else if operator.is::<RepartitionExec>() || operator.is::<CoalescePartitionsExec>() {
        operator.maintains_input_order()[input]
    } else {
        let passes_rows_on = operator.is::<ProjectionExec>()
            || operator.is::<FilterExec>()
            || operator.is::<CooperativeExec>()
            || operator.is::<HashJoinExec>();
        above || !passes_rows_on
    }
}
