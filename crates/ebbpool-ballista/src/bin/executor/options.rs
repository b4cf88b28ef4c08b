use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ballista_core::config::TaskSchedulingPolicy;
use ballista_executor::executor_process::ExecutorProcessConfig;
use clap::{Args, Parser, ValueEnum};
use ebbpool_ballista::Budget;

/// A Ballista executor whose tasks and cache share one memory budget.
#[derive(Debug, Parser)]
#[command(name = "ebbpool-executor", version)]
pub(crate) struct Options {
    #[command(flatten)]
    pub(crate) size: Size,
    /// Cache the bytes of files too, which pays on a network mount
    #[arg(long)]
    pub(crate) cache_files: bool,
    /// The scheduler's host
    #[arg(long, default_value = "127.0.0.1")]
    scheduler_host: String,
    /// The scheduler's port
    #[arg(long, default_value_t = 50050)]
    scheduler_port: u16,
    /// How long to keep trying to reach the scheduler; 0 is one try
    #[arg(long, default_value_t = 0, value_name = "SECONDS")]
    scheduler_connect_timeout_seconds: u16,
    /// This executor's name in the cluster [default: a random one]
    #[arg(long)]
    id: Option<String>,
    /// The address to listen on. Ballista's services do not authenticate their callers
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    pub(crate) bind_host: IpAddr,
    /// The name by which others reach this executor [default: the address that the scheduler sees]
    #[arg(long)]
    external_host: Option<String>,
    /// The port for shuffle data
    #[arg(long, default_value_t = 50051)]
    bind_port: u16,
    /// The port for the scheduler's calls
    #[arg(long, default_value_t = 50052)]
    bind_grpc_port: u16,
    /// The port for the HTTP probes /healthz and /readyz [default: 50053, if it is free]
    #[arg(long)]
    pub(crate) bind_health_port: Option<u16>,
    /// How many partitions run at once; 0 is one for each core
    #[arg(long, default_value_t = 0)]
    vcores: u16,
    /// The folder for shuffle and spill files [default: a temporary one]
    #[arg(long)]
    pub(crate) work_dir: Option<PathBuf>,
    /// How often to delete the files of old jobs; 0 is never
    #[arg(long, default_value_t = 0, value_name = "SECONDS")]
    job_data_clean_up_interval_seconds: u64,
    /// The age at which a job's files are old
    #[arg(long, default_value_t = 604_800, value_name = "SECONDS")]
    job_data_ttl_seconds: u64,
    /// The largest message that this executor accepts
    #[arg(long, default_value_t = 16 << 20, value_name = "BYTES")]
    grpc_server_max_decoding_message_size: u32,
    /// The largest message that this executor sends
    #[arg(long, default_value_t = 16 << 20, value_name = "BYTES")]
    grpc_server_max_encoding_message_size: u32,
    /// Must be the same as the scheduler's
    #[arg(long, value_enum, default_value_t = Scheduling::PushStaged)]
    task_scheduling_policy: Scheduling,
}

#[derive(Debug, Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Size {
    /// Memory for the whole process, such as 8g
    #[arg(long, value_name = "SIZE", value_parser = ebbpool::parse_size)]
    memory: Option<u64>,
    /// Memory for what tasks report and for the cache; the process is held to its container's limit
    #[arg(long, value_name = "SIZE", value_parser = ebbpool::parse_size)]
    budget: Option<u64>,
}

impl Size {
    pub(crate) fn budget(&self) -> Result<Budget> {
        let budget = self.memory.map(Budget::for_process).or_else(|| self.budget.map(Budget::new));
        Ok(budget.context("give --memory or --budget")??)
    }
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Scheduling {
    PushStaged,
    PullStaged,
}

impl Options {
    pub(crate) fn scheduler(&self) -> String {
        format!("{}:{}", self.scheduler_host, self.scheduler_port)
    }

