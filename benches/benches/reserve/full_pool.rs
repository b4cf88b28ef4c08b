//! Nothing is free: each byte that a pair gives back is wanted by a thread that inserts blocks.

use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use ebbpool::{KIB, Lru, MIB, MemoryManager};
use ebbpool_benches::{Table, on_threads, pin_to_core};

use crate::locked::Locked;

const BUDGET: u64 = 64 * MIB;
const BLOCK: u64 = 4 * KIB;

/// The thread that inserts, and its progress while pairs were being timed.
#[derive(Default)]
struct Inserter {
    next_key: AtomicU64,
    inserts: Cell<u64>,
    time: Cell<Duration>,
}

impl Inserter {
    /// Fills the cache, then goes on inserting for as long as `timed` runs.
    fn beside(&self, insert: impl Fn(u64) + Sync, timed: impl FnOnce() -> Duration) -> Duration {
        let first = self.next_key.load(Relaxed);
        let start = first.max(BUDGET / BLOCK);
        (first..start).for_each(&insert);
        let stop = AtomicBool::new(false);
        thread::scope(|scope| {
            let inserter = scope.spawn(|| {
                pin_to_core(1);
                (start..).take_while(|_| !stop.load(Relaxed)).map(&insert).count() as u64
            });
            let time = timed();
            stop.store(true, Relaxed);
            let inserts = inserter.join().unwrap();
            self.next_key.store(start + inserts, Relaxed);
            self.inserts.set(self.inserts.get() + inserts);
            self.time.set(self.time.get() + time);
            time
        })
    }

    fn nanoseconds_each(&self) -> f64 {
        self.time.get().as_nanos() as f64 / self.inserts.get() as f64
    }
}

pub(crate) fn pairs_beside_inserts(table: &mut Table) {
    let manager = MemoryManager::new(BUDGET).unwrap();
    let cache = manager.cache::<u64, u64>(Lru::default());
    let locked = Locked::new(BUDGET, 1);
    let (ours, theirs) = (Inserter::default(), Inserter::default());
    table
        .row("Pair with the cache full and a thread inserting")
        .contender("ebbpool", |ops| {
            let insert = |key| cache.insert_weighted(key, key, BLOCK).unwrap();
            ours.beside(insert, || {
                on_threads(1, ops, |_| {
                    let mut memory = manager.task("query").reservation("sort");
                    move |_| {
                        memory.try_grow(black_box(BLOCK)).unwrap();
                        memory.shrink(black_box(BLOCK));
                    }
                })
            })
        })
        .contender("one mutex", |ops| {
            theirs.beside(
                |key| assert!(locked.insert(key, BLOCK)),
                || {
                    on_threads(1, ops, |task| {
                        let locked = &locked;
                        move |_| {
                            assert!(locked.try_grow(task, black_box(BLOCK)));
                            locked.shrink(task, black_box(BLOCK));
                        }
                    })
                },
            )
        })
        .goal(2.0, 5.0)
        .time();
    if ours.inserts.get() > 0 && theirs.inserts.get() > 0 {
        let figures =
            [("ebbpool", ours.nanoseconds_each()), ("one mutex", theirs.nanoseconds_each())];
        table.row("Insert, meanwhile").figures("ns", figures);
    }
}
