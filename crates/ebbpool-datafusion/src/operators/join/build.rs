//! Collecting the build side: in memory while it fits, and then bucket by bucket on disk.

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::JoinSide;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use ebbpool::SpillRequests;

use super::stock::Join;
use crate::operators::buckets::{Buckets, FIRST_DIVISION};
use crate::operators::memory::{Buffer, Memory};
use crate::operators::rows::{Rows, compact, slices};
use crate::operators::work::Work;

pub(super) struct Build {
    join: Join,
    schema: SchemaRef,
    /// The rows of the buckets that are kept.
    rows: Rows,
    pub(super) buckets: Buckets,
    /// Whether some buckets may stay in memory when others have gone to disk.
    keeps_some: bool,
}

impl Build {
    pub(super) async fn collect(
        work: &Work,
        join: &Join,
        input: SendableRecordBatchStream,
        keeps_some: bool,
        (memory, requests): (&mut Memory, &mut SpillRequests),
    ) -> Result<Self> {
        let (schema, keys) = (input.schema(), join.keys(JoinSide::Left));
        let mut buckets = Buckets::new(work, memory, schema.clone(), keys, FIRST_DIVISION);
        buckets.kept = buckets.count();
        let rows = Rows::new(memory.floor() / 2);
        let mut build = Self { join: join.clone(), schema, rows, buckets, keeps_some };
        memory.fill(&mut build, input, requests).await?;
        Ok(build)
    }

    pub(super) fn has_spilled(&self) -> bool {
        self.buckets.kept < self.buckets.count()
    }

    /// The rows in memory, as the one batch that DataFusion's join uses without a copy.
    pub(super) fn take_kept(&mut self) -> Result<RecordBatch> {
        self.rows.concat(&self.schema)
    }

    /// Sends the rows that [`take_kept`](Self::take_kept) returned to disk after all.
    pub(super) async fn give_up(&mut self, kept: RecordBatch, batch_rows: usize) -> Result<()> {
        self.buckets.kept = 0;
        self.push_all(slices(kept, batch_rows)).await
    }
}

impl Buffer for Build {
    fn push(&mut self, batch: RecordBatch) -> Result<()> {
        if !self.has_spilled() {
            self.rows.push(batch)?;
        } else if let Some(kept) = self.buckets.divide(&batch)? {
            self.rows.push(compact(&kept)?)?;
        }
        Ok(())
    }

    fn bytes(&self) -> u64 {
        let queue = if self.has_spilled() { self.buckets.queue_bytes } else { 0 };
        self.rows.bytes() + self.join.table_bytes(self.rows.count()) + queue
    }

    async fn spill(&mut self) -> Result<()> {
        self.buckets.kept = if self.keeps_some { self.buckets.kept / 2 } else { 0 };
        let rows = self.rows.take();
        self.push_all(rows).await
    }
}
