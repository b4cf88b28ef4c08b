//! Checking a plan between batches.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::sink::DataSinkExec;
use datafusion::error::Result;
use datafusion::execution::{RecordBatchStream, SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
    replace_children_if_necessary,
};
use ebbpool::MIB;
use futures::{Stream, StreamExt};
use tokio::time::{Sleep, sleep};

use super::steps::{Step, Watch};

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
const PAUSE: Duration = Duration::from_millis(1);
/// Copying a smaller batch needs no headroom of its own.
const LARGE_BATCH: u64 = 8 * MIB;
/// For each row a window keeps a `ScalarValue` while it works, and two copies of each result.
const WINDOW_ROW_BYTES: u64 = 64;
const WINDOW_RESULT_BYTES: u64 = 32;

/// What becomes of the batches that pass a check.
#[derive(Debug, Clone, Copy)]
enum Reader {
    Operator,
    /// The window with this number keeps them all, and then needs this much more for each row.
    Window(usize, u64),
    /// They leave the plan, and may be kept.
    Outside,
}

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
    let reader = match operator.downcast_ref::<WindowAggExec>() {
        Some(window) => {
            let results = WINDOW_RESULT_BYTES * window.window_expr().len() as u64;
            Reader::Window(*number, WINDOW_ROW_BYTES + results)
        }
        None if operator.is::<DataSinkExec>() => Reader::Outside,
        None => Reader::Operator,
    };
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

/// One partition of an operator's batches, with a check before and after each is made.
struct Checked {
    /// Declared first, so that its memory is free by the time that the task ends.
    batches: SendableRecordBatchStream,
    watch: Arc<Watch>,
    number: usize,
    partition: usize,
    reader: Reader,
    /// What has come from the operator, and waits for a pause to end.
    next: Option<Option<RecordBatch>>,
    pause: Option<Pin<Box<Sleep>>>,
    has_large_batch: bool,
}

impl Checked {
    fn new(
        batches: SendableRecordBatchStream,
        watch: Arc<Watch>,
        (number, partition): (usize, usize),
        reader: Reader,
    ) -> Self {
        Self {
            batches,
            watch,
            number,
            partition,
            reader,
            next: None,
            pause: None,
            has_large_batch: false,
        }
    }

    fn poll_check(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while self.watch.check()? {
            ready!(self.pause.get_or_insert_with(|| Box::pin(sleep(PAUSE))).as_mut().poll(cx));
            self.pause = None;
        }
        self.pause = None;
        Poll::Ready(Ok(()))
    }

    /// Gets headroom for what the reader will do with `batch`.
    fn expect(&mut self, batch: &RecordBatch) -> Result<()> {
        let Self { watch, number, partition, has_large_batch, .. } = self;
        let held = batch.get_array_memory_size() as u64;
        match self.reader {
            Reader::Window(window, row_bytes) => {
                let copy = copy_bytes(batch);
                watch.explain(held.min(2 * copy));
                let more = copy + row_bytes * batch.num_rows() as u64;
                watch.resize(Step::Window(window, *partition), |bytes| bytes + more)
            }
            Reader::Outside => {
                watch.explain(held);
                Ok(())
            }
            Reader::Operator if held < LARGE_BATCH => Ok(()),
            Reader::Operator => {
                *has_large_batch = true;
                // If this operator is a window, it has taken its step.
                watch.clear(Step::Window(*number, *partition));
                let copy = copy_bytes(batch);
                watch.resize(Step::Batch(*number, *partition), |_| copy)
            }
        }
    }

    fn forget_batch(&mut self) {
        if std::mem::take(&mut self.has_large_batch) {
            self.watch.clear(Step::Batch(self.number, self.partition));
        }
    }
}

impl Stream for Checked {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.next.is_none() {
            self.forget_batch();
            ready!(self.poll_check(cx))?;
            let next = ready!(self.batches.poll_next_unpin(cx)).transpose()?;
            next.as_ref().map(|batch| self.expect(batch)).transpose()?;
            self.next = Some(next);
        }
        // The end is checked too, since that is when most operators take their largest step.
        ready!(self.poll_check(cx))?;
        Poll::Ready(self.next.take().flatten().map(Ok))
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
        self.watch.clear(Step::Window(self.number, self.partition));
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
