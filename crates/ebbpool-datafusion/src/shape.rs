//! What a plan's operators say about the memory that it needs.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::datasource::sink::DataSinkExec;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::streaming::StreamingTableExec;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

/// A guess at a string or any other value of varying size.
const VARYING_VALUE_BYTES: usize = 32;
/// The aggregates whose state does not grow with their input.
const FIXED_STATE: [&str; 5] = ["avg", "count", "max", "min", "sum"];
/// Those whose state grows, and which report it if they have one accumulator for all groups.
const REPORTED_STATE: [&str; 1] = ["string_agg"];

#[derive(Debug, Default)]
pub(crate) struct Shape {
    /// For each operator that merges spilled runs, the bytes of one row in every partition.
    pub(crate) merged_row_bytes: Vec<u64>,
    /// It has accumulators or window frames, which may hold far more than is reported.
    pub(crate) hides_state: bool,
    /// It has grouping sets and an aggregate with an `order by`. DataFusion sorts for that within
    /// whatever keys the rows happen to be sorted by, which is wrong for the sets that lack them.
    pub(crate) depends_on_row_order: bool,
    pub(crate) is_unbounded: bool,
    /// It writes, or reads a stream that may not start over.
    pub(crate) runs_only_once: bool,
}

impl Shape {
    pub(crate) fn of(plan: &Arc<dyn ExecutionPlan>) -> Self {
        let mut shape = Self::default();
        operators(plan).for_each(|operator| shape.add(operator));
        shape
    }

    fn add(&mut self, operator: &Arc<dyn ExecutionPlan>) {
        let partitions = operator.output_partitioning().partition_count() as u64;
        let sort = operator.downcast_ref::<SortExec>();
        let sorts = sort.is_some_and(|sort| sort.fetch().is_none());
        let groups =
            operator.downcast_ref::<AggregateExec>().filter(|a| !a.group_expr().is_empty());
        if sorts || groups.is_some_and(|groups| *groups.mode() != AggregateMode::Partial) {
            self.merged_row_bytes.push(partitions * row_bytes(&operator.schema()));
        }
        let aggregate = operator.downcast_ref::<AggregateExec>();
        self.hides_state |= aggregate.iter().flat_map(|it| it.aggr_expr()).any(|function| {
            let name = function.fun().name();
            let is_reported = groups.is_some()
                && REPORTED_STATE.contains(&name)
                && function.groups_accumulator_supported();
            function.is_distinct() || !(FIXED_STATE.contains(&name) || is_reported)
        }) || operator.is::<BoundedWindowAggExec>();
        self.depends_on_row_order |= groups.is_some_and(|groups| {
            let is_ordered = groups.aggr_expr().iter().any(|it| !it.order_bys().is_empty());
            is_ordered && groups.group_expr().has_grouping_set()
        });
        self.is_unbounded |= operator.boundedness().is_unbounded();
        self.runs_only_once |= self.is_unbounded
            || operator.is::<DataSinkExec>()
            || operator.is::<StreamingTableExec>();
    }
}

/// Every operator of `plan`.
pub(crate) fn operators(
    plan: &Arc<dyn ExecutionPlan>,
) -> impl Iterator<Item = &Arc<dyn ExecutionPlan>> {
    let mut pending = vec![plan];
    std::iter::from_fn(move || {
        pending.pop().inspect(|&operator| pending.extend(operator.children()))
    })
}

pub(crate) fn row_bytes(schema: &Schema) -> u64 {
    let widths = schema.fields().iter().map(|field| field.data_type().primitive_width());
    widths.map(|width| width.unwrap_or(VARYING_VALUE_BYTES) as u64).sum()
}

/// Whether a value of this type is a floating-point number or may contain one.
pub(crate) fn has_float(kind: &DataType) -> bool {
    match kind {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _)
        | DataType::RunEndEncoded(_, item) => has_float(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| has_float(field.data_type())),
        DataType::Union(fields, _) => fields.iter().any(|(_, field)| has_float(field.data_type())),
        DataType::Dictionary(_, values) => has_float(values),
        other => other.is_floating(),
    }
}

#[cfg(test)]
mod tests {
    use datafusion::error::Result;
    use datafusion::prelude::SessionContext;

    use super::*;

    #[tokio::test]
    async fn only_state_that_grows_unreported_counts_as_hidden() -> Result<()> {
        for (aggregate, groups, is_hidden) in [
            ("sum(n)", "group by n % 2", false),
            ("string_agg(s, ',')", "group by n % 2", false),
            ("string_agg(s, ',' order by n)", "group by n % 2", true),
            ("string_agg(s, ',')", "", true),
            ("median(n)", "group by n % 2", true),
        ] {
            let rows = "(select value as n, cast(value as varchar) as s from range(9))";
            let sql = format!("select {aggregate} from {rows} {groups}");
            let plan = SessionContext::new().sql(&sql).await?.create_physical_plan().await?;
            assert_eq!(Shape::of(&plan).hides_state, is_hidden, "{sql}");
        }
        Ok(())
    }
}
