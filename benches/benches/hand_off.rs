//! The cost of handing freed memory to one of many blocked threads.
//!
//! One holder has the whole budget. It frees a byte, and waits to hear that a waiter has it; that
//! waiter then asks for another.

use std::cell::LazyCell;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ebbpool::{GIB, MemoryManager};
use ebbpool_benches::{Table, timed};

/// Blocked threads, and the two ends of a hand-off.
struct Crowd {
    release: Box<dyn FnMut()>,
    served: Receiver<()>,
    /// Makes every wait fail.
    dismiss: Box<dyn Fn()>,
    threads: Vec<JoinHandle<()>>,
}

/// The bytes that have passed through a pool behind a `Condvar`.
#[derive(Default)]
struct Counts {
    asked: u64,
    freed: u64,
    taken: u64,
    closed: bool,
}

impl Crowd {
    /// Starts a thread for each of `waits`, which block for a byte and return whether they got it.
    fn new(
        waits: impl Iterator<Item: FnMut() -> bool + Send + 'static>,
        release: impl FnMut() + 'static,
        dismiss: impl Fn() + 'static,
    ) -> Self {
        let (report, served): (SyncSender<()>, _) = sync_channel(1);
        let threads = waits.map(|mut wait| {
            let report = report.clone();
            thread::spawn(move || while wait() && report.send(()).is_ok() {})
        });
        let threads: Vec<_> = threads.collect();
        let (release, dismiss) = (Box::new(release), Box::new(dismiss));
        let mut crowd = Self { release, served, dismiss, threads };
        crowd.hand_off(crowd.threads.len() as u64);
        crowd
    }

    fn ebbpool(waiters: usize) -> Self {
        let manager = MemoryManager::new(1024 * GIB).unwrap();
        let mut holder = manager.task("holder").reservation("all");
        holder.grow(1024 * GIB).unwrap();
        let tasks: Vec<_> = (0..waiters).map(|_| manager.task("waiter")).collect();
        let waits: Vec<_> = tasks.iter().map(|task| task.reservation("one")).collect();
        Self::new(
            waits.into_iter().map(|mut memory| move || memory.acquire(1).is_ok()),
            move || holder.shrink(1),
            move || tasks.iter().for_each(|task| task.cancel()),
        )
    }

    /// Spark's way: every release wakes every waiter. Unless they go `IN_ORDER`, the byte falls to
    /// whichever is running, which is often the one that had the last.
    fn condvar<const IN_ORDER: bool>(waiters: usize) -> Self {
        let pool = Arc::new((Mutex::new(Counts::default()), Condvar::new()));
        let waits = std::iter::repeat_n(pool.clone(), waiters).map(|pool| {
            move || {
                let mut counts = pool.0.lock().unwrap();
                let ticket = counts.asked;
                counts.asked += 1;
                let waits = |now: &mut Counts| {
                    !now.closed && now.freed <= if IN_ORDER { ticket } else { now.taken }
                };
                let mut counts = pool.1.wait_while(counts, waits).unwrap();
                counts.taken += 1;
                !counts.closed
            }
        });
        let announce = |change: fn(&mut Counts)| {
            let pool = pool.clone();
            move || {
                let mut counts = pool.0.lock().unwrap();
                change(&mut counts);
                pool.1.notify_all();
            }
        };
        Self::new(waits, announce(|now| now.freed += 1), announce(|now| now.closed = true))
    }

    fn hand_off(&mut self, count: u64) -> Duration {
        timed(count, |_| {
            (self.release)();
            self.served.recv().unwrap();
        })
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        self.served = sync_channel(0).1;
        (self.dismiss)();
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
    }
}

fn contender(crowd: fn(usize) -> Crowd, waiters: usize) -> impl FnMut(u64) -> Duration {
    let mut crowd = LazyCell::new(move || crowd(waiters));
    move |ops| crowd.hand_off(ops)
}

fn main() {
    let mut table = Table::new("hand_off");
    for waiters in [10, 1000] {
        table
            .row(format!("Hand-off among {waiters} blocked threads"))
            .contender("ebbpool", contender(Crowd::ebbpool, waiters))
            .contender("Condvar, in any order", contender(Crowd::condvar::<false>, waiters))
            .contender("Condvar, oldest first", contender(Crowd::condvar::<true>, waiters))
            .time();
    }
    table
        .row("Hand-off, from 10 to 1000 blocked threads")
        .contender("1000", contender(Crowd::ebbpool, 1000))
        .contender("10", contender(Crowd::ebbpool, 10))
        .time();
    table.finish();
}
