//! Repairing a sort-merge join that was planned elsewhere, as by a Ballista scheduler.
//!
//! If a projection was pushed through the join (#24414), the filter still has the positions that
//! its columns had before. Their names and types give that away. While the projection is still to
//! be seen below the join, the columns can be brought back.

use std::sync::Arc;

use datafusion::arrow::datatypes::Field;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinSide, JoinType, plan_err};
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter};
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, replace_children_if_necessary};

use super::sort_merge::{filtered_join, rebuild};

type Plan = Arc<dyn ExecutionPlan>;

/// Gives each filter its columns back, or fails rather than let it read others.
pub(crate) fn repair_joins(plan: Plan) -> Result<Plan> {
    plan.transform_up(repair).data()
}

fn repair(operator: Plan) -> Result<Transformed<Plan>> {
    let Some((join, filter)) = filtered_join(&operator) else {
        return Ok(Transformed::no(operator));
    };
    let mut inputs = [join.left(), join.right()].map(Arc::clone);
    let mut columns = filter.column_indices().to_vec();
    for (ColumnIndex { index, side }, field) in columns.iter_mut().zip(filter.schema().fields()) {
        let right = *side == JoinSide::Right;
        let planned = if right { join.right() } else { join.left() };
        match locate(planned, *index, field) {
            Place::AsPlanned => {}
            Place::BelowProjection => {
                let input = &mut inputs[usize::from(right)];
                *input = append_column(input, *index)?;
                *index = input.schema().fields().len() - 1;
            }
            Place::Lost => {
                return plan_err!(
                    "DataFusion 55 has lost the column {} from the filter of a sort-merge join, \
                     which would give wrong rows; plan in a session that has been through \
                     ebbpool_datafusion::guard_joins, or with hash joins",
                    field.name()
                );
            }
        }
    }
    if Arc::ptr_eq(&inputs[0], join.left()) && Arc::ptr_eq(&inputs[1], join.right()) {
        return Ok(Transformed::no(operator));
    }

    // The join's output is as before, but for the columns that were appended to its inputs.
    let left_before = join.left().schema().fields().len();
    let added = inputs[0].schema().fields().len() - left_before;
    let shift = match join.join_type() {
        JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => 0,
        _ => added,
    };
    let filter = JoinFilter::new(Arc::clone(filter.expression()), columns, filter.schema().clone());
    let repaired = rebuild(join, inputs, filter)?;
    let kept = (0..operator.schema().fields().len())
        .map(|index| select(&repaired, if index < left_before { index } else { index + shift }));
    let kept: Vec<_> = kept.collect();
    Ok(Transformed::yes(Arc::new(ProjectionExec::try_new(kept, repaired)?)))
}

enum Place {
    AsPlanned,
    BelowProjection,
    Lost,
}

/// Finds the column that the filter knows as `field`, and expects at `index` of `input`.
fn locate(input: &Plan, index: usize, field: &Field) -> Place {
    let has_it = |plan: &Plan| {
        let found = plan.schema().fields().get(index).cloned();
        found.is_some_and(|it| it.name() == field.name() && it.data_type() == field.data_type())
    };
    let Some(projection) = projection_of(input).filter(|it| has_it(it.input())) else {
        return if has_it(input) { Place::AsPlanned } else { Place::Lost };
    };
    let source = projection.expr().get(index).and_then(|it| it.expr.downcast_ref::<Column>());
    match source.map(Column::index) {
        Some(source) if source == index => Place::AsPlanned,
        // Two columns fit. A projection that the query asked for would have gone into a leaf.
        _ if has_it(input) && !projection.input().children().is_empty() => Place::Lost,
        // Only projections of plain columns are pushed through a join.
        None if has_it(input) => Place::AsPlanned,
        _ => Place::BelowProjection,
    }
}

/// The projection that gives a join's input its columns.
fn projection_of(input: &Plan) -> Option<&ProjectionExec> {
    match input.downcast_ref::<SortExec>() {
        Some(sort) => projection_of(sort.input()),
        None => input.downcast_ref(),
    }
}

/// Makes the [projection](projection_of) of `input` pass on one more of its own input's columns.
fn append_column(input: &Plan, index: usize) -> Result<Plan> {
    let below = input.children()[0];
    let Some(projection) = input.downcast_ref::<ProjectionExec>() else {
        return replace_children_if_necessary(input.clone(), vec![append_column(below, index)?]);
    };
    let columns = projection.expr().iter().cloned().chain([select(below, index)]);
    Ok(Arc::new(ProjectionExec::try_new(columns, Arc::clone(below))?))
}

fn select(plan: &Plan, index: usize) -> ProjectionExpr {
    let name = plan.schema().field(index).name().clone();
    ProjectionExpr::new(Arc::new(Column::new(&name, index)), name)
}
