use std::sync::Arc;

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::cache::cache_manager::CacheManagerConfig;
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use ebbpool::{Elastic, MemoryManager};
use object_store::ObjectStore;

use crate::admission::Traffic;
use crate::metadata::MetadataCaches;
use crate::pool::TaskPool;
use crate::store::{CachedStore, Ranges};

/// One amount of memory for DataFusion's queries, cached byte ranges and Parquet metadata.
///
/// Clones share the budget. See the [crate's example](crate).
#[derive(Debug, Clone)]
pub struct Budget {
    manager: MemoryManager,
    ranges: Ranges,
    metadata: Arc<MetadataCaches>,
    pub(crate) traffic: Arc<Traffic>,
}

impl Budget {
    /// A budget of `bytes` under the [`Elastic`] policy, in which caches always give way to
    /// queries.
    ///
    /// To choose another policy, or to share the memory with code of your own, convert a
    /// [`MemoryManager`] with [`From`].
    ///
    /// # Errors
    ///
    /// If a [`MemoryManager`] cannot have that size.
    pub fn new(bytes: u64) -> Result<Self> {
        let policy = Elastic::new(0.0).expect("0 is a valid fraction");
        let manager = MemoryManager::builder().budget(bytes).policy(policy).build();
        manager.map(Self::from).map_err(|error| DataFusionError::Configuration(error.to_string()))
    }

    /// The manager, for its usage and snapshots, to resize it, or to add tasks and caches.
    pub fn manager(&self) -> &MemoryManager {
        &self.manager
    }

    /// A memory pool that is one task of this budget, shown as `name` in errors and snapshots.
    pub fn memory_pool(&self, name: &str) -> Arc<dyn MemoryPool> {
        Arc::new(TaskPool::new(self.manager.heap(), name))
    }

    /// A runtime whose memory pool and Parquet metadata cache are in this budget.
    pub fn runtime(&self) -> RuntimeEnvBuilder {
        self.adopt(RuntimeEnvBuilder::new())
    }

    /// Like [`runtime`](Self::runtime), but keeps the other settings of `runtime`.
    pub fn adopt(&self, runtime: RuntimeEnvBuilder) -> RuntimeEnvBuilder {
        let caches = CacheManagerConfig::clone(&runtime.cache_manager)
            .with_file_metadata_cache(Some(self.metadata.add(&self.manager)));
        runtime.with_cache_manager(caches).with_memory_pool(self.memory_pool("datafusion"))
    }

    /// Wraps `store` so that the byte ranges read from it stay in memory that queries leave idle.
    pub fn cache(&self, store: Arc<dyn ObjectStore>) -> CachedStore {
        CachedStore::new(store, self.ranges.clone(), Arc::clone(&self.metadata))
    }
}

impl From<MemoryManager> for Budget {
    /// Uses the manager's heap pool.
    fn from(manager: MemoryManager) -> Self {
        Self {
            ranges: Ranges::new(&manager),
            metadata: Arc::new(MetadataCaches::new()),
            traffic: Arc::new(Traffic::new()),
            manager,
        }
    }
}
