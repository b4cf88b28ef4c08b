//! `ebbpool plan`: how some settings divide memory.

mod json;
mod text;

use std::path::PathBuf;

use ebbpool::plan::PoolPlan;
use ebbpool::{MemoryManager, Settings, Terms, parse_size};

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// A spark-defaults.conf
    file: Option<PathBuf>,
    /// Set a Spark key, after the file is read
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = key_and_value)]
    conf: Vec<(String, String)>,
    /// System memory, such as 8g [default: from the settings, else the cgroup limit or RAM]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Print JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    let mut settings = options.file.as_ref().map_or(Ok(Settings::new()), Settings::from_file)?;
    settings.extend(options.conf.iter().cloned());
    let mut builder = MemoryManager::builder().settings(settings);
    if let Some(bytes) = options.memory {
        builder = builder.system_memory(bytes);
    }
    let plan = builder.plan()?;
    for warning in &plan.warnings {
        crate::tell("warning", warning);
    }
    crate::print(&if options.json { json::render(&plan) } else { text::render(&plan) })
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as spark.executor.memory=8g")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// What each of some number of equal tasks can have.
struct Share {
    tasks: u64,
    cache_empty: Terms,
    /// When the cache holds its protected region, and has been evicted down to it.
    cache_full: Terms,
}

fn shares(pool: &PoolPlan) -> [Share; 5] {
    [1, 2, 4, 8, 16].map(|tasks| Share {
        tasks,
        cache_empty: pool.terms(tasks, 0),
        cache_full: pool.terms(tasks, pool.protected.bytes),
    })
}
