//! Loading, unrolling and the rarer calls, each at a small and a large size.

use std::cell::Cell;
use std::convert::Infallible;
use std::hint::black_box;
use std::time::{Duration, Instant};

use ebbpool::{Cache, Clock, MIB, MemoryManager};
use ebbpool_benches::{Table, timed};
use futures::FutureExt;

use crate::peers::{Contender, WEIGHT, ebbpool};

/// Times an operation that is given a new key each time.
fn on_new_keys<R>(operation: impl Fn(u64) -> R) -> impl FnMut(u64) -> Duration {
    let next = Cell::new(1 << 32);
    move |ops| timed(ops, |_| _ = black_box(operation(next.replace(next.get() + 1))))
}

fn loading(table: &mut Table, bytes: u64) {
    let blocks = (64 * MIB / bytes).min(10_000);
    let ours = || MemoryManager::new(blocks * bytes).unwrap().cache(Clock::default());
    let (blocking, asynchronous) = (ours(), ours());
    let (quick, moka) =
        (quick_cache::sync::Cache::new(blocks as usize), moka::sync::Cache::new(blocks));
    let block = || Ok::<Box<[u8]>, Infallible>(vec![1; bytes as usize].into());
    let shared = || block().map(std::sync::Arc::new);
    let load_async = |key| asynchronous.get_or_load_weighted_async(key, bytes, async { block() });
    table
        .row(format!("load and evict, {bytes} B"))
        .contender(
            "blocking",
            on_new_keys(|key| blocking.get_or_load_weighted(key, bytes, block).unwrap()),
        )
        .contender("async", on_new_keys(|key| load_async(key).now_or_never().unwrap().unwrap()))
        .contender("quick_cache", on_new_keys(|key| quick.get_or_insert_with(&key, shared)))
        .contender("moka", on_new_keys(|key| moka.try_get_with(key, shared)))
        .time();
}

fn unrolling(table: &mut Table, items: u64) {
    let ours = || MemoryManager::new(32 * MIB).unwrap().cache::<u64, Vec<u64>>(Clock::default());
    let (unrolled, collected) = (ours(), ours());
    let source = || (0..items).filter(|_| black_box(true));
    table
        .row(format!("unroll {items} items"))
        .contender("unroll", on_new_keys(|key| unrolled.unroll(key, source()).unwrap()))
        .contender(
            "collect and insert",
            on_new_keys(|key| collected.insert(key, source().collect()).unwrap()),
        )
        .time();
}

fn several_caches(table: &mut Table) {
    let beside = |others: u64| {
        let manager = MemoryManager::new(10_000 * WEIGHT).unwrap();
        let new = |_| manager.cache::<u64, u64>(Clock::default()).filled(10_000);
        let caches: Vec<_> = (0..=others).map(new).collect();
        on_new_keys(move |key| caches[key as usize % caches.len()].write(key))
    };
    let row = table.row("insert and evict, several caches").contender("2 caches", beside(1));
    row.contender("8 caches", beside(7)).contender("1 cache", beside(0)).time();
}

fn refusal(blocks: u64) -> impl FnMut(u64) -> Duration {
    let cache = ebbpool::<u64>(blocks, Clock::default()).filled(blocks);
    let pinned = cache.get(&0);
    on_new_keys(move |key| {
        black_box(&pinned);
        cache.insert_weighted(key, key, blocks * WEIGHT).unwrap_err()
    })
}

/// The time that `empty` takes for each block of a full cache.
fn emptying(blocks: u64, empty: fn(&Cache<u64, u64>)) -> impl FnMut(u64) -> Duration {
    let cache = ebbpool::<u64>(blocks, Clock::default());
    move |ops| {
        let rounds = ops.div_ceil(blocks);
        let round = |_| {
            (0..blocks).for_each(|key| cache.write(key));
            let start = Instant::now();
            empty(&cache);
            start.elapsed()
        };
        (0..rounds).map(round).sum::<Duration>().mul_f64(ops as f64 / (rounds * blocks) as f64)
    }
}

pub(crate) fn rows(table: &mut Table) {
    [64, MIB].into_iter().for_each(|bytes| loading(table, bytes));
    [100, 1_000_000].into_iter().for_each(|items| unrolling(table, items));
    several_caches(table);
    let row = table.row("refused insert").contender("100,000 blocks", refusal(100_000));
    row.contender("10 blocks", refusal(10)).time();
    for blocks in [100, 100_000] {
        table
            .row(format!("emptying {blocks} blocks, a block"))
            .contender("clear", emptying(blocks, Cache::clear))
            .contender("retain", emptying(blocks, |cache| cache.retain(|_, _| false)))
            .time();
    }
}
