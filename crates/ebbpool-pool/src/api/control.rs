use std::fmt;
use std::sync::{Arc, Weak};

use super::{Pool, Task};
use crate::engine::Engine;
use crate::error::{Error, Overrun};
use crate::monitor::ProcessMonitor;
use crate::stats::Usage;

/// What a [`ProcessMonitor`] may do to a pool. It does not keep the pool alive, and every call on a
/// pool that has gone does nothing.
#[derive(Clone)]
pub struct PoolControl(Weak<Engine>);

impl PoolControl {
    /// Control of `pool`.
    pub fn new(pool: &Pool) -> Self {
        Self(Arc::downgrade(&pool.0))
    }

    /// Gives the pool its monitor, which it then keeps alive.
    ///
    /// # Errors
    ///
    /// If it has one already.
    pub fn attach(&self, monitor: impl ProcessMonitor) -> Result<(), Error> {
        self.0.upgrade().map_or(Ok(()), |engine| engine.attach(Box::new(monitor)))
    }

    /// The pool's figures, with idle credit counted as execution. This takes no lock.
    pub fn usage(&self) -> Usage {
        self.with(|engine| engine.usage_with_credit())
    }

    /// The budget that the pool was built with or resized to.
    pub fn given_budget(&self) -> u64 {
        self.with(|engine| engine.given_budget())
    }

    /// Holds the budget to at most `bytes`, and drops the cached blocks that no longer fit. It
    /// does no I/O. A size that the policy cannot lay out changes nothing.
    pub fn allow(&self, bytes: u64) {
        self.with(|engine| drop(engine.allow(bytes)));
    }

    /// Drops `bytes` of cached blocks, or as many as it can, whatever the budget. It does no I/O.
    /// Returns whether there were any.
    pub fn evict(&self, bytes: u64) -> bool {
        self.with(|engine| engine.evict_up_to(bytes))
    }

    /// Asks busy operators to pay the debt, and returns whether an idle one could pay some.
    pub fn ask_for_debt(&self) -> bool {
        self.with(|engine| engine.ask_for_debt().is_some())
    }

    /// Spills idle operators on this thread until the debt is paid.
    pub fn spill_debt(&self) {
        self.with(|engine| engine.spill_debt());
    }

    /// Sends the pool's gauges, and the process's, to `metrics`.
    pub fn publish_gauges(&self) {
        self.with(|engine| engine.publish_gauges());
    }

    /// What a task holds, idle credit included, or `None` if it has ended.
    pub fn held(&self, task: u64) -> Option<u64> {
        self.with(|engine| Some(engine.task(task)?.held_with_credit()))
    }

    /// The id of every living task.
    pub fn tasks(&self) -> Vec<u64> {
        self.with(|engine| engine.task_ids())
    }

    /// Cancels a task. Its errors then tell of the monitor's [`overrun`](ProcessMonitor::overrun).
    pub fn stop(&self, task: u64) {
        self.with(|engine| engine.task(task).iter().for_each(|task| task.stop()));
    }

    /// The id of `task`, if it belongs to this pool.
    pub fn id_of(&self, task: &Task) -> Option<u64> {
        std::ptr::eq(task.0.engine(), self.0.as_ptr()).then(|| task.0.id())
    }

    /// The error of a task that cannot go on for the sake of its process.
    pub fn error(task: &Task, overrun: Overrun) -> Error {
        Error::stopped(task.name(), Some(overrun))
    }

    fn with<T: Default>(&self, call: impl FnOnce(&Engine) -> T) -> T {
        self.0.upgrade().map_or_else(T::default, |engine| call(&engine))
    }
}

impl fmt::Debug for PoolControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolControl").finish_non_exhaustive()
    }
}
