//! Recording a run: memory use over time, and what happened in each phase.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use ebbpool::MemoryManager;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::blocks::BlockCache;
use super::report::{Counts, Phase, Report, Sample};

const FIRST_INTERVAL: Duration = Duration::from_millis(2);
/// A longer run keeps every other sample, and takes them half as often from then on.
const MAX_SAMPLES: usize = 8192;

/// Samples a manager from a thread of its own, and shows progress if there is a terminal.
pub(super) struct Recorder {
    manager: MemoryManager,
    cache: BlockCache,
    pub(super) progress: ProgressBar,
    start: Instant,
    phases: Vec<Phase>,
    /// Taken at the end of each phase, which may be too short for the thread to see.
    samples: Vec<Sample>,
    /// The thread stops when this is dropped.
    running: mpsc::Sender<()>,
    sampler: JoinHandle<Vec<Sample>>,
}

impl Recorder {
    /// Starts the clock. Each phase passes over `input_bytes`.
    pub(super) fn start(
        manager: MemoryManager,
        cache: BlockCache,
        input_bytes: u64,
    ) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg:6} {bar:40} {bytes} of {total_bytes}")?;
        let progress =
            ProgressBar::new(input_bytes).with_style(style).with_finish(ProgressFinish::AndClear);

        let start = Instant::now();
        let samples = vec![sample(&manager, start)];
        let (running, stopped) = mpsc::channel();
        let watched = manager.clone();
        let sampler = thread::Builder::new().spawn(move || {
            let (mut samples, mut interval) = (Vec::new(), FIRST_INTERVAL);
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                samples.push(sample(&watched, start));
                if samples.len() == MAX_SAMPLES {
                    samples = samples.into_iter().step_by(2).collect();
                    interval *= 2;
                }
            }
            samples
        })?;
        Ok(Self { manager, cache, progress, start, phases: vec![], samples, running, sampler })
    }

    /// Runs `work` as the next phase. `spilled_bytes` reads a running total.
    pub(super) fn phase<T>(
        &mut self,
        name: &'static str,
        spilled_bytes: impl Fn() -> u64,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.progress.set_message(name);
        self.progress.set_position(0);
        let before = self.counts(spilled_bytes());
        let start = self.phases.last().map_or(Duration::ZERO, |phase| phase.time.end);

        let result = work()?;

        let last = sample(&self.manager, self.start);
        let counts = self.counts(spilled_bytes()).since(before);
        self.phases.push(Phase { name, time: start..last.time, counts });
        self.samples.push(last);
        Ok(result)
    }

    pub(super) fn finish(self, title: String) -> Report {
        let Self { manager, progress, phases, mut samples, running, sampler, .. } = self;
        progress.finish_and_clear();
        drop(running);
        samples.extend(sampler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        samples.sort_by_key(|sample| sample.time);
        let limit = manager.monitor().map(|monitor| monitor.usage().limit);
        Report { title, limit, samples, phases }
    }

    fn counts(&self, spilled_bytes: u64) -> Counts {
        let cache = self.cache.stats();
        Counts {
            hits: cache.hits,
            misses: cache.misses,
            evicted_bytes: cache.evicted_bytes,
            spilled_bytes,
            waits: self.manager.snapshot().activity.waits,
        }
    }
}

fn sample(manager: &MemoryManager, start: Instant) -> Sample {
    let usage = manager.usage();
    let resident = memory_stats::memory_stats().map_or(0, |stats| stats.physical_mem as u64);
    Sample {
        time: start.elapsed(),
        budget: usage.budget,
        protected: manager.heap().layout().protected,
        execution: usage.execution,
        storage: usage.storage,
        unreported: manager.monitor().map_or(0, |monitor| monitor.usage().unreported),
        resident,
    }
}
