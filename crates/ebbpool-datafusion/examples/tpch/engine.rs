//! DataFusion on one of the three pools.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::DataFusionError;
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryPool, TrackConsumersPool,
};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::*;
use ebbpool_datafusion::Budget;
use futures::{Stream, TryStreamExt};
use object_store::ObjectStore;

use crate::answer::Answer;
use crate::queries::Query;
use crate::store::{Link, MeteredStore};
use crate::{Options, Pool, data};

const STORE_URL: &str = "tpch://tables";

/// What became of one query.
#[derive(Debug, Default)]
pub(crate) struct Run {
    pub(crate) answer: Answer,
    pub(crate) error: Option<anyhow::Error>,
    pub(crate) seconds: f64,
    pub(crate) spilled: usize,
    pub(crate) fetched: u64,
    pub(crate) attempts: usize,
}

impl Run {
    /// Whether it ran out of memory before its first row.
    pub(crate) fn can_be_repeated(&self) -> bool {
        let cause = self.error.as_ref().and_then(|error| error.downcast_ref::<DataFusionError>());
        self.answer.is_empty()
            && cause
                .is_some_and(|e| matches!(e.find_root(), DataFusionError::ResourcesExhausted(_)))
    }
}

pub(crate) struct Engine {
    context: SessionContext,
    store: Arc<MeteredStore>,
    /// Set if queries go through [`Budget::run`].
    runner: Option<Budget>,
    scale: f64,
}

impl Engine {
    pub(crate) async fn new(options: &Options, folder: &Path) -> Result<Self> {
        let cache_bytes = (options.budget as f64 * options.split.unwrap_or(0.0) / 100.0) as u64;
        let query_bytes = options.budget - cache_bytes;
        let stock_bytes = usize::try_from(query_bytes)?;
        let (runtime, budget) = match options.pool {
            Pool::Greedy => (stock(GreedyMemoryPool::new(stock_bytes)), None),
            Pool::Fair => (stock(FairSpillPool::new(stock_bytes)), None),
            Pool::Ebbpool => {
                let budget = Budget::new(query_bytes)?;
                (budget.runtime(), Some(budget))
            }
        };
        let cache = match options.split {
            Some(_) => (cache_bytes > 0).then(|| Budget::new(cache_bytes)).transpose()?,
            // Local files are in the operating system's cache already.
            None => budget.clone().filter(|_| options.slow_store),
        };
        let latency = Duration::from_millis(options.latency.into());
        let link =
            options.slow_store.then(|| Link::new(latency, options.bandwidth.get() as f64 * 1e6));

        let mut config = config(options);
        for (key, value) in &options.set {
            config.options_mut().set(key, value)?;
        }
        let context = SessionContext::new_with_config_rt(config, runtime.build_arc()?);
        let store = Arc::new(MeteredStore::new(folder, link)?);
        let tables: Arc<dyn ObjectStore> = match cache {
            Some(cache) => Arc::new(cache.cache(store.clone())),
            None => store.clone(),
        };
        register(&context, tables).await?;
        Ok(Self { context, store, runner: budget.filter(|_| !options.plain), scale: options.scale })
    }

    /// Stock DataFusion with no limit, whose answers are taken to be right.
    pub(crate) async fn unbounded(options: &Options, folder: &Path) -> Result<Self> {
        let context = SessionContext::new_with_config(config(options));
        let store = Arc::new(MeteredStore::new(folder, None)?);
        register(&context, store.clone()).await?;
        Ok(Self { context, store, runner: None, scale: options.scale })
    }

    pub(crate) async fn run(&self, query: Query) -> Run {
        let mut run = Run::default();
        self.run_again(query, &mut run).await;
        run
    }

    /// Adds the cost of another attempt to `run`, and replaces its outcome.
    pub(crate) async fn run_again(&self, query: Query, run: &mut Run) {
        let start = Instant::now();
        run.error = self.execute(query, run).await.err();
        run.seconds += start.elapsed().as_secs_f64();
        run.fetched += self.store.take_fetched();
    }

    /// What a user who knows DataFusion would set after running out of memory.
    pub(crate) async fn economise(&self) -> Result<()> {
        self.context.sql("set datafusion.optimizer.prefer_hash_join = false").await?;
        self.context.runtime_env().disk_manager.set_max_spill_merge_fan_in(4);
        Ok(())
    }

    async fn execute(&self, query: Query, run: &mut Run) -> Result<()> {
        let frame = self.context.sql(&query.sql(self.scale)).await?;
        let answer = &mut run.answer;
        if let Some(budget) = &self.runner {
            let mut rows = budget.run(frame);
            let outcome = read(query, &mut rows, answer).await;
            run.attempts += rows.attempts();
            run.spilled += rows.metrics().spilled_bytes().unwrap_or(0);
            return outcome;
        }
        run.attempts += 1;
        let plan = frame.create_physical_plan().await?;
        let rows = execute_stream(Arc::clone(&plan), self.context.task_ctx())?;
        let outcome = read(query, rows, answer).await;
        plan.apply(|node| {
            run.spilled += node.metrics().and_then(|m| m.spilled_bytes()).unwrap_or(0);
            Ok(TreeNodeRecursion::Continue)
        })?;
        outcome
    }
}

async fn read(
    query: Query,
    mut rows: impl Stream<Item = Result<RecordBatch, DataFusionError>> + Unpin,
    answer: &mut Answer,
) -> Result<()> {
    while let Some(batch) = rows.try_next().await? {
        answer.push(query, batch)?;
    }
    Ok(())
}

/// A stock pool, wrapped as `RuntimeEnvBuilder::with_memory_limit` wraps it.
fn stock(pool: impl MemoryPool) -> RuntimeEnvBuilder {
    let named_consumers = const { NonZeroUsize::new(5).unwrap() };
    let pool = TrackConsumersPool::new(pool, named_consumers);
    RuntimeEnvBuilder::new().with_memory_pool(Arc::new(pool))
}

fn config(options: &Options) -> SessionConfig {
    SessionConfig::new().with_target_partitions(options.partitions.get().into())
}

async fn register(context: &SessionContext, store: Arc<dyn ObjectStore>) -> Result<()> {
    context.register_object_store(ObjectStoreUrl::parse(STORE_URL)?.as_ref(), store);
    for (table, _) in data::TABLES {
        let url = format!("{STORE_URL}/{table}.parquet");
        context.register_parquet(table, url, ParquetReadOptions::default()).await?;
    }
    Ok(())
}
