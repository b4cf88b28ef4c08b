use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64 as Counter};
use std::sync::{Arc, Weak};
use std::time::Duration;

use compact_str::CompactString;
use dashmap::DashMap;
use ebbpool_policy::{Layout, Policy};
use ebbpool_sync::atomic::AtomicU64;
use ebbpool_sync::{AsymmetricFence, CachePadded, Mutex};

use crate::accounting::{Alert, Ledger, Side};
use crate::arbiter::Books;
use crate::blocking::Hook;
use crate::builder::lay_out;
use crate::report::{Peak, Survey, Tally, telemetry};
use crate::spill::Roster;
use crate::storage::Accounts;
use crate::task::TaskState;
use crate::{Account, Error, PoolBuilder, Reclaim, Snapshot, Task, TaskBuilder, Usage};

/// Where the memory that a pool counts is allocated.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "kebab-case"))]
pub enum Mode {
    /// From the global allocator.
    #[default]
    Heap,
    /// Straight from the operating system.
    OffHeap,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Heap => "heap",
            Self::OffHeap => "off-heap",
        })
    }
}

/// One budget, shared by tasks and caches. Clones refer to the same pool.
#[derive(Clone)]
pub struct Pool(pub(crate) Arc<Shared>);

/// Everything that a pool's handles have in common.
pub(crate) struct Shared {
    pub(crate) ledger: Ledger,
    /// While a lease is open, no less than its task holds for each unit of weight. It falls only
    /// when every lease is closed.
    pub(crate) lease_mark: CachePadded<AtomicU64>,
    pub(crate) books: CachePadded<Mutex<Books>>,
    pub(crate) policy: Box<dyn Policy>,
    pub(crate) fence: AsymmetricFence,
    pub(crate) accounts: Accounts,
    pub(crate) roster: Roster,
    pub(crate) deadline: Duration,
    pub(crate) hook: Option<Hook>,
    pub(crate) mode: Mode,

    // For reports only.
    pub(crate) name: CompactString,
    pub(crate) tasks: DashMap<u64, Weak<TaskState>, foldhash::fast::RandomState>,
    pub(crate) ids: CachePadded<Counter>,
    pub(crate) tally: CachePadded<Tally>,
    pub(crate) peak_execution: Peak,
    pub(crate) peak_storage: Peak,
    pub(crate) last_survey: Mutex<Option<Survey>>,
    pub(crate) policy_panicked: AtomicBool,
}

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
        Account::open(self.0.clone(), CompactString::new(name), cache)
    }

    /// Where this pool's memory is allocated.
    pub fn mode(&self) -> Mode {
        self.0.mode
    }

    /// How long a request may wait, unless its reservation says otherwise.
    pub fn deadline(&self) -> Duration {
        self.0.deadline
    }

    /// How the policy divides the current budget.
    pub fn layout(&self) -> Layout {
        self.0.ledger.layout()
    }

    /// The current figures. This takes idle credit back from reservations, which slows their
    /// next few calls, so read it to watch a pool and not before each request.
    pub fn usage(&self) -> Usage {
        let mut arbiter = self.0.arbiter();
        arbiter.settle();
        self.0.ledger.usage()
    }

    /// The most that storage could hold now: Spark's `maxOnHeapStorageMemory`.
    pub fn storage_ceiling(&self) -> u64 {
        let layout = self.layout();
        layout.storage.saturating_sub(if layout.shared { self.usage().execution } else { 0 })
    }

    /// Every task, reservation and cache, with its peaks and what has happened to it.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::take(self)
    }

    /// Changes the budget of a live pool, in either direction.
    ///
    /// Blocks are evicted, protected or not, until use fits a lower budget. What is still over
    /// shows as [`Usage::debt`]: nothing is granted until releases and spills have paid it.
    ///
    /// # Errors
    ///
    /// If `budget` is above [`MAX_BUDGET`](crate::MAX_BUDGET). Nothing changes.
    pub fn resize(&self, budget: u64) -> Result<(), Error> {
        let layout = lay_out(&*self.0.policy, budget, Some(self.layout()))?;
        let mut arbiter = self.0.arbiter();
        arbiter.settle();
        self.0.ledger.resize(layout);
        arbiter.rouse_all();
        drop(arbiter);
        self.0.evict_debt(true);
        telemetry::resized(&self.0, budget);
        Ok(())
    }

    /// Runs `work` through the [blocking hook](PoolBuilder::blocking_hook), or in place if there
    /// is none. A panic in `work` resumes in the caller.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.0.run_blocking(work).await
    }
}

impl Shared {
    /// A number that is higher than any given out before.
    #[inline]
    pub(crate) fn next_id(&self) -> u64 {
        self.ids.fetch_add(1, Relaxed)
    }

    /// Takes back all lease credit, so that the shared figures are exact.
    pub(crate) fn settle(&self) {
        if self.ledger.free(Side::Execution).has(Alert::Leases) {
            self.arbiter().settle();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("name", &self.0.name)
            .field("policy", &self.0.policy)
            .field("budget", &self.layout().budget())
            .finish_non_exhaustive()
    }
}
