//! Putting checks between the operators of a plan.

use std::fmt;
use std::sync::{Arc, Weak};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
    replace_children_if_necessary,
};

use super::steps::Watch;
use super::stream::{Checked, Reader};

/// These hand each batch on as it comes, so the check below them is enough.
const PASSING: [&str; 7] = [
    "BarrierExec",
    "CooperativeExec",
    "FilterExec",
    "GlobalLimitExec",
    "LocalLimitExec",
    "ProjectionExec",
    "UnionExec",
];

/// Puts a check below each operator of `plan` that needs one. Its root stays the root.
pub(crate) fn insert_checks(
    plan: Arc<dyn ExecutionPlan>,
    watch: &Arc<Watch>,
) -> Result<Arc<dyn ExecutionPlan>> {
    insert_below(plan, &Arc::downgrade(watch), &mut 0)
}

/// Checks the batches of a plan's root.
pub(crate) fn check_batches(
    batches: SendableRecordBatchStream,
    watch: &Arc<Watch>,
) -> SendableRecordBatchStream {
    Box::pin(Checked::new(batches, Arc::clone(watch), (0, 0), Reader::Outside))
}

/// `number` is that of `operator`, and is left at that of the last operator below it.
fn insert_below(
    operator: Arc<dyn ExecutionPlan>,
    watch: &Weak<Watch>,
    number: &mut usize,
) -> Result<Arc<dyn ExecutionPlan>> {
    let reader = Reader::of(&operator);
    let inputs = operator.children().into_iter().map(|input| {
        *number += 1;
        let (own, input) = (*number, insert_below(Arc::clone(input), watch, number)?);
        if matches!(reader, Reader::Operator) && PASSING.contains(&input.name()) {
            return Ok(input);
        }
        Ok(Arc::new(MemoryCheckExec { input, watch: watch.clone(), number: own, reader }) as _)
    });
    let inputs = inputs.collect::<Result<_>>()?;
    replace_children_if_necessary(operator, inputs)
}

#[derive(Debug, Clone)]
struct MemoryCheckExec {
    input: Arc<dyn ExecutionPlan>,
    /// Weak, since a plan may be kept for its metrics, and its task should end with its streams.
    watch: Weak<Watch>,
    /// That of `input` in the plan.
    number: usize,
    reader: Reader,
}

impl ExecutionPlan for MemoryCheckExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: children.swap_remove(0), ..Self::clone(&self) }))
    }

    fn execute(&self, part: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = self.input.execute(part, context)?;
        let Some(watch) = self.watch.upgrade() else { return Ok(batches) };
        Ok(Box::pin(Checked::new(batches, watch, (self.number, part), self.reader)))
    }
}

impl DisplayAs for MemoryCheckExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
