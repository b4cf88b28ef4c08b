//! An operator that hides its input from the operators and rules above it.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
};
use futures::TryStreamExt;

/// Passes its input's rows on. Nothing is pushed down through it, and it [hides](hide) refusals.
#[derive(Debug)]
pub(super) struct BarrierExec {
    pub(super) input: Arc<dyn ExecutionPlan>,
    /// Set if it also hides the order that its input claims.
    unordered: Option<Arc<PlanProperties>>,
}

impl BarrierExec {
    pub(super) fn above(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { input, unordered: None })
    }

    pub(super) fn unordered(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        let nothing_known = EquivalenceProperties::new(input.schema());
        let properties =
            PlanProperties::clone(input.properties()).with_eq_properties(nothing_known);
        Arc::new(Self { input, unordered: Some(Arc::new(properties)) })
    }
}

impl ExecutionPlan for BarrierExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.unordered.as_ref().unwrap_or_else(|| self.input.properties())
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
        let input = children.swap_remove(0);
        Ok(if self.unordered.is_some() { Self::unordered(input) } else { Self::above(input) })
    }

    fn execute(&self, part: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = self.input.execute(part, context)?.map_err(hide);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

impl DisplayAs for BarrierExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Keeps a refusal's message, but stops `find_root` from finding its kind.
pub(super) fn hide(error: DataFusionError) -> DataFusionError {
    match error.find_root() {
        DataFusionError::ResourcesExhausted(message) => {
            let root = DataFusionError::ResourcesExhausted(message.clone());
            DataFusionError::External(Box::new(Hidden(root)))
        }
        _ => error,
    }
}

/// The `ResourcesExhausted` that `error` hides, if any.
pub(crate) fn hidden_refusal(error: &DataFusionError) -> Option<&DataFusionError> {
    let DataFusionError::External(external) = error.find_root() else { return None };
    external.downcast_ref().map(|Hidden(refusal)| refusal)
}

#[derive(Debug)]
struct Hidden(DataFusionError);

impl fmt::Display for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Hidden {}
