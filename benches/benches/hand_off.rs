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

    /// Spark's way: every release wakes every waiter. `None` for the free bytes ends the waits.
    fn condvar(waiters: usize) -> Self {
        let pool = Arc::new((Mutex::new(Some(0_u64)), Condvar::new()));
        let waits = std::iter::repeat_n(pool.clone(), waiters).map(|pool| {
            move || {
                let free = pool.1.wait_while(pool.0.lock().unwrap(), |free| *free == Some(0));
                free.unwrap().as_mut().map(|free| *free -= 1).is_some()
            }
        });
        let announce = |change: fn(u64) -> Option<u64>| {
            let pool = pool.clone();
            move || {
                let mut free = pool.0.lock().unwrap();
                *free = free.and_then(change);
                pool.1.notify_all();
            }
        };
        Self::new(waits, announce(|free| Some(free + 1)), announce(|_| None))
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
            .contender("Condvar, notify_all", contender(Crowd::condvar, waiters))
            .time();
    }
    table
        .row("Hand-off, from 10 to 1000 blocked threads")
        .contender("1000", contender(Crowd::ebbpool, 1000))
        .contender("10", contender(Crowd::ebbpool, 10))
        .goal(0.5, 1.0)
        .time();
    table.finish();
}
