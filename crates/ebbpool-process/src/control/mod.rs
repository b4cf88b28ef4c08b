//! One round of the monitor: measure, purge, move the budgets, spill, and at last stop a task.

mod pools;
mod stopping;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ebbpool_pool::{Overrun, ProcessUsage};

pub(crate) use self::pools::Pools;
use self::stopping::Stopping;
use crate::attribution::{self, Attribution, TaskKey};
use crate::estimate::{Estimate, Reading};
use crate::limit::Limit;
use crate::poller::{self, Polled};
use crate::purging::Purging;
use crate::{allocator, wake};

/// A round evicts and measures again at most this often before it lets paused work go on.
const MOST_PASSES: usize = 6;
/// Work pauses for a spill for at most this long.
const LONGEST_SPILL: Duration = Duration::from_secs(5);
/// Threads send in their counts this often, even if unreported memory does not move.
const LONGEST_EPOCH: Duration = Duration::from_millis(100);
/// Blame is worked out this often, or less often if it takes this long for each task.
const BLAME_INTERVAL: Duration = Duration::from_millis(5);
const BLAME_INTERVAL_PER_TASK: Duration = Duration::from_micros(10);

/// How the process is measured, and how its allocator gives memory back.
#[derive(Clone)]
pub(crate) struct Hooks {
    pub(crate) measure: Arc<dyn Fn() -> Option<u64> + Send + Sync>,
    pub(crate) purge: Arc<dyn Fn() + Send + Sync>,
}

/// How much trouble a round takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Round {
    Routine,
    /// It purges first, unless that has only just been done.
    Thorough,
    /// It purges first, and forgets the recent peak.
    Fresh,
}

pub(crate) struct Controller {
    pub(crate) limit: Limit,
    pub(crate) pools: Pools,
    pub(crate) attribution: Attribution,
    /// The extra headroom that tasks have asked for.
    pub(crate) extra: AtomicU64,
    hooks: Hooks,
    used: AtomicU64,
    unreported: AtomicU64,
    /// What the process may be expected to use before work pauses.
    allowed: AtomicU64,
    /// When the next measurement is due, in microseconds from `start`.
    due: AtomicU64,
    start: Instant,
    state: Mutex<State>,
}

struct State {
    estimate: Estimate,
    purging: Purging,
    stopping: Stopping,
    spiller: Option<(JoinHandle<()>, Instant)>,
    /// The unreported memory at the start of the attribution's epoch, and that time.
    epoch: (u64, Instant),
    next_blame: Instant,
    used_at_gauges: u64,
}

impl Controller {
    pub(crate) fn new(limit: Limit, pools: Pools, hooks: Hooks) -> Self {
        let start = Instant::now();
        let state = State {
            estimate: Estimate::new(limit),
            purging: Purging::new(limit, start),
            stopping: Stopping::default(),
            spiller: None,
            epoch: (0, start),
            next_blame: start,
            used_at_gauges: 0,
        };
        let [extra, used, unreported, allowed, due] = [0; 5].map(AtomicU64::new);
        let (attribution, state) = (Attribution::new(), Mutex::new(state));
        Self {
            limit,
            pools,
            attribution,
            extra,
            hooks,
            used,
            unreported,
            allowed,
            due,
            start,
            state,
        }
    }

    pub(crate) fn usage(&self) -> ProcessUsage {
        let mut usage = ProcessUsage::default();
        (usage.limit, usage.headroom) = (self.limit.bytes, self.limit.headroom);
        (usage.used, usage.unreported) = (self.used.load(Relaxed), self.unreported.load(Relaxed));
        usage
    }

    /// `task` is `None` if it belongs to another pool.
    pub(crate) fn overrun(&self, task: Option<TaskKey>, step: u64) -> Overrun {
        let held = task.and_then(|task| self.pools.held(task)).unwrap_or(0);
        let unreported = task.map_or(0, |task| self.attribution.blame(task));
        Overrun { process: self.usage(), held, unreported, step }
    }

    /// Whether the process has grown further than the last round allowed. If the next round is
    /// late, this measures.
    pub(crate) fn is_behind(&self) -> bool {
        let is_late = self.micros(Instant::now()) > self.due.load(Relaxed);
        let used = if is_late { self.measure() } else { self.used.load(Relaxed) };
        let gap = self.allowed.load(Relaxed).checked_sub(used + self.extra.load(Relaxed));
        match gap {
            Some(gap) if is_late => self.schedule(gap),
            Some(_) => {}
            None => wake::wake(),
        }
        gap.is_none()
    }

