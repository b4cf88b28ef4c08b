//! The join as it was planned, with its dynamic filter, for build sides that are whole in memory.

use std::any::Any;
use std::sync::Arc;

use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::JoinSide;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_expr::expressions::{DynamicFilterPhysicalExpr, lit};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{ExecutionPlan, replace_children_if_necessary};
use ebbpool_sync::Mutex;

use super::stock::Join;
use crate::operators::feed::{FeedExec, replay};
use crate::operators::work::Work;

/// One of these serves all partitions, since they fill in the dynamic filter together.
pub(super) struct WholeJoin {
    stock: Arc<dyn ExecutionPlan>,
    inputs: [Arc<FeedExec>; 2],
    collects_left: bool,
    metrics: Arc<Mutex<MetricsSet>>,
}

impl WholeJoin {
    pub(super) fn new(join: &Join, metrics: Arc<Mutex<MetricsSet>>) -> Result<Self> {
        let inputs = [JoinSide::Left, JoinSide::Right].map(|side| FeedExec::like(join.input(side)));
        let feeds = inputs.iter().map(|feed| Arc::clone(feed) as _).collect();
        let stock = replace_children_if_necessary(Arc::clone(&join.planned), feeds)?;
        Ok(Self { stock, inputs, collects_left: join.collects_left(), metrics })
    }

    pub(super) fn run(
        &self,
        work: &Work,
        build: RecordBatch,
        probe: SendableRecordBatchStream,
    ) -> Result<SendableRecordBatchStream> {
        let [left, right] = &self.inputs;
        let partition = if self.collects_left { 0 } else { work.partition };
        left.set(partition, replay(&left.schema(), vec![build]));
        right.set(work.partition, probe);
        let batches = self.stock.execute(work.partition, Arc::clone(&work.uncharged));
        *self.metrics.lock() = self.stock.metrics().unwrap_or_default();
        batches
    }

    /// Leaves this partition out. The others then do not wait for its part of the dynamic filter,
    /// which lets all of its rows pass.
    pub(super) fn skip(&self, work: &Work) -> Result<()> {
        let [left, right] = self.inputs.each_ref().map(|input| input.schema());
        self.run(work, RecordBatch::new_empty(left), replay(&right, Vec::new())).map(drop)
    }
}

impl Drop for WholeJoin {
    /// The filter may refer to the hash tables, and lives as long as the plan.
    fn drop(&mut self) {
        for filter in self.stock.dynamic_expressions_produced() {
            if let Some(filter) = (&*filter as &dyn Any).downcast_ref::<DynamicFilterPhysicalExpr>()
            {
                // A literal has no columns that could fail to be mapped.
                let _ = filter.update(lit(true));
                filter.mark_complete();
            }
        }
    }
}
