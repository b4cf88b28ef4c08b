//! What to change after a query has run out of memory, and when not to try again at all.

use std::any::{Any, TypeId};

use datafusion::catalog::cte_worktable::CteWorkTable;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::config::{ConfigNonZeroUsize, ConfigOptions};
use datafusion::datasource::empty::EmptyTable;
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::{MemTable, source_as_provider};
use datafusion::error::Result;
use datafusion::functions_table::generate_series::GenerateSeriesTable;
use datafusion::logical_expr::{LogicalPlan, TableScan};

use crate::shape::Shape;
use crate::version::is_volatile;

/// The tables of DataFusion's own that a scan takes nothing from.
const REPEATABLE_TABLES: [TypeId; 5] = [
    TypeId::of::<CteWorkTable>(),
    TypeId::of::<EmptyTable>(),
    TypeId::of::<GenerateSeriesTable>(),
    TypeId::of::<ListingTable>(),
    TypeId::of::<MemTable>(),
];
/// Each step down divides the batch size by this, until it reaches the smallest.
const BATCH_DIVISOR: usize = 4;
const SMALLEST_BATCH_ROWS: usize = 128;
/// With one partition, DataFusion 55 plans some ordered aggregates wrongly.
const FEWEST_PARTITIONS: usize = 2;

/// Whether running `plan` twice is known to be as good as running it once. `declared` are more
/// types of table that can repeat a scan.
pub(super) fn is_repeatable(plan: &LogicalPlan, declared: &[TypeId]) -> Result<bool> {
    let stop_if = |found| if found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue };
    let walk = plan.apply_with_subqueries(|node| match node {
        // An extension may do anything, and so may a volatile function.
        LogicalPlan::Dml(_)
        | LogicalPlan::Ddl(_)
        | LogicalPlan::Copy(_)
        | LogicalPlan::Statement(_)
        | LogicalPlan::Extension(_) => Ok(TreeNodeRecursion::Stop),
        LogicalPlan::TableScan(scan) if !can_repeat(scan, declared)? => Ok(TreeNodeRecursion::Stop),
        _ => node.apply_expressions(|e| e.exists(|e| Ok(is_volatile(e))).map(stop_if)),
    })?;
    Ok(walk != TreeNodeRecursion::Stop)
}

fn can_repeat(scan: &TableScan, declared: &[TypeId]) -> Result<bool> {
    if let Some(view) = scan.source.get_logical_plan() {
        return is_repeatable(&view, declared);
    }
    let Ok(table) = source_as_provider(&scan.source) else { return Ok(false) };
    let kind = (&*table as &dyn Any).type_id();
    Ok(REPEATABLE_TABLES.contains(&kind) || declared.contains(&kind))
}

/// Takes one step towards a plan that needs less memory, or returns `false` if none is left.
pub(super) fn economise(options: &mut ConfigOptions, failed: &Shape) -> bool {
    let execution = &mut options.execution;
    let (rows, partitions) = (execution.batch_size.get(), execution.target_partitions);
    let smaller = (rows / BATCH_DIVISOR).max(SMALLEST_BATCH_ROWS).min(rows);
    execution.batch_size = ConfigNonZeroUsize::try_new(smaller).expect("a batch has rows");
    // Other partitions may put rows in another order.
    if !failed.depends_on_row_order {
        execution.target_partitions = (partitions / 2).max(FEWEST_PARTITIONS).min(partitions);
    }
    smaller < rows || execution.target_partitions < partitions
}
