//! What the handles of one task have in common.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use compact_str::CompactString;
use ebbpool_sync::atomic::AtomicBool;
use ebbpool_sync::atomic::Ordering::Relaxed;

use super::Engine;
use crate::consumer::Consumers;
use crate::error::{Error, Overrun};
use crate::spill::{Rank, Ranked};
use crate::stats::{ActivityStats, Peak, telemetry};
use crate::task_counter::{Flag, TaskCounter};

pub(crate) struct TaskState {
    pub(super) engine: Arc<Engine>,
    pub(super) counter: TaskCounter,
    /// Set under the lock. A lock-free request that misses it came before the cancellation.
    cancelled: AtomicBool,
    /// How many of its requests are in the queue. Changed under the lock.
    pub(super) waiters: AtomicU32,
    rank: Rank,

    // For reports only.
    name: CompactString,
    pub(super) consumers: Consumers,
    pub(super) peak: Peak,
    pub(super) stats: ActivityStats,
}

impl TaskState {
    /// `guarantee` takes effect when a request to be admitted is granted.
    #[inline]
    pub(crate) fn new(
        engine: Arc<Engine>,
        name: CompactString,
        weight: u64,
        limit: u64,
        guarantee: u64,
    ) -> Arc<Self> {
        let task = Arc::new(Self {
            counter: TaskCounter::new(engine.next_id(), weight, limit, guarantee),
            cancelled: AtomicBool::new(false),
            waiters: AtomicU32::new(0),
            rank: Rank::new(),
            name,
            consumers: Consumers::default(),
            peak: Peak::default(),
            stats: ActivityStats::default(),
            engine,
        });
        task.engine.reports.add_task(&task);
        task
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.counter.id()
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn held(&self) -> u64 {
        self.engine.revoke_leases();
        self.held_with_credit()
    }

    pub(crate) fn held_with_credit(&self) -> u64 {
        self.counter.figures().held
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        if let Some(monitor) = self.engine.monitor() {
            monitor.note_check(self.id());
        }
        if self.is_cancelled() { Err(Error::stopped(self.name(), self.overrun())) } else { Ok(()) }
    }

    /// Why the process's monitor has stopped it, if it has.
    pub(super) fn overrun(&self) -> Option<Overrun> {
        self.engine.monitor()?.overrun(self.id())
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_cancelled() && self.overrun().is_some()
    }

    pub(crate) fn stop(&self) {
        self.cancel();
        telemetry::stopped(&self.engine.config.name, self.name(), self.overrun());
    }

    pub(crate) fn cancel(&self) {
        let mut locked = self.engine.lock();
        self.cancelled.store(true, Relaxed);
        locked.revoke_leases();
        let tickets: Vec<_> = locked.queue().tickets_of(self.counter.id()).collect();
        tickets.into_iter().for_each(|ticket| locked.end_wait(ticket));
    }

    #[inline]
    pub(super) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }
}

impl Ranked for TaskState {
    fn counter(&self) -> &TaskCounter {
        &self.counter
    }

    #[inline]
    fn rank(&self) -> &Rank {
        &self.rank
    }
}

impl Drop for TaskState {
    fn drop(&mut self) {
        let Self { engine, counter, .. } = &*self;
        engine.reports.remove_task(counter.id());
        for flag in [Flag::Registered, Flag::Admitted] {
            if counter.has(flag) {
                engine.after_release(self, counter.clear(&engine.ledger, flag), || None);
            }
        }
    }
}
