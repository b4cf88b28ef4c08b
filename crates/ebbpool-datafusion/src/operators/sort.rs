//! A sort that sizes its runs and its merges to the memory that it is granted.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::streaming_merge::StreamingMergeBuilder;
use futures::{StreamExt, TryStreamExt};
use tokio::task::yield_now;

use super::disk::Spilled;
use super::feed::{FeedExec, Output, forward, replay, stream_of};
use super::memory::{Buffer, Memory};
use super::rows::{Rows, compact, slices};
use super::work::Work;

/// Sorting encodes the keys of each row, which takes this much more than a copy of them.
const KEY_BYTES: u64 = 12;
/// A run is written in batches of this part of the allowance, so that many can be merged at once.
const BATCH_PART: u64 = 128;
const FEWEST_BATCH_ROWS: usize = 16;
/// For each run a merge holds the batch that it reads, its keys and the one before.
const BATCHES_PER_RUN: u64 = 3;

pub(super) fn sort(
    work: Work,
    input: SendableRecordBatchStream,
    order: LexOrdering,
) -> SendableRecordBatchStream {
    let sorted = work.stream(&input.schema(), async move |work, mut out| {
        let mut memory = work.memory("Sort");
        let (rows, schema) = (Rows::new(memory.floor() / 2), input.schema());
        let batch_bytes = memory.allowance() / BATCH_PART;
        let key_columns = order.iter().flat_map(|key| collect_columns(&key.expr));
        let key_columns = key_columns.map(|column| column.index()).collect();
        let (keys, runs) = Default::default();
        let mut sorter = Sorter { work, schema, order, rows, key_columns, keys, runs, batch_bytes };
        let mut requests = memory.requests();
        memory.fill(&mut sorter, input, &mut requests).await?;
        drop(requests);
        sorter.finish(memory, &mut out).await
    });
    // A sorted batch has rows from all over the input, and would keep the strings of all of it.
    stream_of(&sorted.schema(), sorted.map(|batch| compact(&batch?)))
}

struct Sorter {
    work: Work,
    schema: SchemaRef,
    order: LexOrdering,
    rows: Rows,
    /// The columns that the keys are made of, and what those take in `rows`.
    key_columns: Vec<usize>,
    keys: RecordBatchMemoryCounter,
    runs: VecDeque<Spilled>,
    batch_bytes: u64,
}

impl Buffer for Sorter {
    fn push(&mut self, batch: RecordBatch) -> Result<()> {
        self.keys.count_batch(&self.rows.push(batch)?.project(&self.key_columns)?);
        Ok(())
    }

    fn bytes(&self) -> u64 {
        self.rows.bytes() + self.keys.memory_usage() as u64 + KEY_BYTES * self.rows.count() as u64
    }

    async fn spill(&mut self) -> Result<()> {
        let size = (self.rows.count(), self.rows.bytes());
        let sorted = self.sort_in_memory()?;
        self.write_run(sorted, size).await
    }
}

impl Sorter {
    async fn finish(mut self, mut memory: Memory, out: &mut Output) -> Result<()> {
        if self.runs.is_empty() {
            return forward(self.sort_in_memory()?, out).await;
        }
        self.spill().await?;
        loop {
            let count = self.reserve_merge(&mut memory).await?;
            if count == self.runs.len() {
                return forward(self.merge(count)?, out).await;
            }
            // No more than it takes for the rest to be merged at once.
            let count = count.min(self.runs.len() - count + 1);
            let sizes = self.runs.iter().take(count).map(|run| (run.rows, run.bytes));
            let size = sizes.fold((0, 0), |sum, run| (sum.0 + run.0, sum.1 + run.1));
            let merged = self.merge(count)?;
            self.write_run(merged, size).await?;
        }
    }

    fn sort_in_memory(&mut self) -> Result<SendableRecordBatchStream> {
        self.keys = RecordBatchMemoryCounter::new();
        let rows = FeedExec::of(replay(&self.schema, self.rows.take()));
        SortExec::new(self.order.clone(), rows).execute(0, Arc::clone(&self.work.uncharged))
    }

    async fn write_run(
        &mut self,
        mut sorted: SendableRecordBatchStream,
        (rows, bytes): (usize, u64),
    ) -> Result<()> {
        let row_bytes = (bytes / rows.max(1) as u64).max(1);
        let batch_rows = ((self.batch_bytes / row_bytes) as usize).max(FEWEST_BATCH_ROWS);
        let mut run = self.work.writer(&self.schema);
        while let Some(batch) = sorted.try_next().await? {
            slices(batch, batch_rows).try_for_each(|slice| run.write(&slice))?;
            yield_now().await;
        }
        self.runs.extend(Some(run.finish()?).filter(|run| run.rows > 0));
        Ok(())
    }

    /// Reserves for as many of the first runs as can be merged at once, and returns their number.
    async fn reserve_merge(&mut self, memory: &mut Memory) -> Result<usize> {
        let (mut count, read_bytes) = (self.runs.len(), self.work.read_bytes());
        loop {
            let each =
                |run: &Spilled| BATCHES_PER_RUN * run.batch_bytes + read_bytes.min(run.bytes);
            let bytes = self.runs.iter().take(count).map(each).sum();
            if bytes <= memory.allowance().max(memory.size()) && memory.resize(bytes).await? {
                return Ok(count);
            }
            if count <= 2 {
                memory.force(bytes);
                return Ok(count);
            }
            count -= count.div_ceil(8);
        }
    }

    fn merge(&mut self, count: usize) -> Result<SendableRecordBatchStream> {
        StreamingMergeBuilder::new()
            .with_streams(self.runs.drain(..count).map(|run| run.read()).collect())
            .with_schema(Arc::clone(&self.schema))
            .with_expressions(&self.order)
            .with_metrics(BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0))
            .with_batch_size(self.work.batch_rows())
            .with_reservation(
                MemoryConsumer::new("merge").register(self.work.uncharged.memory_pool()),
            )
            .build()
    }
}
