use std::path::Path;

use anyhow::Result;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::prelude::{ParquetReadOptions, SessionContext};

/// Writes the rows of `select`, whose source is the numbers below `rows`, to a Parquet file.
pub(crate) async fn write(folder: &Path, table: &str, select: &str, rows: u64) -> Result<()> {
    let path = folder.join(format!("{table}.parquet"));
    let copy = format!(
        "copy (select {select} from range({rows})) to '{}' options ('max_row_group_size' 16384)",
        path.display()
    );
    SessionContext::new().sql(&copy).await?.collect().await?;
    Ok(())
}

pub(crate) async fn register(
    context: &SessionContext,
    folder: &Path,
    tables: &[&str],
) -> Result<()> {
    for table in tables {
        let path = folder.join(format!("{table}.parquet")).display().to_string();
        context.register_parquet(*table, path, ParquetReadOptions::default()).await?;
    }
    Ok(())
}

pub(crate) async fn answer(context: &SessionContext, sql: &str) -> Result<RecordBatch> {
    let batches = context.sql(sql).await?.collect().await?;
    Ok(concat_batches(&batches[0].schema(), &batches)?)
}

pub(crate) async fn set(context: &SessionContext, settings: &[&str]) -> Result<()> {
    for setting in settings {
        context.sql(&format!("set {setting}")).await?.collect().await?;
    }
    Ok(())
}
