//! A Ballista executor whose tasks and cache share one memory budget.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Context, Result};
use ballista_core::config::TaskSchedulingPolicy;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use clap::{Parser, ValueEnum};
use ebbpool_ballista::{Budget, SharedMemory};

/// A Ballista executor whose tasks and cache share one memory budget.
#[derive(Debug, Parser)]
#[command(name = "ebbpool-executor", version)]
struct Options {
    /// Memory for all tasks and the cache together, such as 8g
    #[arg(long, value_name = "SIZE", value_parser = ebbpool::parse_size)]
    budget: u64,
    /// Cache the bytes of files too, which pays on a network mount
    #[arg(long)]
    cache_files: bool,
    /// The scheduler's host
    #[arg(long, default_value = "127.0.0.1")]
    scheduler_host: String,
    /// The scheduler's port
    #[arg(long, default_value_t = 50050)]
    scheduler_port: u16,
    /// The address to listen on. Ballista's services do not authenticate their callers
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    bind_host: IpAddr,
    /// The name by which others reach this executor [default: the address that the scheduler sees]
    #[arg(long)]
    external_host: Option<String>,
    /// The port for shuffle data
    #[arg(long, default_value_t = 50051)]
    bind_port: u16,
    /// The port for the scheduler's calls
    #[arg(long, default_value_t = 50052)]
    bind_grpc_port: u16,
    /// How many partitions run at once; 0 is one for each core
    #[arg(long, default_value_t = 0)]
    vcores: u16,
    /// The folder for shuffle and spill files [default: a temporary one]
    #[arg(long)]
    work_dir: Option<String>,
    /// Must be the same as the scheduler's
    #[arg(long, value_enum, default_value_t = Scheduling::PushStaged)]
    task_scheduling_policy: Scheduling,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Scheduling {
    PushStaged,
    PullStaged,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("info"));
    let temporary = options.work_dir.is_none().then(tempfile::tempdir).transpose()?;
    let config = ExecutorProcessConfig {
        scheduler_host: options.scheduler_host.clone(),
        scheduler_port: options.scheduler_port,
        bind_host: match options.bind_host {
            IpAddr::V4(address) => address.to_string(),
            IpAddr::V6(address) => format!("[{address}]"),
        },
        external_host: options.external_host,
        port: options.bind_port,
        grpc_port: options.bind_grpc_port,
        vcores: options.vcores.into(),
        work_dir: options.work_dir.or(temporary.as_ref().map(|t| t.path().display().to_string())),
        task_scheduling_policy: match options.task_scheduling_policy {
            Scheduling::PushStaged => TaskSchedulingPolicy::PushStaged,
            Scheduling::PullStaged => TaskSchedulingPolicy::PullStaged,
        },
        ..ExecutorProcessConfig::default()
    };
    let memory = SharedMemory::new(Budget::new(options.budget)?);
    let config = memory.with_cached_files(options.cache_files).install(config);
    start_executor_process(Arc::new(config)).await.with_context(|| {
        format!(
            "cannot serve the scheduler at {}:{}",
            options.scheduler_host, options.scheduler_port
        )
    })
}
