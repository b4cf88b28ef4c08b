//! Running I/O for an async caller on a thread that may block.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use ebbpool_sync::{Alarm, Mutex, Signal};

/// How long a job may go unstarted while the hook runs no other job of the pool. Its threads may
/// all be waiting for this very job.
const STALL: Duration = Duration::from_millis(200);

/// Work that may block, handed to a [blocking hook](crate::PoolBuilder::blocking_hook).
///
/// The caller does the work itself if the hook drops the job, as a runtime that is shutting down
/// does, or if the hook has no thread for it. Running the job after that does nothing.
pub type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Hook {
    send: Box<dyn Fn(Job) + Send + Sync>,
    activity: Arc<Activity>,
}

#[derive(Default)]
struct Activity {
    /// How many jobs are running. They never wait for memory, so each will free its thread.
    running: AtomicUsize,
    /// Whether a job has stalled, and the hook has not got to any job since. Callers then do their
    /// work at once, rather than each wait for the same stall.
    is_stalled: AtomicBool,
}

enum Progress<F, T> {
    Queued(F),
    Dropped(F),
    /// It is running, or the caller has taken it back.
    Taken,
    Finished(thread::Result<T>),
}

/// The job's side. Run or not, it wakes the caller when it is dropped.
struct Runner<F, T> {
    progress: Arc<Mutex<Progress<F, T>>>,
    signal: Arc<Signal>,
    activity: Arc<Activity>,
}

impl Hook {
    pub(crate) fn new(send: impl Fn(Job) + Send + Sync + 'static) -> Self {
        Self { send: Box::new(send), activity: Arc::default() }
    }

    /// Has the hook run `work`, or runs it here if the hook stalls or `deadline` passes first.
    ///
    /// Whenever `signal` is notified before the work has started, it is given up unless it still
    /// `is_needed`. If this future is dropped the work goes on, and its result is dropped there.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
        (signal, deadline): (&Arc<Signal>, Duration),
        is_needed: impl Fn() -> bool,
    ) -> Option<T> {
        if self.activity.is_stalled.load(Relaxed) {
            return Some(work());
        }
        let (since, progress) = (Instant::now(), Arc::new(Mutex::new(Progress::Queued(work))));
        let runner = Runner {
            progress: progress.clone(),
            signal: signal.clone(),
            activity: self.activity.clone(),
        };
        (self.send)(Box::new(move || runner.run()));
        let mut is_queued = true;
        loop {
            let to_wake = signal.clone();
            let _alarm = is_queued.then(|| Alarm::set(STALL, move || to_wake.notify()));
            signal.notified().await;

            let (is_needed, waited) = (is_needed(), since.elapsed());
            let is_stalled = waited >= STALL && self.activity.running.load(Relaxed) == 0;
            let mut locked = progress.lock();
            is_queued = matches!(*locked, Progress::Queued(_));
            if is_queued && is_stalled {
                // Under the lock, so that this job clears it again when the hook gets to it.
                self.activity.is_stalled.store(true, Relaxed);
            } else if is_queued && is_needed && waited < deadline.max(STALL) {
                continue;
            }
            let taken = std::mem::replace(&mut *locked, Progress::Taken);
            drop(locked);
            match taken {
                Progress::Queued(work) | Progress::Dropped(work) => return is_needed.then(work),
                Progress::Finished(result) => {
                    return Some(result.unwrap_or_else(|panic| resume_unwind(panic)));
                }
                Progress::Taken => {}
            }
        }
    }
}

impl<F, T> Runner<F, T> {
    fn run(self)
    where
        F: FnOnce() -> T,
    {
        let taken = std::mem::replace(&mut *self.progress.lock(), Progress::Taken);
        if let Progress::Queued(work) = taken {
            self.activity.running.fetch_add(1, Relaxed);
            let result = catch_unwind(AssertUnwindSafe(work));
            self.activity.running.fetch_sub(1, Relaxed);
            *self.progress.lock() = Progress::Finished(result);
        }
    }
}

impl<F, T> Drop for Runner<F, T> {
    fn drop(&mut self) {
        let mut progress = self.progress.lock();
        *progress = match std::mem::replace(&mut *progress, Progress::Taken) {
            Progress::Queued(work) => Progress::Dropped(work),
            other => other,
        };
        self.activity.is_stalled.store(false, Relaxed);
        drop(progress);
        self.signal.notify();
    }
}
