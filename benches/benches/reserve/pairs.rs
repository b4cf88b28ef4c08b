//! Beside DataFusion's pools. Each thread has a task of its own.

use std::hint::black_box;
use std::num::NonZero;
use std::sync::Arc;

use datafusion_execution::memory_pool::{
    GreedyMemoryPool, MemoryConsumer, MemoryPool, TrackConsumersPool,
};
use ebbpool::{GIB, KIB, Lru, MIB, MemoryManager};
use ebbpool_benches::{Row, Table, on_threads, thread_counts};

const BUDGET: u64 = 16 * GIB;
const REQUEST: u64 = 4 * KIB;
/// How many grows come before each release in a ramp.
const RAMP: usize = 256;

fn greedy() -> Arc<dyn MemoryPool> {
    Arc::new(GreedyMemoryPool::new(BUDGET as usize))
}

fn manager() -> MemoryManager {
    MemoryManager::new(BUDGET).unwrap()
}

pub(crate) fn pairs(table: &mut Table) {
    for (threads, label) in thread_counts(&[1, 2, 8, 64]) {
        let row = table.row(format!("Grow and shrink pair, {label}")).headline();
        time_pairs(row, &manager(), threads);
    }

    let manager = MemoryManager::new(64 * MIB).unwrap();
    let cache = manager.cache::<u64, ()>(Lru::default());
    (0..64 * MIB / REQUEST).for_each(|key| cache.insert_weighted(key, (), REQUEST).unwrap());
    time_pairs(table.row("Pair with the cache full and at rest"), &manager, 1);

    let manager = MemoryManager::builder().process_limit(BUDGET).build().unwrap();
    time_pairs(table.row("Pair under a process limit"), &manager, 1);
}

fn time_pairs(row: Row<'_>, manager: &MemoryManager, threads: usize) {
    let greedy = greedy();
    row.contender("ebbpool", |ops| {
        on_threads(threads, ops, |_| {
            let mut memory = manager.task("query").reservation("sort");
            move |_| {
                black_box(&mut memory).try_grow(black_box(REQUEST)).unwrap();
                black_box(&mut memory).shrink(black_box(REQUEST));
            }
        })
    })
    .contender("GreedyMemoryPool", |ops| {
        on_threads(threads, ops, |_| {
            let mut memory = MemoryConsumer::new("sort").register(&greedy);
            move |_| {
                black_box(&mut memory).try_grow(black_box(REQUEST as usize)).unwrap();
                black_box(&mut memory).shrink(black_box(REQUEST as usize));
            }
        })
    })
    .time();
}

pub(crate) fn ramps(table: &mut Table) {
    let mut random = fastrand::Rng::with_seed(1);
    let sizes: &[u64; RAMP] = &std::array::from_fn(|_| random.u64(KIB..=64 * KIB));
    for (threads, label) in thread_counts(&[1, 2, 8]) {
        let (manager, greedy) = (manager(), greedy());
        table
            .row(format!("Ramp of grows, {label}"))
            .contender("ebbpool", |ops| {
                on_threads(threads, ops, |_| {
                    let mut memory = manager.task("query").reservation("sort");
                    move |i| {
                        let step = i as usize % RAMP;
                        black_box(&mut memory).try_grow(sizes[step]).unwrap();
                        if step == RAMP - 1 {
                            memory.free();
                        }
                    }
                })
            })
            .contender("GreedyMemoryPool", |ops| {
                on_threads(threads, ops, |_| {
                    let mut memory = MemoryConsumer::new("sort").register(&greedy);
                    move |i| {
                        let step = i as usize % RAMP;
                        black_box(&mut memory).try_grow(sizes[step] as usize).unwrap();
                        if step == RAMP - 1 {
                            memory.free();
                        }
                    }
                })
            })
            .time();
    }
}

pub(crate) fn short_tasks(table: &mut Table) {
    for (threads, label) in thread_counts(&[1, 2]) {
        let manager = manager();
        let named = NonZero::new(5).unwrap();
        let tracking: Arc<dyn MemoryPool> =
            Arc::new(TrackConsumersPool::new(GreedyMemoryPool::new(BUDGET as usize), named));
        table
            .row(format!("Create a task, reserve, drop, {label}"))
            .contender("ebbpool", |ops| {
                on_threads(threads, ops, |_| {
                    |_| {
                        let task = manager.task(black_box("query"));
                        task.reservation(black_box("sort")).try_grow(REQUEST).unwrap();
                    }
                })
            })
            .contender("TrackConsumersPool", |ops| {
                on_threads(threads, ops, |_| {
                    |_| {
                        let consumer = MemoryConsumer::new(black_box("sort"));
                        consumer.register(&tracking).try_grow(REQUEST as usize).unwrap();
                    }
                })
            })
            .headline()
            .time();
    }
}
