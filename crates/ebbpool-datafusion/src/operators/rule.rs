//! Putting the operators of this module in the place of DataFusion's.

use std::sync::Arc;

use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, replace_children_if_necessary,
};

use super::aggregate::{has_reversed_states, keeps_all_groups};
use super::estimate::{is_large_aggregate, is_large_sort};
use super::exec::{Kind, SpillingExec};
use super::frames::plain_types;
use super::join::is_join;
use super::order::{has_order, order_matters};

/// The last rule for a plan. It changes neither the partitions nor the order of any operator.
#[derive(Debug)]
pub(crate) struct Spilling {
    /// The most memory that the plan could have.
    pub(crate) limit: u64,
    pub(crate) has_disk: bool,
}

impl PhysicalOptimizerRule for Spilling {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.rewrite(plan, true)
    }

    fn name(&self) -> &str {
        "Spilling"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

impl Spilling {
    fn rewrite(
        &self,
        operator: Arc<dyn ExecutionPlan>,
        is_order_used: bool,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let inputs = operator.children().into_iter().enumerate().map(|(index, input)| {
            self.rewrite(Arc::clone(input), order_matters(&operator, index, is_order_used))
        });
        let inputs = inputs.collect::<Result<_>>()?;
        let kind = self.kind(&operator, is_order_used)?;
        let operator = replace_children_if_necessary(operator, inputs)?;
        let Some(kind) = kind else { return Ok(operator) };
        let Some(rows) = operator.fetch() else { return Ok(SpillingExec::wrap(operator, kind)) };

        let unlimited = match operator.downcast_ref::<SortExec>() {
            Some(sort) => Arc::new(
                SortExec::new(sort.expr().clone(), Arc::clone(sort.input()))
                    .with_preserve_partitioning(sort.preserve_partitioning()),
            ),
            None => operator.with_fetch(None).unwrap_or(operator),
        };
        Ok(Arc::new(LocalLimitExec::new(SpillingExec::wrap(unlimited, kind), rows)))
    }

    fn kind(&self, operator: &Arc<dyn ExecutionPlan>, is_order_used: bool) -> Result<Option<Kind>> {
        Ok(if operator.is::<WindowAggExec>() {
            Some(Kind::Window)
        } else if let Some(window) = operator.downcast_ref() {
            plain_types(window).map(|_| Kind::Frames)
        } else if !self.has_disk
            || operator.children().iter().any(|it| it.boundedness().is_unbounded())
        {
            None
        } else if let Some(sort) = operator.downcast_ref::<SortExec>() {
            let order = sort.input().equivalence_properties();
            let is_sorted = order.ordering_satisfy(sort.expr().clone())?;
            (!is_sorted && is_large_sort(sort, self.limit)).then_some(Kind::Sort)
        } else if let Some(aggregate) = operator.downcast_ref::<AggregateExec>() {
            let is_large = keeps_all_groups(aggregate) && is_large_aggregate(aggregate, self.limit);
            (is_large || has_reversed_states(aggregate)).then_some(Kind::Aggregate)
        } else if is_join(operator) {
            let hash_join = operator.downcast_ref::<HashJoinExec>();
            let is_ordered = hash_join
                .is_some_and(|join| operator.maintains_input_order()[1] && has_order(join.right()));
            Some(Kind::Join { keeps_order: is_ordered && is_order_used })
        } else {
            None
        })
    }
}
