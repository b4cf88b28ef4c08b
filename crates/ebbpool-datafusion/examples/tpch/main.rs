//! Runs TPC-H on ebbpool or on one of DataFusion's own pools, and checks the answers.
//!
//! ```text
//! cargo run --release -p ebbpool-datafusion --example tpch -- --budget 256m --pool fair
//! ```

mod answer;
mod data;
mod engine;
mod queries;
mod store;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{Write, stdout};
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use futures::future::try_join_all;

use crate::answer::Answer;
use crate::engine::{Engine, Run};
use crate::queries::Query;

/// Runs TPC-H on ebbpool or on one of DataFusion's own pools, and checks the answers.
#[derive(Debug, Parser)]
struct Options {
    /// The scale factor; 1 is about a gigabyte of rows
    #[arg(long, default_value_t = 1.0, value_parser = scale)]
    scale: f64,
    /// Memory for queries and cache together, such as 256m or 1GiB
    #[arg(long, default_value = "256m", value_name = "SIZE", value_parser = size)]
    budget: u64,
    /// The memory pool
    #[arg(long, value_enum, default_value_t = Pool::Ebbpool)]
    pool: Pool,
    /// Any of q1 to q22, sort and agg, with commas; repeats are allowed [default: all]
    #[arg(long, value_delimiter = ',')]
    queries: Vec<Query>,
    /// Start all the queries at once
    #[arg(long)]
    concurrent: bool,
    /// DataFusion's target_partitions
    #[arg(long, default_value = "4", value_name = "N")]
    partitions: NonZeroU16,
    /// A DataFusion setting, such as datafusion.optimizer.prefer_hash_join=false
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    set: Vec<(String, String)>,
    /// Read the tables as if from a remote store; ebbpool then caches them
    #[arg(long)]
    slow_store: bool,
    /// The slow store's milliseconds a request
    #[arg(long, default_value_t = 20, value_name = "MS", requires = "slow_store")]
    latency: u32,
    /// The slow store's megabytes a second, for all requests together
    #[arg(long, default_value = "100", value_name = "MB", requires = "slow_store")]
    bandwidth: NonZeroU32,
    /// Give the cache this fixed part of the budget and the pool the rest; 0 is no cache
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    split: Option<f64>,
    /// Use ebbpool as a plain MemoryPool: no admission, fitted settings or reruns
    #[arg(long)]
    plain: bool,
    /// Repeat a query that ran out of memory before its first row, as one would by hand: alone,
    /// then with prefer_hash_join=false and a merge fan-in of 4
    #[arg(long)]
    rerun: bool,
    /// Where the generated tables are kept [default: ebbpool-tpch in the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    data: Option<PathBuf>,
    /// Print one JSON object for each query
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Pool {
    Ebbpool,
    Greedy,
    Fair,
}

fn scale(text: &str) -> Result<f64> {
    let scale = text.parse()?;
    ensure!((0.001..=1000.0).contains(&scale), "the scale must be from 0.001 to 1000");
    Ok(scale)
}

fn size(text: &str) -> Result<u64> {
    Ok(ebbpool::parse_size(text)?)
}

fn percent(text: &str) -> Result<f64> {
    let percent = text.trim_end_matches('%').parse()?;
    ensure!((0.0..100.0).contains(&percent), "the cache's part must be at least 0 and below 100");
    Ok(percent)
}

/// Completes a key that is given by its last part alone.
fn setting(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("write KEY=VALUE")?;
    let known = datafusion::config::ConfigOptions::new().entries();
    let suffix = format!(".{key}");
    let matches: Vec<_> = known.into_iter().filter(|entry| entry.key.ends_with(&suffix)).collect();
    let key = if let [only] = &matches[..] { &only.key } else { key };
    Ok((key.to_owned(), value.to_owned()))
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let queries = if options.queries.is_empty() { Query::all() } else { options.queries.clone() };
    let root = options.data.clone().unwrap_or_else(|| std::env::temp_dir().join("ebbpool-tpch"));
    let folder = data::generate(&root, options.scale)?;
    let unbounded = unbounded_answers(&options, &folder, &queries).await?;
    let engine = Arc::new(Engine::new(&options, &folder).await?);

    let mut runs = Vec::new();
    for together in queries.chunks(if options.concurrent { queries.len() } else { 1 }) {
        let started = together.iter().map(|&query| {
            let engine = Arc::clone(&engine);
            tokio::spawn(async move { engine.run(query).await })
        });
        for (&query, mut run) in together.iter().zip(try_join_all(started).await?) {
            if options.rerun && options.concurrent && run.can_be_repeated() {
                engine.run_again(query, &mut run).await;
            }
            if options.rerun && run.can_be_repeated() {
                let lean = Engine::new(&options, &folder).await?;
                lean.economise().await?;
                lean.run_again(query, &mut run).await;
            }
            run.error = run.error.or_else(|| {
                let verdict = match query.published_answer(options.scale) {
                    Some(table) => run.answer.check_against_table(table),
                    None => run.answer.check_against_run(&unbounded[&query]),
                };
                verdict.err().map(|difference| anyhow!("wrong answer: {difference}"))
            });
            print(query, &run, options.json)?;
            runs.push(run);
        }
    }
    let passed = runs.iter().filter(|run| run.error.is_none()).count();
    let spilled: usize = runs.iter().map(|run| run.spilled).sum();
    eprintln!("{passed} of {} passed, {} MiB spilled", runs.len(), spilled >> 20);
    Ok(())
}

/// The answers of the queries that have no published one.
async fn unbounded_answers(
    options: &Options,
    folder: &Path,
    queries: &[Query],
) -> Result<HashMap<Query, Answer>> {
    let engine = Engine::unbounded(options, folder).await?;
    let mut answers = HashMap::new();
    for &query in queries.iter().filter(|query| query.published_answer(options.scale).is_none()) {
        if let Entry::Vacant(entry) = answers.entry(query) {
            let run = engine.run(query).await;
            run.error.map_or(Ok(()), Err).context("the unbounded run failed")?;
            entry.insert(run.answer);
        }
    }
    Ok(answers)
}

fn print(query: Query, run: &Run, json: bool) -> Result<()> {
    let Run { seconds, spilled, fetched, attempts, error, .. } = run;
    let (query, ok) = (query.name(), error.is_none());
    if json {
        let line = serde_json::json!({
            "query": query, "ok": ok, "seconds": seconds,
            "spilled": spilled, "fetched": fetched, "attempts": attempts,
        });
        writeln!(stdout(), "{line}")?;
    } else {
        let verdict = if ok { "ok" } else { "FAILED" };
        writeln!(
            stdout(),
            "{query:<5}{verdict:<7}{seconds:>7.2} s {:>6} MiB spilled {:>5} MiB fetched  attempts: {attempts}",
            spilled >> 20,
            fetched >> 20,
        )?;
    }
    if let Some(error) = error {
        eprintln!("{query}: {error}");
    }
    Ok(())
}
