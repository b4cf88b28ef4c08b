//! A heap pool and an off-heap pool, behind one handle.

use std::sync::Arc;

use ebbpool_disk::Disk;
use ebbpool_eviction::{Cache, CacheBuilder, CacheError, Codec, Evictor, Key};
use ebbpool_pool::{Error, Mode, Pool, Snapshot, Task, TaskBuilder, Usage};
use ebbpool_process::Monitor;

use crate::Plan;

/// The memory of one engine: a heap pool, an off-heap pool and perhaps a disk. Clones share them.
///
/// The methods that make tasks and caches, report and resize are those of the heap pool.
/// [`off_heap`](Self::off_heap) gives the other pool, which has a budget of its own.
#[derive(Clone, Debug)]
pub struct MemoryManager(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    heap: Pool,
    off_heap: Pool,
    disk: Option<Disk>,
    monitor: Option<Monitor>,
    plan: Plan,
}

impl MemoryManager {
    pub(crate) fn from_parts(
        [heap, off_heap]: [Pool; 2],
        disk: Option<Disk>,
        monitor: Option<Monitor>,
        plan: Plan,
    ) -> Self {
        Self(Arc::new(Inner { heap, off_heap, disk, monitor, plan }))
    }

    /// A unit of work that gets a fair share, such as a query. The name is for reports.
    #[inline]
    pub fn task(&self, name: impl AsRef<str>) -> Task {
        self.heap().task(name)
    }

    /// Starts on a task with a limit, a weight or a guaranteed minimum.
    pub fn task_builder(&self, name: impl AsRef<str>) -> TaskBuilder {
        self.heap().task_builder(name)
    }

    /// A new cache that fills idle memory, and drops the blocks that it evicts.
    pub fn cache<K: Key, V: Send + Sync + 'static>(&self, evictor: impl Evictor) -> Cache<K, V> {
        Cache::new(self.heap(), evictor)
    }

    /// A new cache that moves the blocks that it evicts to the manager's disk, through `codec`.
    ///
    /// # Errors
    ///
    /// [`CacheError::NoDisk`] if the manager was built without a [disk](crate::ManagerBuilder::disk).
    pub fn cache_with_disk<K: Key, V: Send + Sync + 'static>(
        &self,
        evictor: impl Evictor,
        codec: impl Codec<V>,
    ) -> Result<Cache<K, V>, CacheError> {
        let disk = self.disk().ok_or(CacheError::NoDisk)?;
        Ok(self.cache_builder(evictor).disk(disk.clone(), codec).build())
    }

    /// Starts on a cache with a name, datasets, a listener or a disk.
    pub fn cache_builder<K: Key, V: Send + Sync + 'static>(
        &self,
        evictor: impl Evictor,
    ) -> CacheBuilder<K, V> {
        Cache::builder(self.heap(), evictor)
    }

    /// The current figures: see [`Pool::usage`].
    pub fn usage(&self) -> Usage {
        self.heap().usage()
    }

    /// Every task, reservation and cache: see [`Pool::snapshot`].
    pub fn snapshot(&self) -> Snapshot {
        self.heap().snapshot()
    }

    /// Changes the budget while it is in use: see [`Pool::resize`].
    ///
    /// # Errors
    ///
    /// If `budget` is above [`MAX_BUDGET`](crate::MAX_BUDGET). Nothing changes.
    pub fn resize(&self, budget: u64) -> Result<(), Error> {
        self.heap().resize(budget)
    }

    /// The pool for memory from the global allocator.
    #[inline]
    pub fn heap(&self) -> &Pool {
        &self.0.heap
    }

    /// The pool for memory straight from the operating system. Its budget is 0 unless one was
    /// [given](crate::ManagerBuilder::off_heap).
    #[inline]
    pub fn off_heap(&self) -> &Pool {
        &self.0.off_heap
    }

    /// The pool of `mode`.
    #[inline]
    pub fn pool(&self, mode: Mode) -> &Pool {
        match mode {
            Mode::Heap => self.heap(),
            Mode::OffHeap => self.off_heap(),
        }
    }

    /// The disk for spill files, if the manager was built with one.
    pub fn disk(&self) -> Option<&Disk> {
        self.0.disk.as_ref()
    }

    /// What holds the process to its [limit](crate::ManagerBuilder::process_limit), if it has one.
    pub fn monitor(&self) -> Option<&Monitor> {
        self.0.monitor.as_ref()
    }

    /// The sizes that it was built with, their sources and any warnings about its settings.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }
}
