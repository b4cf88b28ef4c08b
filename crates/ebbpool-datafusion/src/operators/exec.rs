//! The node that stands in a plan for one of DataFusion's operators.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput, SpillMetrics,
};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PhysicalExpr,
    PlanProperties, replace_children_if_necessary,
};
use futures::StreamExt;

use super::aggregate::aggregate;
use super::feed::stream_of;
use super::frames::frames;
use super::join::Executions;
use super::rows::batch_of;
use super::sort::sort;
use super::window::window;
use super::work::Work;

#[derive(Debug, Clone, Copy)]
pub(super) enum Kind {
    Join { keeps_order: bool },
    Sort,
    Aggregate,
    Window,
    Frames,
}

pub(super) struct SpillingExec {
    /// DataFusion's operator. It says what is to be done, and its inputs are this one's.
    stock: Arc<dyn ExecutionPlan>,
    kind: Kind,
    joins: Executions,
    metrics: ExecutionPlanMetricsSet,
}

/// The operator that `operator` stands in for, or itself.
pub(crate) fn planned(operator: &Arc<dyn ExecutionPlan>) -> &Arc<dyn ExecutionPlan> {
    operator.downcast_ref::<SpillingExec>().map_or(operator, |spilling| &spilling.stock)
}

impl SpillingExec {
    pub(super) fn wrap(stock: Arc<dyn ExecutionPlan>, kind: Kind) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { stock, kind, joins: Executions::default(), metrics: Default::default() })
    }

    fn batches(&self, work: Work) -> Result<SendableRecordBatchStream> {
        let input = self.stock.children().pop().expect("each of these operators has an input");
        let input = input.execute(work.partition, Arc::clone(&work.context))?;
        let mismatch = "the rule chose the kind by the operator";
        Ok(match self.kind {
            Kind::Join { keeps_order } => self.joins.join(work, &self.stock, keeps_order, input)?,
            Kind::Sort => sort(
                work,
                input,
                self.stock.downcast_ref::<SortExec>().expect(mismatch).expr().clone(),
            ),
            Kind::Aggregate => aggregate(work, input, &self.stock)?,
            Kind::Frames => frames(&work, input, &self.stock)?,
            Kind::Window => window(work, input, self.stock.downcast_ref().expect(mismatch)),
        })
    }
}

impl ExecutionPlan for SpillingExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.stock.properties()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        self.stock.maintains_input_order()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.stock.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.stock.apply_expressions(visit)
    }

    fn dynamic_expressions_produced(&self) -> Vec<Arc<dyn PhysicalExpr>> {
        self.stock.dynamic_expressions_produced()
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::wrap(replace_children_if_necessary(Arc::clone(&self.stock), children)?, self.kind))
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::wrap(Arc::clone(&self.stock).reset_state()?, self.kind))
    }

    fn execute(&self, part: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let place = (part, self.stock.output_partitioning().partition_count());
        let batches =
            self.batches(Work::new(place, context, SpillMetrics::new(&self.metrics, part))?)?;
        let (schema, output) = (self.schema(), BaselineMetrics::new(&self.metrics, part));
        // What works on a part of the rows may know of fewer nulls than the planned operator.
        let batches = batches.map(move |batch| {
            let (_, columns, rows) = batch?.into_parts();
            Ok(batch_of(&schema, columns, rows)?.record_output(&output))
        });
        Ok(stream_of(&self.schema(), batches))
    }

    /// Its own counts of what it has put out and spilled, and the others of DataFusion's join.
    fn metrics(&self) -> Option<MetricsSet> {
        let mut all = self.metrics.clone_inner();
        let stock = self.joins.metrics();
        let others = stock.iter().filter(|metric| !metric.value().name().starts_with("output_"));
        others.for_each(|metric| all.push(Arc::clone(metric)));
        Some(all)
    }
}

impl DisplayAs for SpillingExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            f.write_str("Spilling")?;
        }
        self.stock.fmt_as(format, f)
    }
}

impl fmt::Debug for SpillingExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SpillingExec").field(&self.stock).finish()
    }
}
