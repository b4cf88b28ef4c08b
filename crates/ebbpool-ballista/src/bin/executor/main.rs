//! A Ballista executor whose tasks and cache share one memory budget.

mod health;
mod options;

use std::sync::Arc;

use anyhow::{Context, Result};
use ballista_executor::executor_process::start_executor_process;
use clap::Parser;
use ebbpool_ballista::SharedMemory;

use crate::options::Options;

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("info"));
    options.check_reachable().await?;

    let temporary;
    let work_dir = match &options.work_dir {
        Some(folder) => folder,
        None => {
            temporary = tempfile::tempdir_in(ebbpool::Disk::temp_dir())
                .context("cannot create a folder; give --work-dir")?;
            temporary.path()
        }
    };
    // Now, and not when the first task fails.
    std::fs::create_dir_all(work_dir)
        .and_then(|()| tempfile::tempfile_in(work_dir))
        .with_context(|| format!("cannot write to --work-dir {}", work_dir.display()))?;

    let memory = SharedMemory::new(options.size.budget()?);
    let config = memory.with_cached_files(options.cache_files).install(options.config(work_dir)?);
    health::serve(options.bind_host, options.bind_health_port, config.health.clone()).await?;
    start_executor_process(Arc::new(config))
        .await
        .with_context(|| format!("cannot serve the scheduler at {}", options.scheduler()))
}
