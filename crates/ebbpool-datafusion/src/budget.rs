use std::any::TypeId;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::object_store::ObjectStore;
use ebbpool::{Elastic, ManagerBuilder, MemoryManager};

use crate::pool::{BudgetId, TaskPool};
use crate::sharing::{Owner, Shares};
use crate::spill::SpillAreas;
use crate::store::{Blocks, CachedStore, FileCaches};
use crate::traffic::Traffic;
use crate::watch::Watches;

/// One amount of memory for DataFusion's queries, cached byte ranges and Parquet metadata.
///
/// Clones share the budget. See the [crate's example](crate).
#[derive(Debug, Clone)]
pub struct Budget {
    manager: MemoryManager,
    blocks: Blocks,
    pub(crate) id: BudgetId,
    pub(crate) file_caches: Arc<FileCaches>,
    pub(crate) spill_areas: Arc<SpillAreas>,
    pub(crate) shares: Arc<Shares>,
    pub(crate) owner: Owner,
    pub(crate) traffic: Arc<Traffic>,
    /// `None` if the process has no limit.
    pub(crate) watches: Option<Watches>,
    pub(crate) repeatable_tables: Vec<TypeId>,
}

impl Budget {
    /// A budget that holds the whole process to `bytes`, with all that DataFusion does not report.
    ///
    /// Queries and caches share what the limit leaves, as in [`new`](Self::new). A query that would
    /// pass the limit spills, or else fails with an out-of-memory error while the others go on.
    ///
    /// # Errors
    ///
    /// If the process is at that limit already.
    pub fn for_process(bytes: u64) -> Result<Self> {
        Self::build(MemoryManager::builder().process_limit(bytes))
    }

    /// A budget of `bytes` for what operators report, under the [`Elastic`] policy, in which caches
    /// always give way to queries. The process is held to its container's limit as well.
    ///
    /// To choose another policy, or to share the memory with code of your own, convert a
    /// [`MemoryManager`] with [`From`].
    ///
    /// # Errors
    ///
    /// If a [`MemoryManager`] cannot have that size.
    pub fn new(bytes: u64) -> Result<Self> {
        Self::build(MemoryManager::builder().budget(bytes).container_limit())
    }

    fn build(builder: ManagerBuilder) -> Result<Self> {
        let manager = builder.policy(Elastic::new(0.0).expect("0 is a valid fraction")).build();
        manager.map(Self::from).map_err(|error| DataFusionError::Configuration(error.to_string()))
    }

    /// Declares that scanning a table of type `T` takes nothing from it, so that a query on it may
    /// be [run again](Self::run). DataFusion's own tables of files and of memory are known to be so.
    #[must_use]
    pub fn with_repeatable_table<T: TableProvider>(mut self) -> Self {
        self.repeatable_tables.push(TypeId::of::<T>());
        self
    }

    /// The manager, for its usage and snapshots, to resize it, or to add tasks and caches.
    pub fn manager(&self) -> &MemoryManager {
        &self.manager
    }

    /// A memory pool that is one task of this budget, shown as `name` in errors and snapshots.
    pub fn memory_pool(&self, name: &str) -> Arc<dyn MemoryPool> {
        Arc::new(TaskPool::new(self.manager.heap(), self.id, name))
    }

    /// A runtime whose memory pool, and caches of footers, statistics and listings, are in this budget.
    /// [`session`](Self::session) has one, and also plans and admits its queries.
    pub fn runtime(&self) -> RuntimeEnvBuilder {
        self.adopt(RuntimeEnvBuilder::new())
    }

    /// Like [`runtime`](Self::runtime), but keeps the other settings of `runtime`.
    pub fn adopt(&self, mut runtime: RuntimeEnvBuilder) -> RuntimeEnvBuilder {
        self.file_caches.install(&mut runtime.cache_manager, &self.manager);
        runtime.with_memory_pool(self.memory_pool("datafusion"))
    }

    /// Wraps `store` so that the byte ranges read from it stay in memory that queries leave idle.
    pub fn cache(&self, store: Arc<dyn ObjectStore>) -> CachedStore {
        CachedStore::new(store, self.blocks.clone(), Arc::clone(&self.file_caches))
    }
}

impl From<MemoryManager> for Budget {
    /// Uses the manager's heap pool, and its process limit if it has one.
    fn from(manager: MemoryManager) -> Self {
        Self {
            blocks: Blocks::new(&manager),
            id: BudgetId::new(),
            file_caches: Arc::default(),
            spill_areas: Arc::default(),
            shares: Arc::default(),
            owner: Owner::default(),
            traffic: Arc::default(),
            watches: manager.monitor().cloned().map(Watches::new),
            repeatable_tables: Vec::new(),
            manager,
        }
    }
}
