//! Windows that need a whole partition, one partition at a time.
//!
//! DataFusion's operator keeps all of its input. This one keeps the partition that it is reading,
//! and spills it if it is large. Only the columns that a function needs at once stay in memory.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, NullArray};
use datafusion::arrow::compute::{concat, partition};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{Accumulator, WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::window::{PlainAggregateWindowExpr, StandardWindowExpr, WindowExpr};
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{ExecutionPlan, PhysicalExpr};
use futures::{StreamExt, TryStreamExt};

use super::disk::Writer;
use super::feed::{Output, replay, stream_of};
use super::memory::Memory;
use super::rows::{Rows, batch_of};
use super::work::Work;

/// For each row a function has its result, and one that goes frame by frame a `ScalarValue` too.
const RESULT_BYTES: u64 = 16;
const FRAME_BYTES: u64 = size_of::<ScalarValue>() as u64;

type Function = Arc<dyn WindowExpr>;

pub(super) fn window(
    work: Work,
    mut input: SendableRecordBatchStream,
    stock: &WindowAggExec,
) -> SendableRecordBatchStream {
    let (functions, schema) = (stock.window_expr().to_vec(), stock.schema());
    work.stream(&stock.schema(), async move |work, mut out| {
        let mut memory = work.memory("Window");
        let window = Window::new(work, functions, input.schema(), schema)?;
        let mut keys = Keys { keys: window.functions[0].partition_by().to_vec(), last: None };
        let mut open = Partition::new(&window, &memory)?;
        while let Some(batch) = input.try_next().await? {
            let starts = keys.starts(&batch)?;
            let rest = starts.last().copied().unwrap_or(0);
            if let Some(&first) = starts.first() {
                open.push(&window, batch.slice(0, first), &mut memory).await?;
                let ended = std::mem::replace(&mut open, Partition::new(&window, &memory)?);
                ended.finish(&window, &mut memory, &mut out).await?;
            }
            if starts.len() > 1 {
                out.emit(window.evaluate(&batch, &starts)?).await;
            }
            open.push(&window, batch.slice(rest, batch.num_rows() - rest), &mut memory).await?;
        }
        open.finish(&window, &mut memory, &mut out).await
    })
}

/// Finds where partitions begin, from one batch to the next.
struct Keys {
    keys: Vec<Arc<dyn PhysicalExpr>>,
    /// Those of the last row so far.
    last: Option<Vec<ArrayRef>>,
}

impl Keys {
    /// The rows of `batch` whose keys differ from those of the row before.
    fn starts(&mut self, batch: &RecordBatch) -> Result<Vec<usize>> {
        let rows = batch.num_rows();
        if rows == 0 || self.keys.is_empty() {
            return Ok(Vec::new());
        }
        let keys = self.keys.iter().map(|key| key.evaluate(batch)?.into_array(rows));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let ranges = partition(&keys)?.ranges();
        let mut starts: Vec<_> = ranges.iter().skip(1).map(|range| range.start).collect();
        let last = keys.iter().map(|key| key.slice(rows - 1, 1)).collect();
        if let Some(before) = self.last.replace(last) {
            let pairs = before.iter().zip(&keys).map(|(a, b)| concat(&[a, &b.slice(0, 1)]));
            if partition(&pairs.collect::<Result<Vec<_>, _>>()?)?.len() > 1 {
                starts.insert(0, 0);
            }
        }
        Ok(starts)
    }
}

struct Window {
    work: Work,
    functions: Vec<Function>,
    input: SchemaRef,
    output: SchemaRef,
    /// The columns that are read by functions which need all rows at once.
    needed: Vec<usize>,
    /// What those functions take for each row.
    row_bytes: u64,
}

impl Window {
    fn new(
        work: Work,
        functions: Vec<Function>,
        input: SchemaRef,
        output: SchemaRef,
    ) -> Result<Self> {
        let (mut needed, mut row_bytes) = (BTreeSet::new(), 0);
        for function in functions.iter().filter(|function| whole_aggregate(function).is_none()) {
            row_bytes += RESULT_BYTES;
            let standard = function.as_any().downcast_ref::<StandardWindowExpr>();
            let evaluator = standard.map(|it| it.get_standard_func_expr().create_evaluator());
            if evaluator.transpose()?.is_none_or(|evaluator| evaluator.uses_window_frame()) {
                row_bytes += FRAME_BYTES;
            }
            if may_have_filter(function) {
                needed.extend(0..input.fields().len());
            }
            let read = function.all_expressions();
            let read = read.args.iter().chain(&read.order_by_exprs).flat_map(collect_columns);
            needed.extend(read.map(|column| column.index()));
        }
        Ok(Self { work, functions, input, output, needed: needed.into_iter().collect(), row_bytes })
    }

    /// The rows of `batch` between the first and the last of `starts`, which are whole partitions.
    fn evaluate(&self, batch: &RecordBatch, starts: &[usize]) -> Result<RecordBatch> {
        let slice = |rows: Range<usize>| batch.slice(rows.start, rows.len());
        let results = self.functions.iter().map(|function| {
            let parts = starts.windows(2).map(|ends| function.evaluate(&slice(ends[0]..ends[1])));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            Ok(concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
        });
        self.beside(&slice(starts[0]..starts[starts.len() - 1]), results)
    }

    fn beside(
        &self,
        rows: &RecordBatch,
        results: impl Iterator<Item = Result<ArrayRef>>,
    ) -> Result<RecordBatch> {
        let columns = rows.columns().iter().cloned().map(Ok).chain(results);
        batch_of(&self.output, columns.collect::<Result<_>>()?, rows.num_rows())
    }

    /// The needed columns in their places, with nulls, which take no memory, in the others.
    fn widen(&self, needed: &RecordBatch) -> Result<RecordBatch> {
        let rows = needed.num_rows();
        let columns = self.input.fields().iter().enumerate().map(|(index, field)| {
            match self.needed.binary_search(&index) {
                Ok(place) => (Field::clone(field), Arc::clone(needed.column(place))),
                Err(_) => (
                    Field::new(field.name(), DataType::Null, true),
                    Arc::new(NullArray::new(rows)) as _,
                ),
            }
        });
        let (fields, columns): (Vec<_>, _) = columns.unzip();
        batch_of(&Arc::new(Schema::new(fields)), columns, rows)
    }
}

/// `function`, if it is an aggregate that has one value for a whole partition.
fn whole_aggregate(function: &Function) -> Option<&PlainAggregateWindowExpr> {
    let frame = function.get_window_frame();
    let all_are_peers = frame.units == WindowFrameUnits::Range && function.order_by().is_empty();
    let is_whole = [&frame.start_bound, &frame.end_bound].into_iter().all(|bound| {
        bound.is_unbounded() || (all_are_peers && *bound == WindowFrameBound::CurrentRow)
    });
    function.as_any().downcast_ref().filter(|_| is_whole && !may_have_filter(function))
}

/// DataFusion shows an aggregate's `filter` in no other way.
pub(super) fn may_have_filter(function: &Function) -> bool {
    !function.as_any().is::<StandardWindowExpr>()
        && !format!("{function:?}").ends_with("filter: None }")
}

/// The rows of a partition whose end has not been seen.
struct Partition {
    rows: Rows,
    /// Those that came before `rows`.
    spilled: Option<Writer>,
    needed: Rows,
    /// One for each function that is an aggregate of the whole partition.
    accumulators: Vec<Option<Box<dyn Accumulator>>>,
}

impl Partition {
    fn new(window: &Window, memory: &Memory) -> Result<Self> {
        let aggregates = window.functions.iter().map(whole_aggregate);
        let accumulators = aggregates
            .map(|it| it.map(|it| it.get_aggregate_expr().create_accumulator()).transpose());
        let [rows, needed] = [memory.floor() / 2; 2].map(Rows::new);
        Ok(Self { rows, spilled: None, needed, accumulators: accumulators.collect::<Result<_>>()? })
    }

    async fn push(
        &mut self,
        window: &Window,
        batch: RecordBatch,
        memory: &mut Memory,
    ) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let mut state = 0;
        for (accumulator, function) in self.accumulators.iter_mut().zip(&window.functions) {
            let Some(accumulator) = accumulator else { continue };
            accumulator.update_batch(&function.evaluate_args(&batch)?)?;
            state += accumulator.size() as u64;
        }
        self.needed.push(batch.project(&window.needed)?)?;
        self.rows.push(batch)?;

        let fixed = state + self.needed.bytes() + window.row_bytes * self.needed.count() as u64;
        if !window.work.can_spill() {
            return memory.require(fixed + self.rows.bytes()).await;
        }
        if self.spilled.is_some() || !memory.resize(fixed + self.rows.bytes()).await? {
            let file = self.spilled.get_or_insert_with(|| window.work.writer(&window.input));
            self.rows.take().iter().try_for_each(|batch| file.write(batch))?;
            memory.require(fixed).await?;
        }
        Ok(())
    }

    async fn finish(
        mut self,
        window: &Window,
        memory: &mut Memory,
        out: &mut Output,
    ) -> Result<()> {
        if self.needed.count() == 0 {
            return Ok(());
        }
        let needed = self.needed.concat(&Arc::new(window.input.project(&window.needed)?))?;
        let needed = window.widen(&needed)?;
        let results = self.accumulators.into_iter().zip(&window.functions).map(|pair| match pair {
            (Some(mut accumulator), _) => accumulator.evaluate().map(Values::Same),
            (None, function) => function.evaluate(&needed).map(Values::Each),
        });
        let results = results.collect::<Result<Vec<_>>>()?;
        drop(needed);

        let mut batches = replay(&window.input, self.rows.take());
        if let Some(file) = self.spilled {
            batches = stream_of(&window.input, file.finish()?.read().chain(batches));
        }
        let mut done = 0;
        while let Some(batch) = batches.try_next().await? {
            let rows = batch.num_rows();
            let results = results.iter().map(|result| match result {
                Values::Same(value) => value.to_array_of_size(rows),
                Values::Each(values) => Ok(values.slice(done, rows)),
            });
            out.emit(window.beside(&batch, results)?).await;
            done += rows;
        }
        memory.force(0);
        Ok(())
    }
}

/// A function's results for the rows of a partition.
enum Values {
    Same(ScalarValue),
    Each(ArrayRef),
}
