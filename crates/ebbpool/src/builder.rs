//! The settings of a memory manager.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ebbpool_disk::Disk;
use ebbpool_policy::Policy;
use ebbpool_pool::{ByteSize, DEFAULT_DEADLINE, Job, Mode, Pool, ProcessUsage};
use ebbpool_process::{Monitor, MonitorBuilder};

use crate::plan::{Figure, PoolPlan, ProcessLimit, Sizing};
use crate::settings::Key;
use crate::{MemoryManager, Plan, Settings, SettingsError, SettingsErrorKind};

/// The settings of a [`MemoryManager`].
///
/// Give it a [`process_limit`](Self::process_limit) or an exact [`budget`](Self::budget), or let it
/// carve a budget out of system memory as Spark does: `(system - reserved) * fraction`.
///
/// ```
/// use std::time::Duration;
///
/// use ebbpool::{Elastic, GIB, MIB, MemoryManager};
///
/// let manager = MemoryManager::builder()
///     .system_memory(4 * GIB)
///     .reserved_memory(96 * MIB)
///     .memory_fraction(0.75)
///     .policy(Elastic::new(0.25)?)
///     .deadline(Duration::from_secs(30))
///     .build()?;
/// assert_eq!(manager.usage().budget, 3000 * MIB);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use = "there is no manager until `build` is called"]
pub struct ManagerBuilder {
    sizing: Sizing,
    deadline: Duration,
    disk: Option<Disk>,
    hook: Option<Arc<dyn Fn(Job) + Send + Sync>>,
}

impl MemoryManager {
    /// A manager of exactly `budget` bytes under [`Unified`](crate::Unified), half of it protected.
    ///
    /// # Errors
    ///
    /// If `budget` is above [`MAX_BUDGET`](crate::MAX_BUDGET).
    pub fn new(budget: u64) -> Result<Self, SettingsError> {
        Self::builder().budget(budget).build()
    }

    /// Starts on a manager with settings of your own, or Spark's.
    pub fn builder() -> ManagerBuilder {
        ManagerBuilder {
            sizing: Sizing::default(),
            deadline: DEFAULT_DEADLINE,
            disk: None,
            hook: None,
        }
    }
}

