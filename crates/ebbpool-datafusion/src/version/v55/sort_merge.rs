//! Keeping a sort-merge join to keys that it can compare, and its filter on the right columns.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinSide, JoinType};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::projection_pushdown::ProjectionPushdown;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::SortMergeJoinExec;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter};

use super::barrier::BarrierExec;

type Plan = Arc<dyn ExecutionPlan>;
type Rule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

/// Semi, anti and mark joins compare keys across batches with a function that knows few types.
pub(crate) fn can_merge_on(key: &DataType, kind: JoinType) -> bool {
    use DataType::*;
    matches!(kind, JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full)
        || key.is_integer()
        || key.is_floating()
        || key.is_string()
        || key.is_binary()
        || matches!(key, Null | Boolean | Decimal128(..) | Date32 | Date64 | Timestamp(_, None))
}

/// The rule to use in place of `rule`.
pub(crate) fn guard_rule(rule: Rule) -> Rule {
    let is_faulty = (&*rule as &dyn std::any::Any).is::<ProjectionPushdown>();
    if is_faulty { Arc::new(PushdownAroundJoins(rule)) } else { rule }
}

/// Projection pushdown that stops at sort-merge joins. Going through one, it drops and moves the
/// columns that the filter reads by position (#24414), and takes the output of every join for left
/// columns followed by right ones.
#[derive(Debug)]
struct PushdownAroundJoins(Rule);

impl PhysicalOptimizerRule for PushdownAroundJoins {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let guarded = plan.transform_up(|operator| {
            Ok(if operator.is::<SortMergeJoinExec>() {
                Transformed::yes(BarrierExec::above(operator))
            } else {
                Transformed::no(operator)
            })
        });
        let unguard = |operator: Plan| {
            Ok(match operator.downcast_ref() {
                Some(BarrierExec { input, .. }) => Transformed::yes(Arc::clone(input)),
                None => Transformed::no(operator),
            })
        };
        self.0.optimize(guarded.data()?, config)?.transform_up(unguard).data()
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}

/// Gives a sort-merge join's filter at least one column, and the left ones first. The join skips a
/// filter that has none, and passes the left ones first whatever the filter asks for.
pub(super) fn normalise_filter(operator: Plan) -> Result<Transformed<Plan>> {
    let is_right = |column: &ColumnIndex| column.side == JoinSide::Right;
    let Some((join, filter)) = filtered_join(&operator) else {
        return Ok(Transformed::no(operator));
    };
    let columns = filter.column_indices();
    if !columns.is_empty() && columns.is_sorted_by_key(is_right) {
        return Ok(Transformed::no(operator));
    }

    let mut order: Vec<_> = (0..columns.len()).collect();
    order.sort_by_key(|&old| is_right(&columns[old]));
    let mut indices: Vec<_> = order.iter().map(|&old| columns[old].clone()).collect();
    let mut schema = filter.schema().project(&order)?;
    if let Some(any) = join.left().schema().fields().first().filter(|_| indices.is_empty()) {
        indices.push(ColumnIndex { index: 0, side: JoinSide::Left });
        schema = Schema::new([any.as_ref().clone().with_nullable(true)].to_vec());
    }
    let expression = Arc::clone(filter.expression()).transform_up(|node| {
        let moved = node.downcast_ref::<Column>().and_then(|column| {
            let new = order.iter().position(|&old| old == column.index())?;
            Some(Arc::new(Column::new(column.name(), new)) as _)
        });
        Ok(moved.map_or(Transformed::no(node), Transformed::yes))
    });
    let filter = JoinFilter::new(expression.data()?, indices, Arc::new(schema));
    rebuild(join, [join.left(), join.right()].map(Arc::clone), filter).map(Transformed::yes)
}

pub(super) fn filtered_join(operator: &Plan) -> Option<(&SortMergeJoinExec, &JoinFilter)> {
    let join = operator.downcast_ref::<SortMergeJoinExec>()?;
    Some((join, join.filter().as_ref()?))
}

/// `join` with other inputs, which have its keys in the same places, and another filter.
pub(super) fn rebuild(
    join: &SortMergeJoinExec,
    [left, right]: [Plan; 2],
    filter: JoinFilter,
) -> Result<Plan> {
    Ok(Arc::new(SortMergeJoinExec::try_new(
        left,
        right,
        join.on().to_vec(),
        Some(filter),
        join.join_type(),
        join.sort_options().to_vec(),
        join.null_equality(),
    )?))
}
