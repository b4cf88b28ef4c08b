use std::sync::Arc;
use std::time::Duration;

use ballista_executor::execution_engine::{DefaultExecutionEngine, ExecutionEngine};
use ballista_executor::executor_process::ExecutorProcessConfig;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use ebbpool_datafusion::Budget;

use crate::engine::Engine;
use crate::peers::Peers;
use crate::stores::Stores;

/// Puts an executor's tasks, Parquet metadata and cached byte ranges in one [`Budget`].
#[derive(Debug, Clone)]
pub struct SharedMemory {
    budget: Budget,
    cache_files: bool,
}

impl SharedMemory {
    /// Shares `budget`, and caches every object store but the file system.
    pub fn new(budget: Budget) -> Self {
        Self { budget, cache_files: false }
    }

    /// Whether to cache `file://` too, which pays on a network mount.
    #[must_use]
    pub fn with_cached_files(self, cache_files: bool) -> Self {
        Self { cache_files, ..self }
    }

    /// Changes `config` to use the budget in place of `memory_pool_size`.
    ///
    /// A runtime producer or an execution engine that `config` already has is wrapped, so set
    /// those first.
    #[must_use]
    pub fn install(self, mut config: ExecutorProcessConfig) -> ExecutorProcessConfig {
        // With any other value Ballista replaces each task's pool with its own.
        config.memory_pool_size = Some(0);

        let inner = config.override_execution_engine.take();
        let inner = inner.unwrap_or_else(|| default_engine(config.client_ttl));
        config.override_execution_engine = Some(Arc::new(Engine::new(inner, self.budget.clone())));

        let (producer, work_dir) =
            (config.override_runtime_producer.take(), config.work_dir.clone());
        let stores = Stores::new(self.budget.clone(), self.cache_files);
        config.override_runtime_producer = Some(Arc::new(move |session| {
            let runtime = match (&producer, &work_dir) {
                (Some(producer), _) => RuntimeEnvBuilder::from_runtime_env(&*producer(session)?),
                (None, Some(folder)) => {
                    // DataFusion creates the folder, but not its parents.
                    std::fs::create_dir_all(folder)?;
                    RuntimeEnvBuilder::new().with_temp_file_path(folder)
                }
                (None, None) => RuntimeEnvBuilder::new(),
            };
            let stores = stores.wrap(Arc::clone(&runtime.object_store_registry), session);
            self.budget.adopt(runtime).with_object_store_registry(stores).build_arc()
        }));
        config
    }
}

/// The engine that Ballista would have used.
fn default_engine(client_ttl_seconds: u64) -> Arc<dyn ExecutionEngine> {
    Arc::new(match client_ttl_seconds {
        0 => DefaultExecutionEngine::new(),
        seconds => DefaultExecutionEngine::with_client_pool(Arc::new(Peers::new(
            Duration::from_secs(seconds),
        ))),
    })
}
