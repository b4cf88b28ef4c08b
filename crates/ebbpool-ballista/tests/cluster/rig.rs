//! A real scheduler and real executors on loopback.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use ballista::prelude::{SessionConfigExt, SessionContextExt};
use ballista_core::config::TaskSchedulingPolicy;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use ballista_scheduler::scheduler_server::SchedulerServer;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use tempfile::TempDir;
use tokio::task::JoinSet;

pub(crate) const VCORES: usize = 4;

pub(crate) struct Cluster {
    pub(crate) port: u16,
    policy: TaskSchedulingPolicy,
    scheduler: SchedulerServer<LogicalPlanNode, PhysicalPlanNode>,
    services: JoinSet<ballista_core::error::Result<()>>,
    folders: Vec<TempDir>,
}

impl Cluster {
    /// A scheduler with no executors yet.
    pub(crate) async fn start() -> Result<Self> {
        Self::start_with(SchedulerConfig::default()).await
    }

    pub(crate) async fn start_with(config: SchedulerConfig) -> Result<Self> {
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        let config = SchedulerConfig {
            bind_host: Ipv4Addr::LOCALHOST.to_string(),
            external_host: Ipv4Addr::LOCALHOST.to_string(),
            bind_port: port,
            ..config
        };
        let policy = config.scheduling_policy;
        let state = BallistaCluster::new_from_config(&config).await?;
        let scheduler = create_scheduler(state, Arc::new(config)).await?;
        let mut services = JoinSet::new();
        services.spawn(start_grpc_service_with_listener(listener, scheduler.clone()));
        Ok(Self { port, policy, scheduler, services, folders: Vec::new() })
    }

    /// Starts an executor and waits until the scheduler knows it.
    pub(crate) async fn add_executor(
        &mut self,
        configure: impl FnOnce(ExecutorProcessConfig) -> ExecutorProcessConfig,
    ) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let [port, grpc_port] = free_ports()?;
        let config = configure(ExecutorProcessConfig {
            bind_host: Ipv4Addr::LOCALHOST.to_string(),
            external_host: Some(Ipv4Addr::LOCALHOST.to_string()),
            scheduler_host: Ipv4Addr::LOCALHOST.to_string(),
            scheduler_port: self.port,
            port,
            grpc_port,
            vcores: VCORES,
            task_scheduling_policy: self.policy,
            work_dir: Some(folder.path().display().to_string()),
            ..ExecutorProcessConfig::default()
        });
        self.folders.push(folder);
        self.services.spawn(start_executor_process(Arc::new(config)));
        self.wait_for_executors(self.folders.len()).await
    }

    pub(crate) async fn wait_for_executors(&mut self, count: usize) -> Result<()> {
        for _ in 0..6000 {
            if self.scheduler.state.executor_manager.get_executors_state().await?.len() == count {
                return Ok(());
            }
            if let Some(stopped) = self.services.try_join_next() {
                bail!("a service stopped: {stopped:?}");
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        bail!("the executor did not register")
    }

    pub(crate) async fn connect(&self) -> Result<SessionContext> {
        let config = SessionConfig::new_with_ballista().with_target_partitions(VCORES);
        let state = SessionStateBuilder::new().with_config(config).with_default_features().build();
        let url = format!("df://{}:{}", Ipv4Addr::LOCALHOST, self.port);
        Ok(SessionContext::remote_with_state(&url, state).await?)
    }
}

/// An executor tells the scheduler its ports before it binds them, so it cannot be given 0.
pub(crate) fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let listeners = [(); N].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    let mut ports = [0; N];
    for (port, listener) in ports.iter_mut().zip(listeners) {
        *port = listener?.local_addr()?.port();
    }
    Ok(ports)
}
