//! Giving streams of our own to DataFusion's operators.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::internal_datafusion_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext, TryEmitter};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
};
use ebbpool_sync::Mutex;
use foldhash::HashMap;
use futures::{Stream, TryStreamExt, stream};

/// Where an operator puts its rows.
pub(super) type Output = TryEmitter<RecordBatch, DataFusionError>;

pub(super) fn stream_of(
    schema: &SchemaRef,
    batches: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
) -> SendableRecordBatchStream {
    Box::pin(RecordBatchStreamAdapter::new(Arc::clone(schema), batches))
}

pub(super) fn replay(schema: &SchemaRef, batches: Vec<RecordBatch>) -> SendableRecordBatchStream {
    stream_of(schema, stream::iter(batches.into_iter().map(Ok)))
}

pub(super) async fn forward(
    mut batches: SendableRecordBatchStream,
    out: &mut Output,
) -> Result<()> {
    while let Some(batch) = batches.try_next().await? {
        out.emit(batch).await;
    }
    Ok(())
}

/// An input whose partitions are streams that have been handed to it.
pub(super) struct FeedExec {
    /// The input that it stands in for. A join looks in there for the reader of its dynamic filter.
    original: Arc<dyn ExecutionPlan>,
    streams: Mutex<HashMap<usize, SendableRecordBatchStream>>,
}

impl FeedExec {
    pub(super) fn like(original: &Arc<dyn ExecutionPlan>) -> Arc<Self> {
        Arc::new(Self { original: Arc::clone(original), streams: Mutex::default() })
    }

    /// One partition, of which nothing is known but its schema.
    pub(super) fn of(batches: SendableRecordBatchStream) -> Arc<dyn ExecutionPlan> {
        let feed = Self::like(&(Arc::new(EmptyExec::new(batches.schema())) as _));
        feed.set(0, batches);
        feed
    }

    pub(super) fn set(&self, partition: usize, batches: SendableRecordBatchStream) {
        self.streams.lock().insert(partition, batches);
    }
}

impl ExecutionPlan for FeedExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.original.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.original]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = self.streams.lock().remove(&partition);
        batches.ok_or_else(|| internal_datafusion_err!("partition {partition} has not been fed"))
    }
}

impl DisplayAs for FeedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for FeedExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
