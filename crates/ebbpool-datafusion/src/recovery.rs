//! What to change after a query has run out of memory, and when not to try again at all.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::config::{ConfigNonZeroUsize, ConfigOptions};
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;

use crate::shape::Shape;

/// Each step down divides the batch size by this, until it reaches the smallest.
const BATCH_DIVISOR: usize = 4;
const SMALLEST_BATCH_ROWS: usize = 128;
/// DataFusion plans a sort-merge join only for more than one partition.
const FEWEST_PARTITIONS: usize = 2;

/// Whether running `plan` twice could be told from running it once.
pub(crate) fn has_side_effects(plan: &LogicalPlan) -> Result<bool> {
    let stop_if = |found| if found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue };
    let walk = plan.apply_with_subqueries(|node| match node {
        // An extension may do anything, and so may a volatile function.
        LogicalPlan::Dml(_)
        | LogicalPlan::Ddl(_)
        | LogicalPlan::Copy(_)
        | LogicalPlan::Statement(_)
        | LogicalPlan::Extension(_) => Ok(TreeNodeRecursion::Stop),
        _ => node.apply_expressions(|e| e.exists(|e| Ok(e.is_volatile_node())).map(stop_if)),
    })?;
    Ok(walk == TreeNodeRecursion::Stop)
}

/// Takes one step towards a plan that needs less memory, or returns `false` if none is left.
pub(crate) fn economise(options: &mut ConfigOptions, failed: &Shape) -> bool {
    let ConfigOptions { optimizer, execution, .. } = options;
    // A hash join cannot spill; a sort-merge join can.
    if failed.has_hash_join && optimizer.prefer_hash_join {
        optimizer.prefer_hash_join = false;
        optimizer.repartition_joins = true;
        execution.target_partitions = execution.target_partitions.max(FEWEST_PARTITIONS);
        return true;
    }
    let rows = execution.batch_size.get();
    if rows <= SMALLEST_BATCH_ROWS {
        return false;
    }
    execution.batch_size =
        ConfigNonZeroUsize::try_new((rows / BATCH_DIVISOR).max(SMALLEST_BATCH_ROWS))
            .expect("the smallest batch has rows");
    if execution.target_partitions > FEWEST_PARTITIONS {
        execution.target_partitions = (execution.target_partitions / 2).max(FEWEST_PARTITIONS);
    }
    true
}
