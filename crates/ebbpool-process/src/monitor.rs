//! The handles that users hold, and the one that each pool holds.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ebbpool_pool::{Error, Overrun, PoolControl, ProcessMonitor, ProcessUsage, Task};

use crate::control::{Controller, Round};
use crate::wake;

/// Holds a process to a memory limit. Clones are the same monitor.
///
/// It measures the process from a thread of its own, and works for as long as one of its pools lives.
/// Most programs need none of its calls.
#[derive(Clone)]
pub struct Monitor(pub(crate) Arc<Controller>);

impl Monitor {
    /// The latest figures.
    pub fn usage(&self) -> ProcessUsage {
        self.0.usage()
    }

    /// Purges the allocator, measures, and sets the budgets by that measurement alone, all on this
    /// thread. Call it after freeing much unreported memory, to have the budget back at once.
    ///
    /// It waits for the monitor's thread, which may be running a cached value's destructor or a
    /// cache's listener. So do not call it under a lock that those take.
    pub fn refresh(&self) {
        self.run(Round::Fresh);
    }

    /// Whether the process is growing faster than memory is being shed. Work that allocates without
    /// reserving should then pause, for a millisecond at a time, until this is `false` again.
    ///
    /// That usually takes a few milliseconds, and at most five seconds if an operator is spilling.
    pub fn should_pause(&self) -> bool {
        self.0.is_behind()
    }

    /// The unreported bytes that are put down to `task`, if it is the likeliest task to hold any.
    pub fn suspicion(&self, task: &Task) -> Option<u64> {
        let suspect = self.0.attribution.suspect()?;
        (self.0.pools.key_of(task) == Some(suspect.task)).then_some(suspect.blame)
    }

    /// Extra headroom for `task`, none to begin with.
    pub fn extra_headroom(&self, task: &Task) -> ExtraHeadroom {
        ExtraHeadroom { monitor: self.clone(), task: task.clone(), bytes: 0 }
    }

    fn run(&self, round: Round) {
        // A destructor or a listener may call this from inside a round.
        if !wake::is_shedding() {
            wake::shed(|| self.0.run(round));
        }
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Monitor").field(&self.usage()).finish()
    }
}

/// Memory that is kept unused, because a task may allocate that much at once without reserving it.
///
/// It is for code that you cannot change, such as an operator that doubles a table and reports that
/// afterwards. It comes out of the process's limit, so it lowers a budget only where the two meet.
#[derive(Debug)]
#[must_use = "the headroom is given up as soon as this is dropped"]
pub struct ExtraHeadroom {
    monitor: Monitor,
    task: Task,
    bytes: u64,
}

impl ExtraHeadroom {
    /// The bytes that are kept unused.
    pub fn size(&self) -> u64 {
        self.bytes
    }

    /// Keeps `bytes` unused from now on. Caches make way before [`Monitor::should_pause`] lets work go on.
    /// Before it fails it waits for a purge, as [`Monitor::refresh`] does.
    ///
    /// # Errors
    ///
    /// [`OverProcessLimit`](ebbpool_pool::ErrorKind::OverProcessLimit) if tasks and unreported memory
    /// leave too little. Nothing changes, and the task may go on with something smaller.
    pub fn try_resize(&mut self, bytes: u64) -> Result<(), Error> {
        let controller = &self.monitor.0;
        if let Some(less) = self.bytes.checked_sub(bytes) {
            controller.extra.fetch_sub(less, Relaxed);
        } else if !self.try_add(bytes - self.bytes) {
            // The allocator's free pages may be all that is in the way.
            self.monitor.run(Round::Thorough);
            if !self.try_add(bytes - self.bytes) {
                let overrun = controller.overrun(controller.pools.key_of(&self.task), bytes);
                return Err(PoolControl::error(&self.task, overrun));
            }
        }
        self.bytes = bytes;
        Ok(())
    }

    fn try_add(&self, more: u64) -> bool {
        let controller = &self.monitor.0;
        let taken = controller.pools.charged().0 + controller.usage().unreported;
        let room = controller.limit.target().saturating_sub(taken);
        let add = |extra: u64| extra.checked_add(more).filter(|&sum| sum <= room);
        controller.extra.fetch_update(Relaxed, Relaxed, add).is_ok()
    }
}

impl Drop for ExtraHeadroom {
    fn drop(&mut self) {
        self.monitor.0.extra.fetch_sub(self.bytes, Relaxed);
    }
}

/// The monitor, for the pool that has this index among its pools.
pub(crate) struct Link(pub(crate) Arc<Controller>, pub(crate) usize);

impl ProcessMonitor for Link {
    fn usage(&self) -> ProcessUsage {
        self.0.usage()
    }

    fn unreported(&self, task: u64) -> u64 {
        self.0.attribution.blame((self.1, task))
    }

    fn overrun(&self, task: u64) -> Option<Overrun> {
        self.0.attribution.overrun((self.1, task))
    }

    fn note_grow(&self, task: u64, bytes: u64) {
        self.0.attribution.note_work((self.1, task), bytes, false);
    }

    fn note_check(&self, task: u64) {
        self.0.attribution.note_work((self.1, task), 0, true);
    }
}
