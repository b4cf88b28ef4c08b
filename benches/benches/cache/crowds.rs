//! What an insert or a refusal costs among many caches, and after many threads have read.

use std::cell::LazyCell;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use ebbpool::{Cache, Lru, MemoryManager};
use ebbpool_benches::{Table, timed};

use crate::peers::{Contender, WEIGHT, ebbpool};

const BLOCKS: u64 = 64_000;

/// Caches that fill a budget together, in which all storage may be evicted.
fn caches(count: u64) -> (MemoryManager, Vec<Cache<u64, u64>>) {
    let manager =
        MemoryManager::builder().budget(BLOCKS * WEIGHT).storage_fraction(0.0).build().unwrap();
    let caches: Vec<_> = (0..count).map(|_| manager.cache(Lru::default())).collect();
    (0..BLOCKS).for_each(|key| caches[(key % count) as usize].write(key));
    (manager, caches)
}

/// Each insert goes to the next cache, and evicts.
fn inserts(new: impl FnOnce() -> Vec<Cache<u64, u64>>) -> impl FnMut(u64) -> Duration {
    let (caches, mut key) = (LazyCell::new(new), BLOCKS);
    move |ops| {
        let caches = &*caches;
        timed(ops, |_| {
            key += 1;
            caches[(key / 2) as usize % caches.len()].write(key);
        })
    }
}

/// One block is pinned, and the request is for the whole budget.
fn refusals(count: u64) -> impl FnMut(u64) -> Duration {
    let pool = LazyCell::new(move || caches(count));
    move |ops| {
        let (manager, caches) = &*pool;
        let (_pin, mut memory) = (caches[0].peek(&0), manager.task("query").reservation("sort"));
        assert!(memory.try_grow(BLOCKS * WEIGHT).is_err());
        timed(ops, |_| assert!(memory.try_grow(BLOCKS * WEIGHT).is_err()))
    }
}

fn once_read_by(threads: usize) -> Vec<Cache<u64, u64>> {
    let (cache, together) = (ebbpool(BLOCKS, Lru::default()).filled(BLOCKS), Barrier::new(threads));
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| (cache.read(1), together.wait()));
        }
    });
    vec![cache]
}

pub(crate) fn rows(table: &mut Table) {
    table
        .row("Crowds, insert")
        .contender("1,000 caches", inserts(|| caches(1000).1))
        .contender("10 caches", inserts(|| caches(10).1))
        .time();
    table
        .row("Crowds, refusal")
        .contender("1,000 caches", refusals(1000))
        .contender("10 caches", refusals(10))
        .time();
    table
        .row("Crowds, insert after reads")
        .contender("1,000 threads", inserts(|| once_read_by(1000)))
        .contender("1 thread", inserts(|| once_read_by(1)))
        .time();
}
