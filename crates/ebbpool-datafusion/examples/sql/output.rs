//! Where a query's rows go, a batch at a time.

use std::fs::{self, File};
use std::io::{Write, stderr, stdout};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use datafusion::arrow::array::{ArrayRef, StringArray};
use datafusion::arrow::csv;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::arrow::util::pretty::pretty_format_batches;
use tempfile::TempPath;

/// A longer result is printed as several tables.
const TABLE_ROWS: usize = 1000;

pub(crate) trait Output: Send {
    fn write(&mut self, batch: RecordBatch) -> Result<()>;

    /// Called only if the query has succeeded.
    fn finish(self: Box<Self>) -> Result<()>;
}

pub(crate) struct Terminal {
    /// Standard output is then kept for the JSON lines.
    uses_stderr: bool,
    batches: Vec<RecordBatch>,
}

impl Terminal {
    pub(crate) fn new(uses_stderr: bool) -> Self {
        Self { uses_stderr, batches: Vec::new() }
    }

    fn print(&mut self) -> Result<()> {
        let batches = std::mem::take(&mut self.batches);
        if batches.first().is_some_and(|batch| batch.num_columns() > 0) {
            let table = format!("{}\n", pretty_format_batches(&batches)?);
            let stream: &mut dyn Write =
                if self.uses_stderr { &mut stderr() } else { &mut stdout() };
            stream.write_all(table.as_bytes())?;
        }
        Ok(())
    }
}

impl Output for Terminal {
    fn write(&mut self, batch: RecordBatch) -> Result<()> {
        self.batches.push(batch);
        let rows: usize = self.batches.iter().map(RecordBatch::num_rows).sum();
        if rows < TABLE_ROWS { Ok(()) } else { self.print() }
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.print()
    }
}

/// A file that gets its name only when it has all the rows.
pub(crate) struct CsvFile {
    writer: csv::Writer<File>,
    draft: TempPath,
    path: PathBuf,
}

impl CsvFile {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let folder = path.parent().expect("the path is a folder's and a name");
        let create = |draft: &Path| File::create_new(draft);
        let draft = fs::create_dir_all(folder)
            .and_then(|()| tempfile::Builder::new().make_in(folder, create));
        let draft = draft.with_context(|| format!("cannot write to {}", folder.display()))?;
        let (file, draft) = draft.into_parts();
        Ok(Self { writer: csv::Writer::new(file), draft, path: path.into() })
    }
}

impl Output for CsvFile {
    fn write(&mut self, batch: RecordBatch) -> Result<()> {
        // A statement such as `set` has no columns, and its file stays empty.
        if batch.num_columns() == 0 {
            return Ok(());
        }
        let names = batch.schema_ref().fields().iter().map(|field| field.name());
        let columns = batch.columns().iter().map(flatten).collect::<Result<Vec<_>>>()?;
        let written = self.writer.write(&RecordBatch::try_from_iter(names.zip(columns))?);
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let Self { writer, draft, path } = *self;
        drop(writer);
        draft.persist(&path).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// CSV has no lists or structs, so those become text.
fn flatten(column: &ArrayRef) -> Result<ArrayRef> {
    if !column.data_type().is_nested() {
        return Ok(Arc::clone(column));
    }
    let cells = ArrayFormatter::try_new(column, &FormatOptions::new().with_null("NULL"))?;
    let text = |row| column.is_valid(row).then(|| cells.value(row).to_string());
    Ok(Arc::new((0..column.len()).map(text).collect::<StringArray>()))
}
