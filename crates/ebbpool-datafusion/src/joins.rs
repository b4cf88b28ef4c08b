//! Planning sort-merge joins only where they give the rows of a hash join.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, lit};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode, SortMergeJoinExec};

use crate::shape::has_float;
use crate::version;

/// Keeps a session from planning the sort-merge joins that DataFusion gets wrong.
///
/// [`Budget::session`](crate::Budget::session) and [`Budget::run`](crate::Budget::run) do this. It
/// is for a session whose plans run elsewhere, such as that of a Ballista scheduler.
#[must_use]
pub fn guard_joins(mut session: SessionStateBuilder) -> SessionStateBuilder {
    let PhysicalOptimizer { rules } = session.physical_optimizers().get_or_insert_default();
    *rules = rules.drain(..).map(version::guard_rule).collect();
    // Before the rules that add the sorts and repartitions that each kind of join needs.
    rules.insert(0, Arc::new(MergeableKeys));
    session
}

/// Gives each sort-merge join keys that it sorts and compares alike, or makes it a hash join.
#[derive(Debug)]
struct MergeableKeys;

impl PhysicalOptimizerRule for MergeableKeys {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan.transform_up(|operator| match operator.downcast_ref() {
            Some(join) => {
                Ok(replace(join)?.map_or(Transformed::no(operator.clone()), Transformed::yes))
            }
            None => Ok(Transformed::no(operator)),
        })
        .data()
    }

    fn name(&self) -> &str {
        "MergeableKeys"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// A sort puts -0.0 before 0.0, and the join takes them to be equal. What follows such a key is
/// then out of order, and matches are missed.
fn replace(join: &SortMergeJoinExec) -> Result<Option<Arc<dyn ExecutionPlan>>> {
    let mut keys = join.on().to_vec();
    let is_compound = keys.len() > 1;
    for (left, right) in &mut keys {
        let kind = left.data_type(&join.left().schema())?;
        if kind.is_floating() && is_compound {
            // Adding 0.0 turns -0.0 into 0.0, and changes nothing else.
            let zero = lit(ScalarValue::new_zero(&kind)?);
            for key in [left, right] {
                *key = Arc::new(BinaryExpr::new(key.clone(), Operator::Plus, zero.clone()));
            }
        } else if (has_float(&kind) && !kind.is_floating())
            || !version::can_merge_on(&kind, join.join_type())
        {
            return hash_join(join).map(Some);
        }
    }
    if keys == join.on() {
        return Ok(None);
    }
    Ok(Some(Arc::new(SortMergeJoinExec::try_new(
        Arc::clone(join.left()),
        Arc::clone(join.right()),
        keys,
        join.filter().clone(),
        join.join_type(),
        join.sort_options().to_vec(),
        join.null_equality(),
    )?)))
}

fn hash_join(join: &SortMergeJoinExec) -> Result<Arc<dyn ExecutionPlan>> {
    Ok(Arc::new(HashJoinExec::try_new(
        Arc::clone(join.left()),
        Arc::clone(join.right()),
        join.on().to_vec(),
        join.filter().clone(),
        &join.join_type(),
        None,
        PartitionMode::Auto,
        join.null_equality(),
        false,
    )?))
}
