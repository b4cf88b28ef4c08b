//! What one partition of an operator works with.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::memory_pool::UnboundedMemoryPool;
use datafusion::execution::{SendableRecordBatchStream, TaskContext, async_try_stream};
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::SpillMetrics;

use super::disk::Writer;
use super::feed::{Output, stream_of};
use super::memory::{Grant, Memory};
use crate::context::with_pool;

#[derive(Clone)]
pub(super) struct Work {
    pub(super) partition: usize,
    partitions: usize,
    /// For the operator's inputs.
    pub(super) context: Arc<TaskContext>,
    /// For DataFusion's operators that work on rows which we have reserved for.
    pub(super) uncharged: Arc<TaskContext>,
    grant: Arc<Grant>,
    metrics: SpillMetrics,
}

impl Work {
    pub(super) fn new(
        (partition, partitions): (usize, usize),
        context: Arc<TaskContext>,
        metrics: SpillMetrics,
    ) -> Result<Self> {
        let grant = context.session_config().get_extension().ok_or_else(|| {
            internal_datafusion_err!("an admitted plan has to be executed in its own context")
        })?;
        let uncharged = with_pool(&context, Arc::new(UnboundedMemoryPool::default()));
        Ok(Self { partition, partitions, context, uncharged, grant, metrics })
    }

    pub(super) fn memory(&self, operator: &str) -> Memory {
        Memory::new(&self.grant, &format!("{operator}[{}]", self.partition), self.partitions)
    }

    /// Memory for what all partitions use together, or one in the place of all.
    pub(super) fn shared_memory(&self, operator: &str) -> Memory {
        Memory::new(&self.grant, operator, 1)
    }

    pub(super) fn batch_rows(&self) -> usize {
        self.context.session_config().batch_size()
    }

    pub(super) fn read_bytes(&self) -> u64 {
        self.grant.share.read_bytes()
    }

    pub(super) fn can_spill(&self) -> bool {
        self.context.runtime_env().disk_manager.tmp_files_enabled()
    }

    pub(super) fn writer(&self, schema: &SchemaRef) -> Writer {
        let (runtime, schema) = (self.context.runtime_env(), Arc::clone(schema));
        let manager = SpillManager::new(runtime, self.metrics.clone(), schema);
        Writer::new(
            manager.with_compression_type(self.context.session_config().spill_compression()),
        )
    }

    /// The rows that `operator` puts out.
    pub(super) fn stream<F: Future<Output = Result<()>> + Send + 'static>(
        self,
        schema: &SchemaRef,
        operator: impl FnOnce(Self, Output) -> F + Send + 'static,
    ) -> SendableRecordBatchStream {
        stream_of(schema, async_try_stream(move |out| operator(self, out)))
    }
}