    /// Fails if the scheduler would look for this executor at an address that it does not listen
    /// on. It would register all the same, and then get no task or serve no result.
    pub(crate) async fn check_reachable(&self) -> Result<()> {
        if !self.bind_host.is_loopback() || self.external_host.is_some() {
            return Ok(());
        }
        // A name that does not resolve yet is left to the connection, which may retry.
        let Ok(mut addresses) = tokio::net::lookup_host(self.scheduler()).await else {
            return Ok(());
        };
        ensure!(
            addresses.any(|address| address.ip().is_loopback() || address.ip().is_unspecified()),
            "the scheduler at {} cannot reach an executor that listens only on {}; give \
             --bind-host this machine's address on a trusted network",
            self.scheduler(),
            self.bind_host
        );
        Ok(())
    }

    pub(crate) fn config(&self, work_dir: &Path) -> Result<ExecutorProcessConfig> {
        let defaults = ExecutorProcessConfig::default();
        Ok(ExecutorProcessConfig {
            executor_id: self.id.clone().unwrap_or(defaults.executor_id),
            scheduler_host: self.scheduler_host.clone(),
            scheduler_port: self.scheduler_port,
            scheduler_connect_timeout_seconds: self.scheduler_connect_timeout_seconds,
            bind_host: match self.bind_host {
                IpAddr::V4(address) => address.to_string(),
                IpAddr::V6(address) => format!("[{address}]"),
            },
            external_host: self.external_host.clone(),
            port: self.bind_port,
            grpc_port: self.bind_grpc_port,
            vcores: self.vcores.into(),
            work_dir: Some(work_dir.to_str().context("--work-dir must be valid UTF-8")?.into()),
            job_data_clean_up_interval_seconds: self.job_data_clean_up_interval_seconds,
            job_data_ttl_seconds: self.job_data_ttl_seconds,
            grpc_max_decoding_message_size: self.grpc_server_max_decoding_message_size,
            grpc_max_encoding_message_size: self.grpc_server_max_encoding_message_size,
            task_scheduling_policy: match self.task_scheduling_policy {
                Scheduling::PushStaged => TaskSchedulingPolicy::PushStaged,
                Scheduling::PullStaged => TaskSchedulingPolicy::PullStaged,
            },
            ..defaults
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(arguments: &str) -> Options {
        Options::parse_from(["executor", "--budget=1g"].into_iter().chain(arguments.split(' ')))
    }

    #[tokio::test]
    async fn a_loopback_address_beside_a_remote_scheduler_is_explained() -> Result<()> {
        let error = parse("--scheduler-host=192.0.2.1").check_reachable().await.unwrap_err();
        assert!(error.to_string().contains("--bind-host"), "{error}");
        parse("--scheduler-host=192.0.2.1 --bind-host=192.0.2.2").check_reachable().await?;
        parse("--scheduler-host=192.0.2.1 --external-host=proxy").check_reachable().await?;
        parse("--scheduler-host=127.0.0.1").check_reachable().await
    }

    #[test]
    fn the_size_is_of_the_process_or_of_the_budget_and_the_process_has_a_limit_either_way() {
        let plan = |arguments: &str| {
            let options = Options::try_parse_from(arguments.split(' ')).ok()?;
            let plan = options.size.budget().unwrap().manager().plan().clone();
            Some((plan.heap.budget.bytes, plan.process_limit.unwrap().bytes))
        };
        assert_eq!(plan("executor --memory 8g"), Some((7 << 30, 8 << 30)));
        assert_eq!(plan("executor --budget 1m").unwrap().0, 1 << 20);
        assert_eq!((plan("executor"), plan("executor --budget 1g --memory 2g")), (None, None));
    }

    #[test]
    fn the_stock_executors_flags_reach_the_configuration() -> Result<()> {
        let options = parse(
            "--id=one --scheduler-connect-timeout-seconds=2 --job-data-ttl-seconds=3 \
             --job-data-clean-up-interval-seconds=4 --grpc-server-max-decoding-message-size=5 \
             --grpc-server-max-encoding-message-size=6",
        );
        let config = options.config("work".as_ref())?;
        assert_eq!((&*config.executor_id, config.scheduler_connect_timeout_seconds), ("one", 2));
        assert_eq!(
            (config.job_data_ttl_seconds, config.job_data_clean_up_interval_seconds),
            (3, 4)
        );
        let sizes = (config.grpc_max_decoding_message_size, config.grpc_max_encoding_message_size);
        assert_eq!(sizes, (5, 6));
        Ok(())
    }
}
