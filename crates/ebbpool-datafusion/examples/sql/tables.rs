//! A folder's files as tables.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use datafusion::common::TableReference;
use datafusion::prelude::{CsvReadOptions, ParquetReadOptions, SessionContext};
use url::Url;

/// Registers each Parquet and CSV file of `folder` under its stem, and returns their real paths.
pub(crate) async fn register(context: &SessionContext, folder: &Path) -> Result<Vec<PathBuf>> {
    let files = find(folder).with_context(|| format!("cannot use --data {}", folder.display()))?;
    for (name, path) in &files {
        let table = TableReference::bare(name.as_str());
        let registered = register_file(context, table.clone(), path).await;
        registered.with_context(|| format!("cannot read {} as a table", path.display()))?;
        // SQL takes a name that has no quotes in lower case.
        let lower = TableReference::bare(name.to_lowercase());
        if !files.contains_key(lower.table()) && !context.table_exist(lower.clone())? {
            context.register_table(lower, context.table_provider(table).await?)?;
        }
    }
    Ok(files.values().map(|path| path.canonicalize()).collect::<Result<_, _>>()?)
}

fn find(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder.canonicalize()?)? {
        let path = entry?.path();
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let is_table = has_extension(&path, "parquet") || has_extension(&path, "csv");
        if is_table
            && path.is_file()
            && !name.starts_with('.')
            && let Some(other) = files.insert(name, path.clone())
        {
            bail!("{} and {} would be the same table; rename one", other.display(), path.display());
        }
    }
    Ok(files)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|actual| actual.eq_ignore_ascii_case(extension))
}

async fn register_file(context: &SessionContext, name: TableReference, path: &Path) -> Result<()> {
    // As a URL, or DataFusion would take a `*` or a `[` in the path for a pattern.
    let url = Url::from_file_path(path).map_err(|()| anyhow!("its path is not absolute"))?;
    if has_extension(path, "parquet") {
        let options = ParquetReadOptions::new().file_extension("");
        return Ok(context.register_parquet(name, url, options).await?);
    }
    let options = CsvReadOptions::new()
        .file_extension("")
        .delimiter(delimiter(path)?)
        .newlines_in_values(true)
        .schema_infer_max_records(usize::MAX);
    Ok(context.register_csv(name, url, options).await?)
}

/// A spreadsheet separates cells by its locale's delimiter, which is the header's most common.
fn delimiter(path: &Path) -> Result<u8> {
    let header = BufReader::new(File::open(path)?).lines().next().transpose();
    let header = header.context("save it as UTF-8")?.unwrap_or_default();
    let unquoted: String = header.split('"').step_by(2).collect();
    let count = |&delimiter: &u8| unquoted.matches(char::from(delimiter)).count();
    // The last wins a tie.
    Ok([b'|', b'\t', b';', b','].into_iter().max_by_key(count).unwrap_or(b','))
}
