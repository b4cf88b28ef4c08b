use std::num::NonZeroU16;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use datafusion::config::ConfigOptions;

#[derive(Debug, Clone, Args)]
pub(crate) struct EngineOptions {
    /// Memory for queries and cache together, such as 256m or 1GiB
    #[arg(long, default_value = "256m", value_name = "SIZE", value_parser = ebbpool::parse_size)]
    pub(crate) budget: u64,
    /// The memory pool
    #[arg(long, value_enum, default_value_t = Pool::Ebbpool)]
    pub(crate) pool: Pool,
    /// DataFusion's target_partitions
    #[arg(long, default_value = "4", value_name = "N")]
    pub(crate) partitions: NonZeroU16,
    /// A DataFusion setting, such as prefer_hash_join=false; the key's last part is enough
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    pub(crate) set: Vec<(String, String)>,
    /// Start all the queries at once
    #[arg(long)]
    pub(crate) concurrent: bool,
    /// Print one JSON object for each query
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Pool {
    /// A session of ebbpool's
    Ebbpool,
    /// DataFusion's GreedyMemoryPool
    Greedy,
    /// DataFusion's FairSpillPool
    Fair,
    /// DataFusion with no limit
    None,
}

/// Completes a key that is given by its last part alone.
fn setting(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("write KEY=VALUE")?;
    let (key, suffix) = (key.trim(), format!(".{}", key.trim()));
    let known = ConfigOptions::new().entries();
    let matches: Vec<_> = known.into_iter().filter(|entry| entry.key.ends_with(&suffix)).collect();
    let key = if let [only] = &matches[..] { &only.key } else { key };
    Ok((key.to_owned(), value.trim().to_owned()))
}
