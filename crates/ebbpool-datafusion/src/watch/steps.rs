//! The steps that one plan may take next, and the headroom for them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use datafusion::common::utils::get_available_parallelism;
use datafusion::error::{DataFusionError, Result};
use ebbpool::process::{ExtraHeadroom, Monitor};
use ebbpool::{KIB, Task};
use ebbpool_sync::Mutex;
use foldhash::HashMap;
use tokio::runtime::Handle;

/// The headroom follows the steps in this unit, so that most batches do not change it.
const UNIT: u64 = 256 * KIB;

/// Who may take a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Step {
    /// The consumer with this id may copy what it has reserved.
    Consumer(usize),
    /// Whoever reads a partition of this operator may copy the large batch that it has been given.
    Batch(usize, usize),
    /// Some operator may copy the state that it has not reported.
    Unreported,
}

/// The plans that run under one monitor. Clones share them.
#[derive(Debug, Clone)]
pub(crate) struct Watches {
    monitor: Monitor,
    running: Arc<AtomicUsize>,
}

impl Watches {
    pub(crate) fn new(monitor: Monitor) -> Self {
        Self { monitor, running: Arc::default() }
    }

    /// Starts to watch the plan that is `task`.
    pub(crate) fn watch(&self, task: &Task, hides_state: bool) -> Arc<Watch> {
        self.running.fetch_add(1, Relaxed);
        let workers = Handle::try_current().map(|runtime| runtime.metrics().num_workers());
        Arc::new(Watch {
            watches: self.clone(),
            task: task.clone(),
            threads: workers.unwrap_or_else(|_| get_available_parallelism()),
            hides_state,
            steps: Mutex::default(),
            headroom: Mutex::new(self.monitor.extra_headroom(task)),
            explained: AtomicU64::new(0),
            crowded: AtomicBool::new(false),
        })
    }
}

#[derive(Debug)]
pub(crate) struct Watch {
    watches: Watches,
    task: Task,
    /// No more steps than this are taken at once.
    threads: usize,
    /// Whether an operator may keep state that it does not report.
    hides_state: bool,
    steps: Mutex<HashMap<Step, u64>>,
    /// Apart from `steps`, which every batch locks, since growing it may purge the allocator.
    headroom: Mutex<ExtraHeadroom>,
    /// Unreported bytes that are known to be rows, and not such state. Relaxed: it is an estimate.
    explained: AtomicU64,
    /// Relaxed: it is read only after the error that follows a refusal has arrived.
    crowded: AtomicBool,
}

impl Watch {
    /// Whether it ran out of memory in a process that other plans had helped to fill.
    pub(crate) fn was_crowded(&self) -> bool {
        self.crowded.load(Relaxed)
    }

    /// Fails if the plan has been stopped, or its unreported state is too large to be copied.
    /// Otherwise it returns whether the plan should pause.
    pub(super) fn check(&self) -> Result<bool> {
        let monitor = &self.watches.monitor;
        self.task.check().map_err(|error| self.refusal(&error))?;
        if self.hides_state {
            // Any plan has some buffers, which come and go.
            let known = self.explained.load(Relaxed) + monitor.usage().headroom;
            let hidden = monitor.suspicion(&self.task).unwrap_or(0).saturating_sub(known);
            self.resize(Step::Unreported, |_| hidden)?;
        }
        Ok(monitor.should_pause())
    }

    /// What each thread could allocate now, and leave the process half of its headroom.
    pub(super) fn room_for_step(&self) -> u64 {
        let process = self.watches.monitor.usage();
        process.limit.saturating_sub(process.used + process.headroom / 2) / self.threads as u64
    }

    pub(super) fn explain(&self, bytes: u64) {
        self.explained.fetch_add(bytes, Relaxed);
    }

    /// Changes the size of a step. If there is no headroom for a larger one, the old size stays.
    pub(super) fn resize(&self, step: Step, change: impl FnOnce(u64) -> u64) -> Result<()> {
        let (before, after) = self.record(step, change);
        if before / UNIT == after / UNIT {
            return Ok(());
        }
        let mut headroom = self.headroom.lock();
        let mut sizes: Vec<u64> = self.steps.lock().values().copied().collect();
        sizes.sort_unstable();
        let at_once = sizes.into_iter().rev().take(self.threads).fold(0, u64::saturating_add);
        // The process's own headroom covers small steps.
        let wanted = at_once.saturating_sub(self.watches.monitor.usage().headroom / 4);
        match headroom.try_resize(wanted) {
            Err(error) if after > before => {
                self.record(step, |bytes| bytes.saturating_sub(after - before));
                Err(self.refusal(&error))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn reduce(&self, step: Step, bytes: u64) {
        self.resize(step, |size| size.saturating_sub(bytes)).expect("a step can always shrink");
    }

    pub(super) fn clear(&self, step: Step) {
        self.reduce(step, u64::MAX);
    }

    /// Changes the size of a step without getting headroom, and returns the old size and the new.
    pub(super) fn record(&self, step: Step, change: impl FnOnce(u64) -> u64) -> (u64, u64) {
        let mut steps = self.steps.lock();
        let before = steps.remove(&step).unwrap_or(0);
        let after = change(before);
        steps.extend((after > 0).then_some((step, after)));
        (before, after)
    }

    pub(super) fn is_alone(&self) -> bool {
        self.watches.running.load(Relaxed) == 1
    }

    pub(super) fn note_refusal(&self) {
        let process = self.watches.monitor.usage();
        if process.used > process.limit / 2 && !self.is_alone() {
            self.crowded.store(true, Relaxed);
        }
    }

    fn refusal(&self, error: &ebbpool::Error) -> DataFusionError {
        self.note_refusal();
        DataFusionError::ResourcesExhausted(error.to_string())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.watches.running.fetch_sub(1, Relaxed);
    }
}
