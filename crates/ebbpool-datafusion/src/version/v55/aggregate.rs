//! Keeping aggregations off the paths that a spill or a sort-merge join would send them down.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use super::barrier::BarrierExec;

/// After a spill, the older stream repeats groups whose key is one nested column (#24889).
pub(super) fn use_newer_streams(options: &mut ConfigOptions) {
    options.execution.enable_migration_aggregate = true;
}

/// A `distinct` that may stop early at a limit fails with an internal error if its input turns out
/// to be sorted, as that of a sort-merge join is. The limit above it is enough.
pub(super) fn drop_soft_limit(
    operator: Arc<dyn ExecutionPlan>,
) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    let faulty = operator.downcast_ref::<AggregateExec>().filter(|aggregate| {
        aggregate.limit_options().is_some_and(|limit| limit.descending.is_none())
            && aggregate.get_minmax_desc().is_none()
            && !aggregate.is_unordered_unfiltered_group_by_distinct()
    });
    Ok(match faulty {
        Some(aggregate) => Transformed::yes(Arc::new(aggregate.with_new_limit_options(None))),
        None => Transformed::no(operator),
    })
}

/// An aggregation by grouping sets claims the order of its input, which its rows do not have. The
/// next one trusts that, and so does not merge the parts of a group that a refusal has split. This
/// makes the claim true.
pub(super) fn sort_grouping_sets(
    operator: Arc<dyn ExecutionPlan>,
) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    let aggregate = operator.downcast_ref::<AggregateExec>();
    let has_sets = aggregate.is_some_and(|aggregate| aggregate.group_expr().has_grouping_set());
    let Some(order) = operator.output_ordering().filter(|_| has_sets).cloned() else {
        return Ok(Transformed::no(operator));
    };
    let sort = SortExec::new(order, BarrierExec::unordered(operator));
    Ok(Transformed::yes(Arc::new(sort.with_preserve_partitioning(true))))
}
