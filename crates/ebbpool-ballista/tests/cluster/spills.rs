//! An execution engine that adds up what its tasks spill.

use std::sync::{Arc, Mutex};

use ballista_core::JobId;
use ballista_executor::execution_engine::{
    DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor,
};
use ballista_executor::executor_process::ExecutorProcessConfig;
use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;

#[derive(Clone, Default)]
pub(crate) struct Spills(Arc<Mutex<Vec<Arc<dyn QueryStageExecutor>>>>);

impl Spills {
    pub(crate) fn watch(&self, config: ExecutorProcessConfig) -> ExecutorProcessConfig {
        ExecutorProcessConfig { override_execution_engine: Some(Arc::new(self.clone())), ..config }
    }

    /// The bytes that DataFusion's operators have spilled since the last call.
    pub(crate) fn take(&self) -> usize {
        let tasks = std::mem::take(&mut *self.0.lock().unwrap());
        let metrics = tasks.iter().flat_map(|task| task.collect_plan_metrics());
        metrics.filter_map(|operator| operator.spilled_bytes()).sum()
    }
}

impl ExecutionEngine for Spills {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        id: usize,
        outputs: Vec<usize>,
        plan: Arc<dyn ExecutionPlan>,
        folder: &str,
        config: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        let engine = DefaultExecutionEngine::new();
        let task = engine.create_query_stage_exec(job, stage, id, outputs, plan, folder, config)?;
        self.0.lock().unwrap().push(Arc::clone(&task));
        Ok(task)
    }
}
