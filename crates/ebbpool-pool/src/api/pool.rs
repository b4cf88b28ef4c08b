use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use compact_str::CompactString;
use ebbpool_policy::Layout;
use ebbpool_sync::Caller;

use super::{Account, PoolBuilder, Task, TaskBuilder};
use crate::engine::Engine;
use crate::error::Error;
use crate::stats::{Mode, ProcessUsage, Snapshot, Usage};
use crate::storage::Reclaim;

/// One budget, shared by tasks and caches. Clones refer to the same pool.
#[derive(Clone)]
pub struct Pool(pub(super) Arc<Engine>);

impl Pool {
    /// A heap pool of `budget` bytes under the default `Unified` policy.
    ///
    /// # Errors
    ///
    /// If `budget` is above [`MAX_BUDGET`](crate::MAX_BUDGET).
    pub fn new(budget: u64) -> Result<Self, Error> {
        Self::builder(budget).build()
    }

    /// Starts on a pool of `budget` bytes with settings of your own.
    pub fn builder(budget: u64) -> PoolBuilder {
        PoolBuilder::new(budget)
    }

    /// A unit of work that gets a fair share, such as a query. The name is for reports.
    pub fn task(&self, name: impl AsRef<str>) -> Task {
        self.task_builder(name).build()
    }

    /// Starts on a task with a limit, a weight or a guaranteed minimum.
    #[inline]
    pub fn task_builder(&self, name: impl AsRef<str>) -> TaskBuilder {
        TaskBuilder::new(self.clone(), CompactString::new(name))
    }

    /// Lets a cache hold storage memory, which the pool takes back through `cache`.
    ///
    /// A cache that owns its account can get the `Weak` from [`Arc::new_cyclic`].
    pub fn account(&self, name: impl AsRef<str>, cache: Weak<dyn Reclaim>) -> Account {
        Account::open(self.clone(), CompactString::new(name), cache)
    }

    /// Where this pool's memory is allocated.
    pub fn mode(&self) -> Mode {
        self.0.config().mode
    }

    /// How long a request may wait, unless its reservation says otherwise.
    pub fn deadline(&self) -> Duration {
        self.0.config().deadline
    }

    /// How the policy divides the current budget.
    pub fn layout(&self) -> Layout {
        self.0.layout()
    }

    /// The current figures. This takes idle credit back from reservations, which slows their
    /// next few calls, so read it to watch a pool and not before each request.
    pub fn usage(&self) -> Usage {
        self.0.usage()
    }

    /// The latest figures of the process, if it has a limit.
    pub fn process_usage(&self) -> Option<ProcessUsage> {
        self.0.process_usage()
    }

    /// The most that storage could hold now: Spark's `maxOnHeapStorageMemory`.
    pub fn storage_ceiling(&self) -> u64 {
        let layout = self.layout();
        layout.storage.saturating_sub(if layout.shared { self.usage().execution } else { 0 })
    }

    /// Every task, reservation and cache, with its peaks and what has happened to it.
    pub fn snapshot(&self) -> Snapshot {
        self.0.snapshot()
    }

    /// Changes the budget of a live pool, in either direction.
    ///
    /// To fit a lower budget it evicts blocks, protected or not, and then spills idle operators on
    /// this thread and asks busy ones to spill. What is still over shows as [`Usage::debt`], and
    /// nothing is granted until that is paid. In a process with a limit, the pool has this budget or
    /// what the limit leaves, whichever is less.
    ///
    /// # Errors
    ///
    /// If `budget` is above [`MAX_BUDGET`](crate::MAX_BUDGET). Nothing changes.
    pub fn resize(&self, budget: u64) -> Result<(), Error> {
        self.0.resize(budget)
    }

    /// Runs `work` through the [blocking hook](PoolBuilder::blocking_hook), or in place if there
    /// is none or it has no thread to spare. A panic in `work` resumes in the caller.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.0.run_blocking(Caller::Async, self.deadline(), work).await
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("name", &self.0.config().name)
            .field("policy", &self.0.policy())
            .field("budget", &self.layout().budget())
            .finish_non_exhaustive()
    }
}
