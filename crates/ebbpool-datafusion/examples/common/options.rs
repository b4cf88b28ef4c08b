use std::num::NonZeroU16;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use datafusion::config::ConfigOptions;
use ebbpool_datafusion::Budget;

#[derive(Debug, Clone, Args)]
pub(crate) struct EngineOptions {
    /// Memory for what queries report and for the cache, such as 256m or 1GiB
    #[arg(long, default_value = "256m", value_name = "SIZE", value_parser = ebbpool::parse_size)]
    pub(crate) budget: u64,
    /// Memory for the whole process, in place of --budget
    #[arg(long, value_name = "SIZE", value_parser = ebbpool::parse_size, conflicts_with = "budget")]
    pub(crate) memory: Option<u64>,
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

impl EngineOptions {
    /// The budget of `--pool ebbpool`, or `None` for another pool.
    pub(crate) fn ebbpool(&self) -> Result<Option<Budget>> {
        Ok(match (self.pool, self.memory) {
            (Pool::Ebbpool, Some(bytes)) => Some(Budget::for_process(bytes)?),
            (Pool::Ebbpool, None) => Some(Budget::new(self.budget)?),
            (_, Some(_)) => bail!("only ebbpool limits the process; give this pool a --budget"),
            (_, None) => None,
        })
    }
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
