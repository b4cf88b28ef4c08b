use std::sync::Arc;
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

/// Runs each task of another engine as a task of the budget.
pub(crate) struct Engine {
    inner: Arc<dyn ExecutionEngine>,
    budget: Budget,
}

impl Engine {
    pub(crate) fn new(inner: Arc<dyn ExecutionEngine>, budget: Budget) -> Self {
        Self { inner, budget }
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
        Ok(Arc::new(Stage {
            name: format!("job {job} stage {stage} task {task}"),
            budget: self.budget.clone(),
            plan: Arc::clone(&plan),
            inner: self
                .inner
                .create_query_stage_exec(job, stage, task, partitions, plan, work_dir, config)?,
        }))
    }
}

#[derive(Debug)]
struct Stage {
    name: String,
    budget: Budget,
    plan: Arc<dyn ExecutionPlan>,
    inner: Arc<dyn QueryStageExecutor>,
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl QueryStageExecutor for Stage {
    async fn execute_query_stage(
        &self,
        task: usize,
        context: Arc<TaskContext>,
    ) -> Result<Vec<ShuffleWritePartition>> {
        let admission = self.budget.admit(&self.name, &self.plan, &context).await?;
        self.inner.execute_query_stage(task, admission.context()).await.map_err(|error| {
            if admission.was_crowded_out(root_cause(&error)) {
                // The scheduler runs a task again only after an I/O error.
                io::Error::new(io::ErrorKind::OutOfMemory, error.to_string()).into()
            } else {
                error
            }
        })
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        self.inner.collect_plan_metrics()
    }

    fn collect_runtime_stats_reports(&self) -> Vec<RuntimeStatsReport> {
        self.inner.collect_runtime_stats_reports()
    }

    fn collect_window_state_reports(&self) -> Result<Vec<WindowStateReport>> {
        self.inner.collect_window_state_reports()
    }

    fn collect_column_stats(&self) -> Vec<TaskColumnStats> {
        self.inner.collect_column_stats()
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
        fmt::Display::fmt(&self.inner, f)
    }
}
