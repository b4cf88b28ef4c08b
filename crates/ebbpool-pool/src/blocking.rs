//! Running I/O for an async caller on a thread that may block.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread;

use ebbpool_sync::{Mutex, Signal};

use crate::pool::Shared;

/// Work that may block, handed to a [blocking hook](crate::PoolBuilder::blocking_hook).
///
/// If the hook drops a job without running it, as a runtime that is shutting down does, the
/// caller does the work itself.
pub type Job = Box<dyn FnOnce() + Send>;

pub(crate) type Hook = Box<dyn Fn(Job) + Send + Sync>;

enum Progress<F, T> {
    NotRun(F),
    Finished(thread::Result<T>),
}

struct Errand<F, T> {
    progress: Mutex<Option<Progress<F, T>>>,
    returned: Signal,
}

/// The job's hold on an errand. Run or not, it tells the caller when it goes.
struct Runner<F, T>(Arc<Errand<F, T>>);

impl<F: FnOnce() -> T, T> Runner<F, T> {
    fn run(self) {
        let progress = self.0.progress.lock().take();
        if let Some(Progress::NotRun(work)) = progress {
            let result = catch_unwind(AssertUnwindSafe(work));
            *self.0.progress.lock() = Some(Progress::Finished(result));
        }
    }
}

impl<F, T> Drop for Runner<F, T> {
    fn drop(&mut self) {
        self.0.returned.notify();
    }
}

impl Shared {
    /// If this future is dropped the work goes on, and its result is dropped where it ends.
    pub(crate) async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let Some(hook) = &self.hook else { return work() };
        let progress = Mutex::new(Some(Progress::NotRun(work)));
        let errand = Arc::new(Errand { progress, returned: Signal::default() });
        let runner = Runner(errand.clone());
        hook(Box::new(move || runner.run()));
        errand.returned.notified().await;

        let progress = errand.progress.lock().take();
        match progress.expect("a runner leaves either the work or its result") {
            Progress::NotRun(work) => work(),
            Progress::Finished(result) => result.unwrap_or_else(|panic| resume_unwind(panic)),
        }
    }
}