    /// Returns how much the process may grow before the next round.
    pub(crate) fn run(&self, round: Round) -> u64 {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let state = &mut *state;
        if round == Round::Fresh {
            state.estimate.forget_peak();
        }
        let must_purge = match round {
            Round::Routine => false,
            Round::Thorough => state.purging.is_affordable(Instant::now()),
            Round::Fresh => true,
        };
        let (mut reading, mut is_settled) = self.shed(state, must_purge);
        self.assign_blame(state, round != Round::Routine);
        let is_spilling = self.spill(state);
        let is_unwinding = state.stopping.is_unwinding(&self.pools);
        if is_settled && !is_unwinding && self.victim(state, &reading, is_spilling).is_some() {
            // Only fresh figures may fail a task.
            (reading, is_settled) = self.shed(state, true);
            self.assign_blame(state, true);
            if let Some(task) = self.victim(state, &reading, is_spilling).filter(|_| is_settled) {
                self.attribution.note_stopped(task, self.overrun(Some(task), 0));
                state.stopping.stop(task, &self.pools);
            }
        }
        if reading.used.abs_diff(state.used_at_gauges) > self.limit.step() / 8 {
            state.used_at_gauges = reading.used;
            self.pools.publish_gauges();
        }

        // While memory is on its way back, work waits for it. Otherwise waiting would gain nothing.
        let waits = !is_settled || is_spilling || state.stopping.is_unwinding(&self.pools);
        let further = if waits { 0 } else { reading.expected() + self.limit.headroom / 8 };
        let allowed = self.limit.pause_level().max(further);
        self.allowed.store(allowed, Relaxed);
        let gap = allowed.saturating_sub(reading.expected());
        self.schedule(gap);
        gap
    }

    /// Purges and evicts as need be. Returns the last reading, and whether no more can be evicted.
    fn shed(&self, state: &mut State, must_purge: bool) -> (Reading, bool) {
        let mut reading = self.read();
        if state.purging.is_due(&reading, Instant::now()) || must_purge {
            reading = self.purge(state, &reading);
        }
        for _ in 0..MOST_PASSES {
            if let Some(room) = state.estimate.update(&reading, Instant::now()) {
                self.pools.allow(room);
            }
            self.unreported.store(state.estimate.unreported(), Relaxed);
            let room = state.estimate.room();
            if reading.execution + reading.storage <= room {
                return (reading, true);
            }
            if !self.pools.evict_to(room) && self.pools.charged().1 >= reading.storage {
                return (reading, true);
            }
            // What has been evicted is still resident.
            let after = self.purge(state, &reading);
            state.estimate.note_eviction([&reading, &after]);
            reading = after;
        }
        (reading, false)
    }

    fn purge(&self, state: &mut State, before: &Reading) -> Reading {
        let start = Instant::now();
        ebbpool_sync::contain(&*self.hooks.purge);
        let after = self.read();
        state.purging.note([before, &after], start, Instant::now());
        after
    }

    fn assign_blame(&self, state: &mut State, at_once: bool) {
        let (unreported, step, now) =
            (state.estimate.unreported(), self.limit.step(), Instant::now());
        if unreported.abs_diff(state.epoch.0) >= step || now - state.epoch.1 >= LONGEST_EPOCH {
            state.epoch = (unreported, now);
            attribution::next_epoch();
        }
        if at_once || now >= state.next_blame {
            let ended = self.attribution.update(unreported, step, |task| self.pools.held(task));
            if ended > self.limit.headroom / 2 {
                state.estimate.forget_peak();
                state.purging.hasten();
            }
            let tasks = self.attribution.len().try_into().unwrap_or(u32::MAX);
            state.next_blame = now + BLAME_INTERVAL.max(BLAME_INTERVAL_PER_TASK * tasks);
        }
    }

    /// Has operators pay any debt. Idle ones are spilled on another thread, because this one must
    /// not wait for a disk. Returns whether such a spill is under way.
    fn spill(&self, state: &mut State) -> bool {
        if state.spiller.take_if(|(spiller, _)| spiller.is_finished()).is_some() {
            state.purging.hasten();
        }
        if self.pools.ask_for_debt() && state.spiller.is_none() {
            let pools = self.pools.clone();
            let spill = move || _ = wake::shed(|| pools.spill_debt());
            // If there is no thread to be had, the next round tries again.
            let spiller = thread::Builder::new().name("ebbpool-spill".into()).spawn(spill);
            state.spiller = spiller.ok().map(|spiller| (spiller, Instant::now()));
        }
        state.spiller.as_ref().is_some_and(|(_, since)| since.elapsed() < LONGEST_SPILL)
    }

    fn victim(&self, state: &State, reading: &Reading, is_spilling: bool) -> Option<TaskKey> {
        let figures = (self.limit, reading.used, state.estimate.unreported());
        stopping::victim(figures, is_spilling, &self.attribution, &self.pools)
    }

    fn read(&self) -> Reading {
        let (announced, extra) = (allocator::announced(), self.extra.load(Relaxed));
        let (execution, storage) = self.pools.charged();
        Reading { used: self.measure(), execution, storage, extra, announced }
    }

    /// If measuring fails, the last figure stands.
    fn measure(&self) -> u64 {
        match ebbpool_sync::contain(&*self.hooks.measure).flatten() {
            Some(used) => {
                let used = used.min(ebbpool_pool::MAX_BUDGET);
                self.used.store(used, Relaxed);
                used
            }
            None => self.used.load(Relaxed),
        }
    }

    fn schedule(&self, gap: u64) {
        self.due.store(self.micros(Instant::now() + poller::interval(gap)), Relaxed);
    }

    fn micros(&self, time: Instant) -> u64 {
        (time - self.start).as_micros() as u64
    }
}

impl Polled for Controller {
    fn poll(&self) -> u64 {
        self.run(Round::Routine)
    }
}
