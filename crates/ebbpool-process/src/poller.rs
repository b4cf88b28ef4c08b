//! The one thread that serves every monitor of the process. It ends when the last of them does.

use std::sync::{Mutex, PoisonError, Weak};
use std::time::Duration;
use std::{io, process, thread};

use crate::{allocator, limit, wake};

pub(crate) trait Polled: Send + Sync {
    /// Measures the process and acts on it. Returns how much it may grow before the next time.
    fn poll(&self) -> u64;
}

struct Registry {
    /// The process in which the thread is running. A forked child has to start its own.
    running_in: Option<u32>,
    monitors: Vec<Weak<dyn Polled>>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { running_in: None, monitors: Vec::new() });

pub(crate) fn add(monitor: Weak<dyn Polled>) -> io::Result<()> {
    let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    if registry.running_in != Some(process::id()) {
        thread::Builder::new().name("ebbpool-monitor".into()).spawn(|| wake::shed(run))?;
        // Any others are the parent's, and would measure the parent.
        *registry = Registry { running_in: Some(process::id()), monitors: Vec::new() };
    }
    registry.monitors.push(monitor);
    wake::wake();
    Ok(())
}

/// How long the process can go unmeasured if it may grow by `gap` bytes.
pub(crate) fn interval(gap: u64) -> Duration {
    static CORES: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| thread::available_parallelism().map_or(1, Into::into));
    limit::interval(gap, *CORES)
}

fn run() {
    wake::listen();
    while let Some(monitors) = living() {
        let mut gap = u64::MAX;
        allocator::allow(|| {
            let polled = monitors.iter().filter_map(|it| wake::shed(|| Some(it.upgrade()?.poll())));
            gap = polled.flatten().min().unwrap_or(gap);
            gap
        });
        thread::park_timeout(interval(gap));
    }
}

/// The monitors that are left. If there are none, the thread has to end.
fn living() -> Option<Vec<Weak<dyn Polled>>> {
    let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    registry.monitors.retain(|monitor| monitor.strong_count() > 0);
    if registry.monitors.is_empty() {
        registry.running_in = None;
        allocator::lift_ceiling();
        return None;
    }
    Some(registry.monitors.clone())
}
