//! Whether one of DataFusion's operators may need more memory than it should have.
//!
//! These are guesses from statistics. A wrong one costs time or an attempt, and never a row.

use std::sync::Arc;

use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use super::join::is_join;
use crate::shape::{operators, row_bytes};

/// An operator is large if it could take more than this part of the memory.
const LARGE_PART: u64 = 8;
/// A heap or a hash table has an entry for each row, and more than one copy of it.
const ENTRY_BYTES: u64 = 64;
const ROW_COPIES: u64 = 2;

fn bytes(rows: usize, input: &Arc<dyn ExecutionPlan>) -> u64 {
    (rows as u64).saturating_mul(ROW_COPIES * row_bytes(&input.schema()) + ENTRY_BYTES)
}

/// What it would take to keep all of the first input of `operator`, if that is known.
fn input_bytes(operator: &dyn ExecutionPlan) -> Option<u64> {
    let input = operator.children()[0];
    let statistics = StatisticsContext::new().compute(input.as_ref(), &StatisticsArgs::new());
    Some(bytes(*statistics.ok()?.num_rows.get_value()?, input))
}

fn is_large(bytes: Option<u64>, limit: u64) -> bool {
    bytes.is_none_or(|bytes| bytes > limit / LARGE_PART)
}

/// A sort is, unless it keeps only a few first rows.
pub(super) fn is_large_sort(sort: &SortExec, limit: u64) -> bool {
    let partitions = sort.input().output_partitioning().partition_count();
    is_large(sort.fetch().map(|rows| bytes(rows.saturating_mul(partitions), sort.input())), limit)
}

/// The partitions of the operators of `plan` that may fill their half of `limit`.
pub(crate) fn large_partitions(plan: &Arc<dyn ExecutionPlan>, limit: u64) -> u64 {
    let may_fill = |it: &dyn ExecutionPlan| input_bytes(it).is_none_or(|bytes| bytes > limit / 2);
    let large = operators(plan).filter(|it| buffers(it) && may_fill(it.as_ref()));
    large.map(|operator| operator.output_partitioning().partition_count() as u64).sum()
}

/// Whether statistics show that `plan` has an operator whose input is larger than `limit`.
pub(crate) fn will_spill(plan: &Arc<dyn ExecutionPlan>, limit: u64) -> bool {
    operators(plan).any(|it| buffers(it) && input_bytes(it.as_ref()) > Some(limit))
}

fn buffers(operator: &Arc<dyn ExecutionPlan>) -> bool {
    is_join(operator)
        || operator.is::<WindowAggExec>()
        || operator.downcast_ref::<SortExec>().is_some_and(|sort| sort.fetch().is_none())
        || operator.downcast_ref::<AggregateExec>().is_some_and(|it| !it.group_expr().is_empty())
}

pub(super) fn is_large_aggregate(aggregate: &AggregateExec, limit: u64) -> bool {
    // The few rows that a final aggregation reads may stand for large states.
    let below = operators(aggregate.input()).find_map(|it| it.downcast_ref::<AggregateExec>());
    let partial = below.filter(|_| aggregate.mode().input_mode() != AggregateInputMode::Raw);
    is_large(input_bytes(aggregate), limit)
        || partial.is_some_and(|it| is_large_aggregate(it, limit))
}

/// Whether `plan` has an aggregate with `distinct` whose sets may not fit in `limit`.
pub(crate) fn has_large_distinct(plan: &Arc<dyn ExecutionPlan>, limit: u64) -> bool {
    operators(plan).filter_map(|it| it.downcast_ref::<AggregateExec>()).any(|aggregate| {
        aggregate.aggr_expr().iter().any(|function| function.is_distinct())
            && aggregate.mode().input_mode() == AggregateInputMode::Raw
            && is_large_aggregate(aggregate, limit)
    })
}
