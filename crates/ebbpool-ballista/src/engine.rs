use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::error::BallistaError;
use ballista_core::serde::protobuf::{
    RuntimeStatsReport, ShuffleWritePartition, TaskColumnStats, WindowStateReport,
};
use ballista_executor::execution_engine::{ExecutionEngine, QueryStageExecutor};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::prelude::SessionConfig;
use ebbpool_datafusion::Budget;

use crate::jobs::Jobs;
use crate::scans;

/// Runs each task of another engine as a task of the budget.
pub(crate) struct Engine {
    inner: Arc<dyn ExecutionEngine>,
    budget: Budget,
    jobs: Arc<Jobs>,
}

impl Engine {
    pub(crate) fn new(inner: Arc<dyn ExecutionEngine>, budget: Budget) -> Self {
        Self { inner, budget, jobs: Arc::default() }
    }
}

impl ExecutionEngine for Engine {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        task: usize,
        partitions: Vec<usize>,
        plan: Arc<dyn ExecutionPlan>,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        let (engine, id) = (Arc::clone(&self.inner), job.clone());
        let (work_dir, config) = (work_dir.to_owned(), config.clone());
        let create = move |plan| {
            let (job, partitions) = (id.clone(), partitions.clone());
            engine.create_query_stage_exec(job, stage, task, partitions, plan, &work_dir, &config)
        };
        Ok(Arc::new(Stage {
            name: format!("job {job} stage {stage} task {task}"),
            budget: self.budget.clone(),
            jobs: Arc::clone(&self.jobs),
            job,
            plan,
            create: Box::new(create),
            inner: OnceLock::new(),
        }))
    }
}

type Create = dyn Fn(Arc<dyn ExecutionPlan>) -> Result<Arc<dyn QueryStageExecutor>> + Send + Sync;

struct Stage {
    name: String,
    budget: Budget,
    jobs: Arc<Jobs>,
    job: JobId,
    plan: Arc<dyn ExecutionPlan>,
    /// Makes `inner`, whose plan is final only once it has a context and has been admitted.
    create: Box<Create>,
    inner: OnceLock<Arc<dyn QueryStageExecutor>>,
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl QueryStageExecutor for Stage {
    async fn execute_query_stage(
        &self,
        task: usize,
        context: Arc<TaskContext>,
    ) -> Result<Vec<ShuffleWritePartition>> {
        let versions = self.jobs.versions(&self.job);
        let context = versions.pin(&context);
        let plan = scans::bind(Arc::clone(&self.plan), &context.runtime_env())?;
        let admission = self.budget.admit(&self.name, &plan, &context).await?;
        let inner = (self.create)(admission.plan())?;
        let inner = self.inner.get_or_init(|| inner);
        let written = inner.execute_query_stage(task, admission.context()).await;
        self.jobs.task_ended(&self.job);
        written.map_err(|error| {
            if admission.was_crowded_out(root_cause(&error)) {
                // The scheduler runs a task again only after an I/O error.
                io::Error::new(io::ErrorKind::OutOfMemory, error.to_string()).into()
            } else {
                error
            }
        })
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        self.inner.get().map_or_else(Vec::new, |inner| inner.collect_plan_metrics())
    }

    fn collect_runtime_stats_reports(&self) -> Vec<RuntimeStatsReport> {
        self.inner.get().map_or_else(Vec::new, |inner| inner.collect_runtime_stats_reports())
    }

    fn collect_window_state_reports(&self) -> Result<Vec<WindowStateReport>> {
        self.inner.get().map_or(Ok(Vec::new()), |inner| inner.collect_window_state_reports())
    }

    fn collect_column_stats(&self) -> Vec<TaskColumnStats> {
        self.inner.get().map_or_else(Vec::new, |inner| inner.collect_column_stats())
    }
}

/// `find_root` stops at a `BallistaError`, which does not give its source.
fn root_cause(error: &DataFusionError) -> &DataFusionError {
    let root = error.find_root();
    if let DataFusionError::External(external) = root
        && let Some(BallistaError::DataFusionError(inner)) = external.downcast_ref()
    {
        return root_cause(inner);
    }
    root
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.inner.get() {
            Some(inner) => fmt::Display::fmt(inner, f),
            None => f.write_str(&self.name),
        }
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage").field("name", &self.name).finish_non_exhaustive()
    }
}