impl ManagerBuilder {
    /// Holds the whole process to `bytes`, memory that nobody reports included.
    ///
    /// A thread measures the process, and the budget is whatever the limit leaves. As unreported
    /// memory grows, the allocator returns its free pages, caches yield, operators spill and new work
    /// waits. If that is not enough, the task that is responsible fails with
    /// [`OverProcessLimit`](crate::ErrorKind::OverProcessLimit).
    ///
    /// A [`budget`](Self::budget), or one that is carved by Spark's settings, is then an upper bound.
    ///
    /// ```
    /// use ebbpool::{GIB, MemoryManager};
    ///
    /// let manager = MemoryManager::builder().process_limit(GIB).build()?;
    /// let process = manager.snapshot().process.unwrap();
    /// assert!(manager.usage().budget + process.unreported < GIB);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn process_limit(mut self, bytes: u64) -> Self {
        self.sizing.process_limit = Some(ProcessLimit::Bytes(bytes));
        self
    }

    /// A [`process_limit`](Self::process_limit) of what the process's control group allows, or else of
    /// the machine's RAM. A manager that is given no size has this limit anyway, with Spark's budget
    /// as its upper bound.
    pub fn container_limit(mut self) -> Self {
        self.sizing.process_limit = Some(ProcessLimit::System);
        self
    }

    /// The part of the process limit that is kept unused, to absorb bursts. The default is an
    /// eighth, or for a limit below 256 MiB the lesser of 32 MiB and a sixth.
    pub fn headroom(self, bytes: u64) -> Self {
        self.monitor(|monitor| monitor.headroom(bytes))
    }

    /// How the global allocator returns its free pages to the system, under a process limit. The
    /// default suits glibc. The hook runs on the monitor's thread, or on any that
    /// [refreshes](crate::process::Monitor::refresh) it.
    pub fn purge_hook(self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        self.monitor(|monitor| monitor.purge_hook(hook))
    }

    /// What the process uses, under a process limit. The default is the operating system's figure.
    /// Close to the limit the hook is called every millisecond, from any thread.
    pub fn measure_hook(self, hook: impl Fn() -> u64 + Send + Sync + 'static) -> Self {
        self.monitor(|monitor| monitor.measure_hook(hook))
    }

    /// Makes the heap budget exactly `bytes`, with no reserve, fraction or minimum.
    pub fn budget(mut self, bytes: u64) -> Self {
        self.sizing.budget = Some(bytes);
        self
    }

    /// The memory to carve the budget from: at least 1.5 times the reserve. The default is the
    /// limit of the process's control group, or else the machine's RAM, which takes the
    /// `system-memory` feature. The process is then [held to it](Self::container_limit) too.
    pub fn system_memory(self, bytes: u64) -> Self {
        self.set(Key::SYSTEM_MEMORY, "system memory", bytes)
    }

    /// The system memory to set aside for the engine itself. The default is 300 MiB.
    pub fn reserved_memory(self, bytes: u64) -> Self {
        self.set(Key::RESERVED_MEMORY, "reserved memory", bytes)
    }

    /// The part of the remaining system memory that is the budget. The default is 0.6.
    pub fn memory_fraction(self, fraction: f64) -> Self {
        self.set(Key::MEMORY_FRACTION, "memory fraction", fraction)
    }

    /// The part of each budget that execution does not evict. The default is 0.5.
    ///
    /// A [`policy`](Self::policy) of your choice takes its own fraction instead.
    pub fn storage_fraction(self, fraction: f64) -> Self {
        self.set(Key::STORAGE_FRACTION, "storage fraction", fraction)
    }

    /// The budget of the off-heap pool, which is in addition to the heap's. The default is 0.
    pub fn off_heap(self, bytes: u64) -> Self {
        let sized = self.set(Key::OFF_HEAP_SIZE, "off-heap size", bytes);
        sized.set(Key::OFF_HEAP_ENABLED, "off-heap", bytes > 0)
    }

    /// Takes from Spark's keys whatever is not set here, by an earlier call or a later one.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.sizing.settings.fall_back_on(settings);
        self
    }

    /// The rules of sharing, for both pools. The default is [`Unified`](crate::Unified), or
    /// [`Static`](crate::Static) in Spark's legacy mode.
    pub fn policy(mut self, policy: impl Policy) -> Self {
        self.sizing.policy = Some(Arc::new(policy));
        self
    }

    /// How long a request may wait for memory. The default is [`DEFAULT_DEADLINE`].
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// The disk for operators' spill files and for [`MemoryManager::cache_with_disk`].
    pub fn disk(self, disk: Disk) -> Self {
        Self { disk: Some(disk), ..self }
    }

    /// Where async calls send their I/O: see [`PoolBuilder::blocking_hook`](crate::pool::PoolBuilder::blocking_hook).
    pub fn blocking_hook(self, hook: impl Fn(Job) + Send + Sync + 'static) -> Self {
        Self { hook: Some(Arc::new(hook)), ..self }
    }

    /// Works out the sizes, their sources and any warnings, without building anything.
    ///
    /// # Errors
    ///
    /// If a setting is malformed or out of range, or memory is below its minimum.
    pub fn plan(&self) -> Result<Plan, SettingsError> {
        self.sizing.plan()
    }

    /// Builds the manager. Nothing is printed: log the warnings of [`MemoryManager::plan`].
    ///
    /// # Errors
    ///
    /// As [`plan`](Self::plan); if a budget is above [`MAX_BUDGET`](crate::MAX_BUDGET) or the
    /// policy's regions do not fit in it; or if the process is at its limit already.
    pub fn build(self) -> Result<MemoryManager, SettingsError> {
        let plan = self.plan()?;
        let heap = self.pool(&plan.heap, Mode::Heap)?;
        let off_heap = self.pool(&plan.off_heap, Mode::OffHeap)?;
        let start = |limit: &Figure| self.start_monitor(limit.bytes, &[&heap, &off_heap]);
        let monitor = plan.process_limit.as_ref().map(start).transpose()?;
        Ok(MemoryManager::from_parts([heap, off_heap], self.disk, monitor, plan))
    }

    fn start_monitor(&self, limit: u64, pools: &[&Pool]) -> Result<Monitor, SettingsError> {
        let error = |message| SettingsError::new(SettingsErrorKind::SystemMemory, message);
        let monitor = self.sizing.monitor.clone().start(limit, pools);
        let monitor = monitor.map_err(|cause| error(cause.to_string()))?;
        // A container may be full only for now, but a limit that is given is likely a mistake then.
        let ProcessUsage { limit, headroom, used, .. } = monitor.usage();
        if matches!(self.sizing.process_limit, Some(ProcessLimit::Bytes(_)))
            && used >= limit.saturating_sub(headroom)
        {
            let [limit, headroom, used] = [limit, headroom, used].map(ByteSize);
            return Err(error(format!(
                "a process limit of {limit} leaves no budget: the process uses {used} already, and \
                 {headroom} is headroom; raise the limit"
            )));
        }
        Ok(monitor)
    }

    fn monitor(mut self, set: impl FnOnce(MonitorBuilder) -> MonitorBuilder) -> Self {
        self.sizing.monitor = set(self.sizing.monitor);
        self
    }

    fn set(mut self, key: Key, name: &str, value: impl fmt::Display) -> Self {
        self.sizing.settings.set_as(key, name, value);
        self
    }

    fn pool(&self, plan: &PoolPlan, mode: Mode) -> Result<Pool, SettingsError> {
        let mut pool = Pool::builder(plan.budget.bytes).policy(plan.policy.clone());
        if let Some(hook) = self.hook.clone() {
            pool = pool.blocking_hook(move |job| hook(job));
        }
        pool.mode(mode).deadline(self.deadline).build().map_err(|error| {
            SettingsError::new(SettingsErrorKind::BadValue, format!("{mode} pool: {error}"))
        })
    }
}

impl fmt::Debug for ManagerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ManagerBuilder")
            .field("sizing", &self.sizing)
            .field("deadline", &self.deadline)
            .field("disk", &self.disk)
            .finish_non_exhaustive()
    }
}
