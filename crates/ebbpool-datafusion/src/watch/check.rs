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

use super::backlog::Backlog;
use super::steps::Watch;
use super::stream::{Checked, Place, Reader};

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

/// Puts a check below each operator of `plan` that needs one. Its root stays the root. `limit` is
/// the most memory that the plan could have.
pub(crate) fn insert_checks(
    plan: Arc<dyn ExecutionPlan>,
    watch: &Arc<Watch>,
    batch_rows: usize,
    limit: u64,
) -> Result<Arc<dyn ExecutionPlan>> {
    Inserter { watch: Arc::downgrade(watch), batch_rows, limit, count: 0 }.below(plan, None)
}

/// Checks the batches of a plan's root.
pub(crate) fn check_batches(
    batches: SendableRecordBatchStream,
    watch: &Arc<Watch>,
) -> SendableRecordBatchStream {
    let place = Place { number: 0, reader: Reader::Outside, from: None };
    Box::pin(Checked::new(batches, Arc::clone(watch), place, 0))
}

struct Inserter {
    watch: Weak<Watch>,
    batch_rows: usize,
    limit: u64,
    /// The operators so far.
    count: usize,
}

impl Inserter {
    /// `backlog` is that of `operator`, if it is a repartition.
    fn below(
        &mut self,
        operator: Arc<dyn ExecutionPlan>,
        backlog: Option<Arc<Backlog>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let reader = backlog.map_or_else(|| Reader::of(&operator), Reader::Repartition);
        let inputs = operator.children().into_iter().map(|input| {
            self.count += 1;
            let backlog = |it| Arc::new(Backlog::new(it, self.batch_rows, self.limit));
            let (from, reader) = (input.downcast_ref().map(backlog), reader.clone());
            let place = Place { number: self.count, reader, from };
            let input = self.below(Arc::clone(input), place.from.clone())?;
            if matches!(place.reader, Reader::Operator) && PASSING.contains(&input.name()) {
                return Ok(input);
            }
            Ok(Arc::new(MemoryCheckExec { input, watch: self.watch.clone(), place }) as _)
        });
        let inputs = inputs.collect::<Result<_>>()?;
        replace_children_if_necessary(operator, inputs)
    }
}

#[derive(Debug, Clone)]
struct MemoryCheckExec {
    input: Arc<dyn ExecutionPlan>,
    /// Weak, since a plan may be kept for its metrics, and its task should end with its streams.
    watch: Weak<Watch>,
    place: Place,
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
        Ok(Box::pin(Checked::new(batches, watch, self.place.clone(), part)))
    }
}

impl DisplayAs for MemoryCheckExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
