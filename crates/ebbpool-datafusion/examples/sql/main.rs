//! Runs SQL on your own Parquet and CSV files, in a budget or on one of DataFusion's own pools.
//!
//! ```text
//! cargo run --release -p ebbpool-datafusion --example sql -- --data FOLDER --memory 320m query.sql
//! ```

#[cfg(not(feature = "datafusion-56"))]
extern crate datafusion_55 as datafusion;
#[cfg(feature = "datafusion-56")]
extern crate datafusion_56 as datafusion;

#[path = "../common/mod.rs"]
mod common;
mod output;
mod tables;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::common::{Engine, EngineOptions, Run};
use crate::output::{CsvFile, Output, Terminal};

/// Runs SQL on your own Parquet and CSV files, in a budget or on one of DataFusion's own pools.
#[derive(Debug, Parser)]
#[command(name = "sql")]
struct Options {
    /// A folder in which each Parquet or CSV file is a table, named by its stem
    #[arg(long, value_name = "FOLDER")]
    data: PathBuf,
    #[command(flatten)]
    engine: EngineOptions,
    /// Write each query's rows to FOLDER/<stem>.csv, and not to the terminal
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    /// Files of one query each
    #[arg(required = true, value_name = "FILE.sql")]
    files: Vec<PathBuf>,
}

#[derive(Clone)]
struct Query {
    name: String,
    sql: String,
    /// Where its rows go, if not to the terminal.
    file: Option<PathBuf>,
}

impl Query {
    fn read(path: &Path, output: Option<&Path>) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (sql, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_malformed, "{} is not UTF-8; save it in that encoding", path.display());
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let file = output.map(|folder| folder.join(format!("{name}.csv")));
        Ok(Self { name, sql: sql.into_owned(), file })
    }

    async fn run(self, engine: Engine, json: bool) -> Result<Run> {
        let mut output: Box<dyn Output> = match &self.file {
            Some(path) => Box::new(CsvFile::create(path)?),
            None => Box::new(Terminal::new(json)),
        };
        let mut run = Run::default();
        engine.run(&self.sql, &mut run, |batch| output.write(batch)).await;
        run.error = run.error.or_else(|| output.finish().err());
        Ok(run)
    }
}

/// Fails if a query's rows would take the place of a table's, or of another query's.
fn check_outputs(queries: &[Query], tables: &[PathBuf]) -> Result<()> {
    for (index, query) in queries.iter().enumerate() {
        let Some(file) = &query.file else { continue };
        ensure!(
            file.canonicalize().ok().is_none_or(|file| !tables.contains(&file)),
            "{} is a table; choose another --output",
            file.display()
        );
        ensure!(
            queries[..index].iter().all(|other| other.name != query.name || other.sql == query.sql),
            "two queries would write {}; rename one",
            file.display()
        );
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    // DataFusion spills to `tempfile`'s folder.
    _ = tempfile::env::override_temp_dir(&ebbpool::Disk::temp_dir());
    run(Options::parse()).await
}

async fn run(options: Options) -> Result<()> {
    let queries = options.files.iter().map(|path| Query::read(path, options.output.as_deref()));
    let queries = queries.collect::<Result<Vec<_>>>()?;
    let engine = Engine::new(&options.engine).await?;
    check_outputs(&queries, &tables::register(&engine.context, &options.data).await?)?;

    let EngineOptions { concurrent, json, .. } = options.engine;
    for together in queries.chunks(if concurrent { queries.len() } else { 1 }) {
        let start = |query: &Query| tokio::spawn(query.clone().run(engine.clone(), json));
        let started: Vec<_> = together.iter().map(start).collect();
        for (query, run) in together.iter().zip(started) {
            run.await??.print(&query.name, None, json)?;
        }
    }
    Ok(())
}
