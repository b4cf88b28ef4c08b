//! Rows on disk, in DataFusion's spill files.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, SpillFile};
use datafusion::physical_plan::SpillManager;
use futures::{TryStreamExt, stream};

use super::feed::stream_of;
use super::rows::{batch_of, compact, slices};

/// Rows that have no columns are only counted, and come back in batches of this many.
const COUNTED_BATCH_ROWS: usize = 8192;

/// Rows that have been written. They can be read any number of times, and clones share the files.
#[derive(Clone)]
pub(super) struct Spilled {
    manager: SpillManager,
    files: Vec<Arc<dyn SpillFile>>,
    pub(super) rows: usize,
    /// What they take in memory: all of them, and the largest batch.
    pub(super) bytes: u64,
    pub(super) batch_bytes: u64,
}

impl Spilled {
    pub(super) fn schema(&self) -> &SchemaRef {
        self.manager.schema()
    }

    pub(super) fn append(&mut self, other: Self) {
        self.files.extend(other.files);
        self.rows += other.rows;
        self.bytes += other.bytes;
        self.batch_bytes = self.batch_bytes.max(other.batch_bytes);
    }

    pub(super) fn read(&self) -> SendableRecordBatchStream {
        let (schema, manager) = (self.schema(), self.manager.clone());
        if schema.fields().is_empty() {
            let all = batch_of(schema, Vec::new(), self.rows).expect("it has no columns to differ");
            return stream_of(schema, stream::iter(slices(all, COUNTED_BATCH_ROWS).map(Ok)));
        }
        let files = self.files.clone().into_iter();
        let batches = files.map(move |file| manager.read_spill_as_stream_unbuffered(file, None));
        stream_of(schema, stream::iter(batches).try_flatten())
    }
}

/// Appends a batch, or with `None` closes the file, and returns what has been written by that.
/// It is a closure because DataFusion does not export the type of an open spill file.
type OpenFile = Box<dyn FnMut(Option<&RecordBatch>) -> Result<Written> + Send>;

enum Written {
    Bytes(usize),
    File(Option<Arc<dyn SpillFile>>),
}

/// Writes one file, which it creates at the first row.
pub(super) struct Writer {
    written: Spilled,
    file: Option<OpenFile>,
}

impl Writer {
    pub(super) fn new(manager: SpillManager) -> Self {
        let written = Spilled { manager, files: Vec::new(), rows: 0, bytes: 0, batch_bytes: 0 };
        Self { written, file: None }
    }

    pub(super) fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.written.rows += batch.num_rows();
        if batch.num_rows() == 0 || batch.num_columns() == 0 {
            return Ok(());
        }
        if self.file.is_none() {
            let mut file = self.written.manager.create_in_progress_file("spilling rows")?;
            self.file = Some(Box::new(move |batch| match batch {
                // Flushed, so that many open files hold no buffers.
                Some(batch) => {
                    let bytes = file.append_batch(batch)?;
                    file.flush().map(|()| Written::Bytes(bytes))
                }
                None => file.finish().map(Written::File),
            }));
        }
        self.send(Some(&compact(batch)?))
    }

    pub(super) fn finish(mut self) -> Result<Spilled> {
        self.send(None)?;
        Ok(self.written)
    }

    fn send(&mut self, batch: Option<&RecordBatch>) -> Result<()> {
        let Self { written, file: Some(file) } = self else { return Ok(()) };
        match file(batch)? {
            Written::Bytes(bytes) => {
                written.bytes += bytes as u64;
                written.batch_bytes = written.batch_bytes.max(bytes as u64);
            }
            Written::File(file) => written.files.extend(file),
        }
        Ok(())
    }
}
