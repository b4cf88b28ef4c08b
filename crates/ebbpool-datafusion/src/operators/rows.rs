//! Batches in memory, and what they take.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, GenericByteViewArray, UInt32Array, make_array,
};
use datafusion::arrow::compute::{cast, concat, take_arrays};
use datafusion::arrow::datatypes::{ByteViewType, DataType, SchemaRef};
use datafusion::arrow::record_batch::{RecordBatch, RecordBatchOptions};
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::error::Result;

/// Batches that an operator keeps.
pub(super) struct Rows {
    batches: Vec<RecordBatch>,
    counter: RecordBatchMemoryCounter,
    count: usize,
    /// A batch that keeps more than this alive is copied, since it may be a slice of a larger one.
    large: u64,
}

impl Rows {
    pub(super) fn new(large: u64) -> Self {
        Self { batches: Vec::new(), counter: RecordBatchMemoryCounter::new(), count: 0, large }
    }

    pub(super) fn push(&mut self, mut batch: RecordBatch) -> Result<&RecordBatch> {
        if batch.get_array_memory_size() as u64 > self.large {
            batch = compact(&take(&batch, (0..batch.num_rows() as u32).collect())?)?;
        }
        self.counter.count_batch(&batch);
        self.count += batch.num_rows();
        Ok(self.batches.push_mut(batch))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.counter.memory_usage() as u64
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn take(&mut self) -> Vec<RecordBatch> {
        std::mem::replace(self, Self::new(self.large)).batches
    }

    /// Takes them as one batch. Each column is freed as soon as it has been copied.
    pub(super) fn concat(&mut self, schema: &SchemaRef) -> Result<RecordBatch> {
        let count = self.count;
        let batches = self.take().into_iter().map(|batch| batch.into_parts().1.into_iter());
        let mut batches: Vec<_> = batches.collect();
        if batches.is_empty() {
            return Ok(RecordBatch::new_empty(Arc::clone(schema)));
        }
        let columns = schema.fields().iter().map(|_| {
            let parts: Vec<_> = batches.iter_mut().filter_map(Iterator::next).collect();
            concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())
        });
        batch_of(schema, columns.collect::<Result<_, _>>()?, count)
    }
}

/// A batch, which may have no columns.
pub(super) fn batch_of(
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
}

pub(super) fn take(batch: &RecordBatch, rows: Vec<u32>) -> Result<RecordBatch> {
    let rows = UInt32Array::from(rows);
    batch_of(batch.schema_ref(), take_arrays(batch.columns(), &rows, None)?, rows.len())
}

/// `batch` in slices of at most `rows`.
pub(super) fn slices(batch: RecordBatch, rows: usize) -> impl Iterator<Item = RecordBatch> {
    let starts = (0..batch.num_rows()).step_by(rows);
    starts.map(move |start| batch.slice(start, rows.min(batch.num_rows() - start)))
}

/// Drops the strings and dictionary values that belong to other rows than those of `batch`.
pub(super) fn compact(batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(compact_column).collect::<Result<_>>()?;
    batch_of(batch.schema_ref(), columns, batch.num_rows())
}

fn compact_column(column: &ArrayRef) -> Result<ArrayRef> {
    Ok(match column.data_type() {
        DataType::Utf8View => compact_views(column.as_string_view()),
        DataType::BinaryView => compact_views(column.as_binary_view()),
        kind @ DataType::Dictionary(_, values) => {
            let is_sparse = column.as_any_dictionary().values().len() > 2 * column.len();
            // Arrow cannot encode every type of value again.
            let encoded = is_sparse.then(|| cast(&cast(column, values).ok()?, kind).ok());
            encoded.flatten().unwrap_or_else(|| Arc::clone(column))
        }
        kind if kind.is_nested() => {
            let data = column.to_data();
            let compact = |child: &_| compact_column(&make_array(Clone::clone(child)));
            let children = data.child_data().iter().map(|it| Ok(compact(it)?.to_data()));
            let children = children.collect::<Result<_>>()?;
            make_array(data.into_builder().child_data(children).build()?)
        }
        _ => Arc::clone(column),
    })
}

fn compact_views<T: ByteViewType>(views: &GenericByteViewArray<T>) -> ArrayRef {
    let held: usize = views.data_buffers().iter().map(|buffer| buffer.capacity()).sum();
    // Rows that share one string, as a join's do, would only grow.
    Arc::new(if views.total_buffer_bytes_used() < held { views.gc() } else { views.clone() })
}
