//! Dividing rows among files by the hash of their keys.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::error::Result;
use datafusion::physical_plan::PhysicalExpr;

use super::disk::{Spilled, Writer};
use super::memory::Memory;
use super::rows::{Rows, compact, take};
use super::work::Work;

pub(super) const MOST_BUCKETS: usize = 32;
/// More than this, for all buckets together, makes the writes no cheaper.
const MOST_QUEUED_BYTES: u64 = 4 << 20;

/// What decides the bucket of a row of one input.
#[derive(Clone)]
pub(super) struct Keys {
    /// None, if any row may match any other.
    pub(super) expressions: Vec<Arc<dyn PhysicalExpr>>,
    pub(super) nulls_match: bool,
    /// The input is the subquery of a `not in`.
    pub(super) is_subquery: bool,
}

/// How rows are divided. Each level has its own hash, unlike that of any other operator.
#[derive(Clone, Copy)]
pub(super) struct Division {
    pub(super) level: u64,
    pub(super) count: usize,
}

pub(super) const FIRST_DIVISION: Division = Division { level: 0, count: MOST_BUCKETS };

pub(super) struct Buckets {
    /// The rows of this many buckets, the first ones, are handed back and not written.
    pub(super) kept: usize,
    keys: Keys,
    hasher: RandomState,
    schema: SchemaRef,
    files: Vec<Writer>,
    /// Batches that are sorted by bucket and wait to be written, and the slices of each bucket.
    queued: Rows,
    slices: Vec<Vec<RecordBatch>>,
    pub(super) queue_bytes: u64,
    /// A row with a null key, and one without. A `not in` depends on whether there are any, so
    /// every bucket gets a copy.
    witnesses: [Option<RecordBatch>; 2],
}

impl Buckets {
    pub(super) fn new(
        work: &Work,
        memory: &Memory,
        schema: SchemaRef,
        keys: Keys,
        Division { level, count }: Division,
    ) -> Self {
        let count = if keys.expressions.is_empty() { 1 } else { count };
        let queue_bytes = (memory.floor() / 2).min(MOST_QUEUED_BYTES);
        Self {
            kept: 0,
            keys,
            hasher: RandomState::with_seed(0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(level + 1)),
            files: (0..count).map(|_| work.writer(&schema)).collect(),
            schema,
            queued: Rows::new(queue_bytes),
            slices: vec![Vec::new(); count],
            queue_bytes,
            witnesses: [None, None],
        }
    }

    pub(super) fn count(&self) -> usize {
        self.files.len()
    }

    /// Writes the rows of `batch` to their buckets, and returns those that are kept.
    pub(super) fn divide(&mut self, batch: &RecordBatch) -> Result<Option<RecordBatch>> {
        if self.count() == 1 {
            return self.files[0].write(batch).map(|()| None);
        }
        let buckets = self.buckets_of(batch)?;
        let kept = self.kept;
        // A counting sort, in which all kept rows count as the first bucket.
        let place = |bucket: u64| (bucket as usize + 1).saturating_sub(kept);
        let mut ends = vec![0; self.count() - kept + 2];
        buckets.iter().for_each(|&bucket| ends[place(bucket) + 1] += 1);
        (1..ends.len()).for_each(|place| ends[place] += ends[place - 1]);
        let mut order = vec![0; buckets.len()];
        for (row, &bucket) in buckets.iter().enumerate() {
            let end = &mut ends[place(bucket)];
            order[*end] = row as u32;
            *end += 1;
        }

        let first = ends[0];
        let sorted = self.queued.push(take(batch, order.split_off(first))?)?;
        for (slices, ends) in self.slices[kept..].iter_mut().zip(ends.windows(2)) {
            slices.extend(
                (ends[1] > ends[0]).then(|| sorted.slice(ends[0] - first, ends[1] - ends[0])),
            );
        }
        if self.queued.bytes() >= self.queue_bytes {
            self.flush()?;
        }
        (first > 0).then(|| take(batch, order)).transpose()
    }

    pub(super) fn finish(mut self) -> Result<Vec<Spilled>> {
        for slices in &mut self.slices {
            slices.extend(self.witnesses.iter().flatten().cloned());
        }
        self.flush()?;
        self.files.into_iter().map(Writer::finish).collect()
    }

    fn buckets_of(&mut self, batch: &RecordBatch) -> Result<Vec<u64>> {
        let (rows, count) = (batch.num_rows(), self.count() as u64);
        let keys = self.keys.expressions.iter().map(|key| key.evaluate(batch)?.into_array(rows));
        let keys = keys.collect::<Result<Vec<ArrayRef>>>()?;
        let mut buckets = vec![0; rows];
        create_hashes(&keys, &self.hasher, &mut buckets)?;
        buckets.iter_mut().for_each(|hash| *hash = ((*hash >> 32) * count) >> 32);

        let union = |all: Option<_>, key: &ArrayRef| {
            NullBuffer::union(all.as_ref(), key.logical_nulls().as_ref())
        };
        let nulls = keys.iter().fold(None, union).filter(|_| !self.keys.nulls_match);
        let is_null = |row| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
        if nulls.is_some() {
            // They match nothing, so they need not crowd one bucket.
            (0..rows).filter(|&row| is_null(row)).for_each(|row| buckets[row] = row as u64 % count);
        }
        for (witness, wants_null) in self.witnesses.iter_mut().zip([true, false]) {
            if self.keys.is_subquery
                && witness.is_none()
                && let Some(row) = (0..rows).find(|&row| is_null(row) == wants_null)
            {
                *witness = Some(compact(&take(batch, vec![row as u32])?)?);
            }
        }
        Ok(buckets)
    }

    fn flush(&mut self) -> Result<()> {
        self.queued.take();
        for (file, slices) in self.files.iter_mut().zip(&mut self.slices) {
            file.write(&concat_batches(&self.schema, &std::mem::take(slices))?)?;
        }
        Ok(())
    }
}
