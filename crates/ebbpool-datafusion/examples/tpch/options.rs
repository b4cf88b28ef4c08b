use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::common::EngineOptions;
use crate::queries::Query;

/// Runs TPC-H on ebbpool or on one of DataFusion's own pools, and checks the answers.
#[derive(Debug, Parser)]
pub(crate) struct Options {
    /// The scale factor; 1 is about a gigabyte of rows
    #[arg(long, default_value_t = 1.0, value_parser = scale)]
    pub(crate) scale: f64,
    #[command(flatten)]
    pub(crate) engine: EngineOptions,
    /// Any of q1 to q22, sort and agg, with commas; repeats are allowed [default: all]
    #[arg(long, value_delimiter = ',')]
    pub(crate) queries: Vec<Query>,
    /// Read the tables as if from a remote store; ebbpool then caches them
    #[arg(long)]
    pub(crate) slow_store: bool,
    /// The slow store's milliseconds a request
    #[arg(long, default_value_t = 20, value_name = "MS", requires = "slow_store")]
    pub(crate) latency: u32,
    /// The slow store's megabytes a second, for all requests together
    #[arg(long, default_value = "100", value_name = "MB", requires = "slow_store")]
    pub(crate) bandwidth: NonZeroU32,
    /// Give the cache this fixed part of the budget and the pool the rest; 0 is no cache
    #[arg(long, value_name = "PERCENT", value_parser = percent, conflicts_with = "memory")]
    pub(crate) split: Option<f64>,
    /// Use ebbpool as a plain MemoryPool: no admission, fitted settings or reruns
    #[arg(long)]
    pub(crate) plain: bool,
    /// Repeat a query that ran out of memory before its first row, as one would by hand: alone,
    /// then with prefer_hash_join=false and a merge fan-in of 4
    #[arg(long)]
    pub(crate) rerun: bool,
    /// Only generate the tables, and the answers that are not published
    #[arg(long)]
    pub(crate) prepare: bool,
    /// Only print the text of each query, as JSON
    #[arg(long)]
    pub(crate) print_sql: bool,
    /// Where the generated tables are kept [default: ebbpool-tpch in the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    pub(crate) data: Option<PathBuf>,
}

fn scale(text: &str) -> Result<f64> {
    let scale = text.parse()?;
    ensure!((0.001..=1000.0).contains(&scale), "the scale must be from 0.001 to 1000");
    Ok(scale)
}

fn percent(text: &str) -> Result<f64> {
    let percent = text.trim_end_matches('%').parse()?;
    ensure!((0.0..100.0).contains(&percent), "the cache's part must be at least 0 and below 100");
    Ok(percent)
}
