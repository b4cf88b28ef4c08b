//! DataFusion 56, which needs none of the workarounds. `v55` says what each item is for.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::JoinType;
use datafusion::config::ConfigOptions;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SpillFile;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::Expr;
use datafusion::object_store::{Attributes, GetResult, GetResultPayload, ObjectMeta};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder};

type Rule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

pub(crate) fn guard_rule(rule: Rule) -> Rule {
    rule
}

pub(crate) fn can_merge_on(_: &DataType, _: JoinType) -> bool {
    true
}

pub(crate) fn repair_joins(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    Ok(plan)
}

pub(crate) fn guard_plan(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    Ok(plan)
}

pub(crate) fn guard_options(_: &mut ConfigOptions) {}

pub(crate) fn guard_spill_file(file: Arc<dyn SpillFile>, _: &str) -> Arc<dyn SpillFile> {
    file
}

pub(crate) fn refusal_for(_: &MemoryConsumer, error: DataFusionError) -> DataFusionError {
    error
}

pub(crate) fn hidden_refusal(_: &DataFusionError) -> Option<&DataFusionError> {
    None
}

pub(crate) fn is_volatile(expression: &Expr) -> bool {
    expression.is_volatile_node()
}

#[derive(Default)]
pub(crate) struct SpillTurns {}

impl SpillTurns {
    pub(crate) fn may_refuse(&self, _: &MemoryConsumer) -> bool {
        true
    }

    pub(crate) fn forget(&self, _: &MemoryConsumer) {}
}

pub(crate) fn copy_not_in(from: &HashJoinExec, to: HashJoinExecBuilder) -> HashJoinExecBuilder {
    to.with_null_aware(from.null_aware).with_null_aware_value_keys(from.null_aware_value_keys)
}

pub(crate) fn get_result(
    payload: GetResultPayload,
    meta: ObjectMeta,
    range: Range<u64>,
    attributes: Attributes,
) -> GetResult {
    GetResult { payload, meta, range, attributes, extensions: Default::default() }
}
