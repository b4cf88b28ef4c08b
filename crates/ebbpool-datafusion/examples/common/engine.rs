use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::catalog::Session;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryPool, TrackConsumersPool,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{LogicalPlan, SetVariable, Statement};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
use ebbpool_datafusion::Budget;
use futures::{FutureExt, TryStreamExt};

use super::options::{EngineOptions, Pool};
use super::run::Run;

tokio::task_local! {
    /// The plans of the statement that this task is running.
    static PLANS: RefCell<Vec<Arc<dyn ExecutionPlan>>>;
}

/// A session on one of the pools.
#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) context: SessionContext,
}

impl Engine {
    pub(crate) async fn new(options: &EngineOptions) -> Result<Self> {
        if let Some(budget) = options.ebbpool()? {
            return Self::in_budget(options, &budget).await;
        }
        let bytes = usize::try_from(options.budget)?;
        let runtime = match options.pool {
            Pool::Greedy => stock(GreedyMemoryPool::new(bytes)),
            Pool::Fair => stock(FairSpillPool::new(bytes)),
            Pool::None | Pool::Ebbpool => RuntimeEnvBuilder::new(),
        };
        Self::on_runtime(options, runtime).await
    }

    pub(crate) async fn in_budget(options: &EngineOptions, budget: &Budget) -> Result<Self> {
        Self::configure(options, budget.session_with(state(options))?).await
    }

    pub(crate) async fn on_runtime(
        options: &EngineOptions,
        runtime: RuntimeEnvBuilder,
    ) -> Result<Self> {
        let state = state(options).with_runtime_env(runtime.build_arc()?);
        Self::configure(options, state.build().into()).await
    }

    async fn configure(options: &EngineOptions, context: SessionContext) -> Result<Self> {
        let recorder = Arc::new(Recorder(Arc::clone(context.state().query_planner())));
        let context =
            SessionContext::from(context.into_state_builder().with_query_planner(recorder).build());
        for (variable, value) in options.set.iter().cloned() {
            let failed = format!("cannot set {variable} to {value}");
            let set = Statement::SetVariable(SetVariable { variable, value });
            context.execute_logical_plan(LogicalPlan::Statement(set)).await.context(failed)?;
        }
        Ok(Self { context })
    }

    /// Runs a statement and passes its batches to `sink`, an empty one first. It adds the cost to
    /// `run`, and replaces its outcome.
    pub(crate) async fn run(
        &self,
        sql: &str,
        run: &mut Run,
        mut sink: impl FnMut(RecordBatch) -> Result<()>,
    ) {
        let execute = async {
            let mut batches = self.context.sql(sql).await?.execute_stream().await?;
            sink(RecordBatch::new_empty(batches.schema()))?;
            while let Some(batch) = batches.try_next().await? {
                sink(batch)?;
            }
            anyhow::Ok(())
        };
        let recorded =
            async { (AssertUnwindSafe(execute).catch_unwind().await, PLANS.with(RefCell::take)) };
        let start = Instant::now();
        let (outcome, plans) = PLANS.scope(RefCell::default(), recorded).await;
        run.seconds += start.elapsed().as_secs_f64();
        run.error = outcome.unwrap_or_else(|_| Err(anyhow!("the query panicked"))).err();
        run.add_metrics(&plans);
    }
}

fn state(options: &EngineOptions) -> SessionStateBuilder {
    let config = SessionConfig::new().with_target_partitions(options.partitions.get().into());
    SessionStateBuilder::new_with_default_features()
        .with_config(config.with_information_schema(true))
}

/// A stock pool, wrapped as `RuntimeEnvBuilder::with_memory_limit` wraps it.
fn stock(pool: impl MemoryPool) -> RuntimeEnvBuilder {
    let named_consumers = const { NonZeroUsize::new(5).unwrap() };
    let pool = TrackConsumersPool::new(pool, named_consumers);
    RuntimeEnvBuilder::new().with_memory_pool(Arc::new(pool))
}

/// Keeps each plan for its metrics. `create table as` gives no other way to get at them.
#[derive(Debug)]
struct Recorder(Arc<dyn QueryPlanner + Send + Sync>);

#[async_trait]
impl QueryPlanner for Recorder {
    async fn create_physical_plan(
        &self,
        logical: &LogicalPlan,
        session: &dyn Session,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let plan = self.0.create_physical_plan(logical, session).await?;
        let _ = PLANS.try_with(|plans| plans.borrow_mut().push(Arc::clone(&plan)));
        Ok(plan)
    }
}
