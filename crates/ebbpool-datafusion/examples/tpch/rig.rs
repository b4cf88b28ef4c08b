//! An engine whose tables are in a metered store.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use datafusion::error::DataFusionError;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::ObjectStore;
use datafusion::prelude::ParquetReadOptions;
use ebbpool_datafusion::Budget;

use crate::answer::Answer;
use crate::common::{Engine, EngineOptions, Pool, Run};
use crate::data;
use crate::options::Options;
use crate::queries::Query;
use crate::store::{Link, MeteredStore};

const STORE_URL: &str = "tpch://tables";

/// One query's run, what it returned and what it read.
#[derive(Debug, Default)]
pub(crate) struct Trial {
    pub(crate) run: Run,
    pub(crate) answer: Answer,
    pub(crate) fetched: u64,
}

impl Trial {
    /// Whether it ran out of memory before its first row.
    pub(crate) fn can_be_repeated(&self) -> bool {
        let cause = self.run.error.as_ref().and_then(|it| it.downcast_ref::<DataFusionError>());
        self.answer.is_empty()
            && cause
                .is_some_and(|e| matches!(e.find_root(), DataFusionError::ResourcesExhausted(_)))
    }
}

pub(crate) struct Rig {
    engine: Engine,
    store: Arc<MeteredStore>,
    scale: f64,
}

impl Rig {
    pub(crate) async fn new(options: &Options, folder: &Path) -> Result<Self> {
        let total = options.engine.budget;
        let cache_bytes = (total as f64 * options.split.unwrap_or(0.0) / 100.0) as u64;
        let queries = EngineOptions { budget: total - cache_bytes, ..options.engine.clone() };
        let budget = queries.ebbpool()?;
        let engine = match &budget {
            Some(budget) if options.plain => Engine::on_runtime(&queries, budget.runtime()).await?,
            Some(budget) => Engine::in_budget(&queries, budget).await?,
            None => Engine::new(&queries).await?,
        };
        let latency = Duration::from_millis(options.latency.into());
        let link =
            options.slow_store.then(|| Link::new(latency, options.bandwidth.get() as f64 * 1e6));
        let store = Arc::new(MeteredStore::new(folder, link)?);
        let tables: Arc<dyn ObjectStore> = match (options.split, budget) {
            // A stock session would pay for a check at each read, which is no fault of the split.
            (Some(_), _) if cache_bytes > 0 => {
                Arc::new(Budget::new(cache_bytes)?.cache(store.clone()).immutable())
            }
            // Local files are in the operating system's cache already.
            (None, Some(budget)) if options.slow_store => Arc::new(budget.cache(store.clone())),
            _ => store.clone(),
        };
        Self { engine, store, scale: options.scale }.with_tables(tables).await
    }

    /// Stock DataFusion with no limit, whose answers are taken to be right.
    pub(crate) async fn unbounded(options: &Options, folder: &Path) -> Result<Self> {
        let stock = EngineOptions {
            pool: Pool::None,
            memory: None,
            set: Vec::new(),
            ..options.engine.clone()
        };
        let (engine, store) =
            (Engine::new(&stock).await?, Arc::new(MeteredStore::new(folder, None)?));
        Self { engine, store: store.clone(), scale: options.scale }.with_tables(store).await
    }

    async fn with_tables(self, tables: Arc<dyn ObjectStore>) -> Result<Self> {
        let context = &self.engine.context;
        context.register_object_store(ObjectStoreUrl::parse(STORE_URL)?.as_ref(), tables);
        for (table, _) in data::TABLES {
            let url = format!("{STORE_URL}/{table}.parquet");
            context.register_parquet(table, url, ParquetReadOptions::default()).await?;
        }
        Ok(self)
    }

    pub(crate) async fn run(&self, query: Query) -> Trial {
        let mut trial = Trial::default();
        self.run_again(query, &mut trial).await;
        trial
    }

    /// Adds the cost of another attempt to `trial`, and replaces its outcome.
    pub(crate) async fn run_again(&self, query: Query, trial: &mut Trial) {
        let Trial { run, answer, fetched } = trial;
        self.engine.run(&query.sql(self.scale), run, |batch| answer.push(query, batch)).await;
        *fetched += self.store.take_fetched();
    }

    /// What a user who knows DataFusion would set after running out of memory.
    pub(crate) async fn economise(&self) -> Result<()> {
        let context = &self.engine.context;
        context.sql("set datafusion.optimizer.prefer_hash_join = false").await?;
        context.runtime_env().disk_manager.set_max_spill_merge_fan_in(4);
        Ok(())
    }
}
