//! Checking one partition of an operator between its batches.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::datasource::sink::DataSinkExec;
use datafusion::error::Result;
use datafusion::execution::{RecordBatchStream, SendableRecordBatchStream};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use ebbpool::{KIB, MIB};
use futures::{Stream, StreamExt};
use tokio::time::{Sleep, sleep};

use super::backlog::{Backlog, Progress};
use super::steps::{Step, Watch};
use crate::operators::planned;

const PAUSE: Duration = Duration::from_millis(1);
/// A stream that is always ready yields after this long beside other plans, so that they get a worker.
const TIME_SLICE: Duration = Duration::from_millis(2);
/// Copying a smaller batch needs no headroom of its own.
const LARGE_BATCH: u64 = 8 * MIB;
/// What a new accumulator may allocate. The set behind a `count(distinct)` of strings takes 12 KiB,
/// so one batch of new groups can take 100 MiB.
const ACCUMULATOR_BYTES: u64 = 32 * KIB;
const SMALLEST_SLICE_ROWS: u64 = 32;

/// Where in a plan a check is.
#[derive(Debug, Clone)]
pub(super) struct Place {
    /// That of the operator whose batches it checks.
    pub(super) number: usize,
    pub(super) reader: Reader,
    /// The backlog of that operator, if it is a repartition.
    pub(super) from: Option<Arc<Backlog>>,
}

/// What becomes of the batches that pass a check.
#[derive(Debug, Clone)]
pub(super) enum Reader {
    Operator,
    Repartition(Arc<Backlog>),
    /// An aggregation that makes this many accumulators for each new group.
    Accumulators(u64),
    /// They leave the plan, and may be kept.
    Outside,
}

impl Reader {
    pub(super) fn of(operator: &Arc<dyn ExecutionPlan>) -> Self {
        let groups = planned(operator)
            .downcast_ref::<AggregateExec>()
            .filter(|it| !it.group_expr().is_empty());
        let accumulators = groups.map_or(0, |groups| {
            let each = groups.aggr_expr().iter().filter(|it| !it.groups_accumulator_supported());
            each.count() * groups.group_expr().groups().len()
        });
        match accumulators {
            0 if operator.is::<DataSinkExec>() => Self::Outside,
            0 => Self::Operator,
            count => Self::Accumulators(count as u64),
        }
    }
}

/// One partition of an operator's batches, with a check before and after each is made.
pub(super) struct Checked {
    /// Declared first, so that its memory is free by the time that the task ends.
    batches: SendableRecordBatchStream,
    watch: Arc<Watch>,
    place: Place,
    partition: usize,
    progress: Progress,
    /// What has come from the operator, and has not been handed on yet.
    next: Option<Option<RecordBatch>>,
    pause: Option<Pin<Box<Sleep>>>,
    has_large_batch: bool,
    /// When it was first polled after it was last pending.
    running_since: Option<Instant>,
}

impl Checked {
    pub(super) fn new(
        batches: SendableRecordBatchStream,
        watch: Arc<Watch>,
        place: Place,
        partition: usize,
    ) -> Self {
        Self {
            batches,
            watch,
            place,
            partition,
            progress: None,
            next: None,
            pause: None,
            has_large_batch: false,
            running_since: None,
        }
    }

    fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<RecordBatch>>> {
        if self.next.is_none() {
            self.forget_batch();
            ready!(self.poll_check(cx))?;
            let next = ready!(self.batches.poll_next_unpin(cx)).transpose()?;
            next.as_ref().map(|batch| self.expect(batch)).transpose()?;
            self.next = Some(next);
        }
        // The end is checked too, since that is when most operators take their largest step.
        ready!(self.poll_check(cx))?;
        let batch = self.next.take().flatten();
        Poll::Ready(batch.map(|batch| Ok(self.slice(batch))))
    }

    fn poll_check(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while self.watch.check()? || self.is_ahead() {
            ready!(self.pause.get_or_insert_with(|| Box::pin(sleep(PAUSE))).as_mut().poll(cx));
            self.pause = None;
        }
        self.pause = None;
        Poll::Ready(Ok(()))
    }

    fn is_ahead(&mut self) -> bool {
        matches!(&self.place.reader, Reader::Repartition(it) if it.is_full(&mut self.progress))
    }

    /// Gets headroom for what the reader will do with `batch`.
    fn expect(&mut self, batch: &RecordBatch) -> Result<()> {
        let Self {
            watch, place: Place { number, reader, from }, partition, has_large_batch, ..
        } = self;
        from.iter().for_each(|backlog| backlog.leave(batch.num_rows()));
        if let Reader::Repartition(backlog) = reader {
            backlog.enter(batch.num_rows());
        }
        let held = batch.get_array_memory_size() as u64;
        match reader {
            Reader::Outside => {
                watch.explain(held);
                Ok(())
            }
            Reader::Accumulators(_) => Ok(()),
            _ if held < LARGE_BATCH => Ok(()),
            _ => {
                *has_large_batch = true;
                let copy = copy_bytes(batch);
                watch.resize(Step::Batch(*number, *partition), |_| copy)
            }
        }
    }

    /// As much of `batch` as the reader can take in one step. The rest comes next.
    fn slice(&mut self, batch: RecordBatch) -> RecordBatch {
        let Reader::Accumulators(count) = self.place.reader else { return batch };
        let rows =
            (self.watch.room_for_step() / (count * ACCUMULATOR_BYTES)).max(SMALLEST_SLICE_ROWS);
        if batch.num_rows() as u64 <= rows {
            return batch;
        }
        let rows = rows as usize;
        self.next = Some(Some(batch.slice(rows, batch.num_rows() - rows)));
        batch.slice(0, rows)
    }

    fn forget_batch(&mut self) {
        if std::mem::take(&mut self.has_large_batch) {
            self.watch.clear(Step::Batch(self.place.number, self.partition));
        }
    }
}

impl Stream for Checked {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let running_for = self.running_since.get_or_insert_with(Instant::now).elapsed();
        let next = if running_for < TIME_SLICE || self.watch.is_alone() {
            self.poll_batch(cx)
        } else {
            cx.waker().wake_by_ref();
            Poll::Pending
        };
        self.running_since.take_if(|_| next.is_pending());
        next
    }
}

impl RecordBatchStream for Checked {
    fn schema(&self) -> SchemaRef {
        self.batches.schema()
    }
}

impl Drop for Checked {
    fn drop(&mut self) {
        self.forget_batch();
    }
}

/// What a copy of the batch's rows would take. A copy of views shares their strings.
fn copy_bytes(batch: &RecordBatch) -> u64 {
    let bytes = |column: &ArrayRef| match column.data_type() {
        DataType::Utf8View | DataType::BinaryView => column.len() * size_of::<u128>(),
        _ => column.to_data().get_slice_memory_size().unwrap_or(column.get_array_memory_size()),
    };
    batch.columns().iter().map(bytes).sum::<usize>() as u64
}
