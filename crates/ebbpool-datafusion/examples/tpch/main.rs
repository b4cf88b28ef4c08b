//! Runs TPC-H on ebbpool or on one of DataFusion's own pools, and checks the answers.
//!
//! ```text
//! cargo run --release -p ebbpool-datafusion --example tpch -- --budget 256m --pool fair
//! ```

#[cfg(not(feature = "datafusion-56"))]
extern crate datafusion_55 as datafusion;
#[cfg(feature = "datafusion-56")]
extern crate datafusion_56 as datafusion;

mod answer;
#[path = "../common/mod.rs"]
mod common;
mod data;
mod options;
mod prepare;
mod queries;
mod rig;
mod store;

use std::io::{Write, stdout};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use clap::Parser;
use futures::future::try_join_all;
use serde_json::json;

use crate::options::Options;
use crate::queries::Query;
use crate::rig::Rig;

#[tokio::main]
async fn main() -> Result<()> {
    // DataFusion spills to `tempfile`'s folder.
    _ = tempfile::env::override_temp_dir(&ebbpool::Disk::temp_dir());
    let options = Options::parse();
    let queries = if options.queries.is_empty() { Query::all() } else { options.queries.clone() };
    if options.print_sql {
        let line = |query: &Query| json!({"query": query.name(), "sql": query.sql(options.scale)});
        return Ok(queries.iter().try_for_each(|query| writeln!(stdout(), "{}", line(query)))?);
    }
    let root =
        options.data.clone().unwrap_or_else(|| ebbpool::Disk::temp_dir().join("ebbpool-tpch"));
    let folder = root.join(format!("scale-{}", options.scale));
    if options.prepare {
        return prepare::prepare(&options, &folder, &queries).await;
    }
    prepare::ensure_prepared(&options, &folder, &queries)?;
    let rig = Arc::new(Rig::new(&options, &folder).await?);

    let mut runs = Vec::new();
    for together in queries.chunks(if options.engine.concurrent { queries.len() } else { 1 }) {
        let started = together.iter().map(|&query| {
            let rig = Arc::clone(&rig);
            tokio::spawn(async move { rig.run(query).await })
        });
        for (&query, mut trial) in together.iter().zip(try_join_all(started).await?) {
            if options.rerun && options.engine.concurrent && trial.can_be_repeated() {
                rig.run_again(query, &mut trial).await;
            }
            if options.rerun && trial.can_be_repeated() {
                let lean = Rig::new(&options, &folder).await?;
                lean.economise().await?;
                lean.run_again(query, &mut trial).await;
            }
            let verdict = match query.published_answer(options.scale) {
                Some(table) => trial.answer.check_against_table(table),
                None => trial.answer.check_against_run(&prepare::unbounded_answer(&folder, query)?),
            };
            let wrong = verdict.err().map(|difference| anyhow!("wrong answer: {difference}"));
            trial.run.error = trial.run.error.or(wrong);
            trial.run.print(&query.name(), Some(trial.fetched), options.engine.json)?;
            runs.push(trial.run);
        }
    }
    let passed = runs.iter().filter(|run| run.error.is_none()).count();
    let spilled: usize = runs.iter().map(|run| run.spilled).sum();
    eprintln!("{passed} of {} passed, {} MiB spilled", runs.len(), spilled >> 20);
    Ok(())
}
