//! Workarounds for DataFusion 55. The numbers are those of its tracker.

mod aggregate;
mod barrier;
mod nested_loop;
mod repair;
mod repartition;
mod sort_merge;

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::tree_node::{TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Volatility, WindowFunctionDefinition};
use datafusion::object_store::{Attributes, GetResult, GetResultPayload, ObjectMeta};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder};

pub(crate) use self::barrier::hidden_refusal;
pub(crate) use self::nested_loop::refusal_for;
pub(crate) use self::repair::repair_joins;
pub(crate) use self::repartition::{SpillTurns, guard_spill_file};
pub(crate) use self::sort_merge::{can_merge_on, guard_rule};

/// Changes the operators of a finished plan that would fail or give wrong rows.
pub(crate) fn guard_plan(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    plan.transform_up(|operator| {
        nested_loop::prevent_fallback(operator)?
            .transform_data(sort_merge::normalise_filter)?
            .transform_data(aggregate::drop_soft_limit)?
            .transform_data(aggregate::sort_grouping_sets)
    })
    .data()
}

/// Overrides the settings under which a plan that spills would hang or give wrong rows.
pub(crate) fn guard_options(options: &mut ConfigOptions) {
    repartition::close_each_file(options);
    aggregate::use_newer_streams(options);
}

/// Whether this node, its arguments aside, calls a volatile function. `is_volatile_node` knows only
/// scalar ones.
pub(crate) fn is_volatile(expression: &Expr) -> bool {
    let signature = match expression {
        Expr::AggregateFunction(call) => call.func.signature(),
        Expr::WindowFunction(call) => match &call.fun {
            WindowFunctionDefinition::AggregateUDF(function) => function.signature(),
            WindowFunctionDefinition::WindowUDF(function) => function.signature(),
        },
        Expr::HigherOrderFunction(call) => {
            return call.func.signature().volatility == Volatility::Volatile;
        }
        _ => return expression.is_volatile_node(),
    };
    signature.volatility == Volatility::Volatile
}

/// Makes `to` a `not in` like `from`, if that is one.
pub(crate) fn copy_not_in(from: &HashJoinExec, to: HashJoinExecBuilder) -> HashJoinExecBuilder {
    to.with_null_aware(from.null_aware)
}

/// A response, whose fields depend on the version of `object_store`.
pub(crate) fn get_result(
    payload: GetResultPayload,
    meta: ObjectMeta,
    range: Range<u64>,
    attributes: Attributes,
) -> GetResult {
    GetResult { payload, meta, range, attributes }
}
