//! Timing loops on pinned threads. Unpinned short runs often share a core and hide contention.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use core_affinity::CoreId;

/// Read once: a pinned thread, and any that it starts, would see only its own core.
static CORES: LazyLock<Vec<CoreId>> =
    LazyLock::new(|| core_affinity::get_core_ids().unwrap_or_default());

/// Keeps the calling thread on one core. Successive indexes go round all the cores.
pub fn pin_to_core(index: usize) {
    if let Some(core) = index.checked_rem(CORES.len()) {
        core_affinity::set_for_current(CORES[core]);
    }
}

/// The time of `ops` calls of `operation` on this thread. Each call is told its number.
#[inline]
pub fn timed(ops: u64, operation: impl FnMut(u64)) -> Duration {
    let start = Instant::now();
    (0..ops).for_each(operation);
    start.elapsed()
}

/// The wall time of `ops` operations, divided among `threads` pinned threads.
///
/// Each thread calls `prepare` with its index, off the clock, and then repeats the operation
/// that it returns. No operation is dropped until all threads have finished.
pub fn on_threads<F: FnMut(u64)>(
    threads: usize,
    ops: u64,
    prepare: impl Fn(usize) -> F + Sync,
) -> Duration {
    let (ready, finish) = (AtomicUsize::new(0), Barrier::new(threads));
    let work = |index: usize| {
        pin_to_core(index);
        let mut operation = prepare(index);
        let share = (ops + index as u64) / threads as u64;
        // A barrier would wake them one after another, and leave cores idle meanwhile.
        ready.fetch_add(1, Relaxed);
        while ready.load(Relaxed) < threads {
            thread::yield_now();
        }
        let start = Instant::now();
        let end = start + timed(share, &mut operation);
        finish.wait();
        (start, end)
    };
    let spans: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|index| scope.spawn(move || work(index))).collect();
        workers.into_iter().map(|worker| worker.join().expect("a contender panicked")).collect()
    });
    let whole = spans.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    whole.map_or(Duration::ZERO, |(start, end)| end - start)
}

/// The `usual` thread counts and the number of cores, each with a label.
pub fn thread_counts(usual: &[usize]) -> impl Iterator<Item = (usize, String)> + use<> {
    let counts: BTreeSet<_> = usual.iter().copied().chain([CORES.len().max(1)]).collect();
    counts.into_iter().map(|n| (n, format!("{n} thread{}", if n == 1 { "" } else { "s" })))
}
