//! A full pool, in which one thread inserts blocks while another grows and releases.
//!
//! The peer is the fixed split that engines use today: a `GreedyMemoryPool` and a quick_cache, with
//! half of the memory each. Each load has two rows, which time one thread while the other runs.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use datafusion_execution::memory_pool::{GreedyMemoryPool, MemoryConsumer, MemoryPool};
use ebbpool::{Cache, Clock, Evictor, GIB, KIB, Lru, MIB, MemoryManager};
use ebbpool_benches::{Table, on_threads, pin_to_core};
use foldhash::fast::RandomState;
use quick_cache::UnitWeighter;

/// How many grows come before each release.
const RAMP: u64 = 16;

#[derive(Clone, Copy)]
struct Load {
    budget: u64,
    /// The size of a block. A grow is of up to twice this.
    block: u64,
}

trait Engine: Sync {
    fn insert(&self, key: u64);

    /// A new operator, which grows by some bytes and then releases all that it has if told to.
    fn operator(&self) -> impl FnMut(u64, bool);
}

struct Shared {
    manager: MemoryManager,
    cache: Cache<u64, u64>,
    block: u64,
}

impl Shared {
    fn new(Load { budget, block }: Load, evictor: impl Evictor) -> Self {
        let manager = MemoryManager::new(budget).unwrap();
        Self { cache: manager.cache(evictor), manager, block }
    }
}

impl Engine for Shared {
    fn insert(&self, key: u64) {
        self.cache.insert_weighted(key, key, self.block).unwrap();
    }

    fn operator(&self) -> impl FnMut(u64, bool) {
        let mut memory = self.manager.task("query").reservation("sort");
        move |bytes, releases| {
            black_box(&mut memory).try_grow(bytes).unwrap();
            _ = releases.then(|| memory.free());
        }
    }
}

struct Split {
    pool: Arc<dyn MemoryPool>,
    cache: quick_cache::sync::Cache<u64, u64, UnitWeighter, RandomState>,
}

impl Split {
    fn new(Load { budget, block }: Load) -> Self {
        let (blocks, (hasher, lifecycle)) = (budget / 2 / block, Default::default());
        let cache = quick_cache::sync::Cache::with(
            blocks as usize,
            blocks,
            UnitWeighter,
            hasher,
            lifecycle,
        );
        Self { pool: Arc::new(GreedyMemoryPool::new(budget as usize / 2)), cache }
    }
}

impl Engine for Split {
    fn insert(&self, key: u64) {
        self.cache.insert(key, key);
    }

    fn operator(&self) -> impl FnMut(u64, bool) {
        let mut memory = MemoryConsumer::new("sort").register(&self.pool);
        move |bytes, releases| {
            black_box(&mut memory).try_grow(bytes as usize).unwrap();
            _ = releases.then(|| memory.free());
        }
    }
}

/// An engine whose cache is full, and the two threads' work on it.
struct Running<E> {
    engine: E,
    load: Load,
    turns: AtomicU64,
}

impl<E: Engine> Running<E> {
    fn new(engine: E, load: Load) -> Self {
        (0..load.budget / load.block).for_each(|key| engine.insert(key));
        Self { engine, load, turns: AtomicU64::new(1) }
    }

    fn inserts(&self) -> impl FnMut(u64) {
        let first = self.turns.fetch_add(1, Relaxed) << 40;
        move |op| self.engine.insert(first + op)
    }

    fn grows(&self) -> impl FnMut(u64) {
        let mut random = fastrand::Rng::with_seed(self.turns.fetch_add(1, Relaxed));
        let (mut grow, most) = (self.engine.operator(), 2 * self.load.block);
        move |op| grow(random.u64(1..=most), op % RAMP == RAMP - 1)
    }

    fn time_inserts(&self, ops: u64) -> Duration {
        beside(ops, || self.inserts(), || self.grows())
    }

    fn time_grows(&self, ops: u64) -> Duration {
        beside(ops, || self.grows(), || self.inserts())
    }
}

/// Times `ops` of one operation while another core repeats the other.
fn beside<A: FnMut(u64), B: FnMut(u64)>(
    ops: u64,
    timed: impl Fn() -> A + Sync,
    other: impl FnOnce() -> B + Send,
) -> Duration {
    let [has_started, stops] = [false; 2].map(AtomicBool::new);
    thread::scope(|scope| {
        scope.spawn(|| {
            pin_to_core(1);
            let operation = other();
            has_started.store(true, Relaxed);
            (0..).take_while(|_| !stops.load(Relaxed)).for_each(operation);
        });
        while !has_started.load(Relaxed) {
            thread::yield_now();
        }
        let time = on_threads(1, ops, |_| timed());
        stops.store(true, Relaxed);
        time
    })
}

fn of_evictor(table: &mut Table, name: &str, load: Load, evictor: impl Evictor) {
    let ours = Running::new(Shared::new(load, evictor), load);
    let theirs = Running::new(Split::new(load), load);
    table
        .row(format!("Full pool of {name}: inserts"))
        .contender("ebbpool", |ops| ours.time_inserts(ops))
        .contender("a fixed split", |ops| theirs.time_inserts(ops))
        .headline()
        .time();
    table
        .row(format!("Full pool of {name}: grows"))
        .contender("ebbpool", |ops| ours.time_grows(ops))
        .contender("a fixed split", |ops| theirs.time_grows(ops))
        .headline()
        .time();
}

pub(crate) fn rows(table: &mut Table) {
    let usual = Load { budget: 256 * MIB, block: 32 * KIB };
    of_evictor(table, "256 MiB, Clock", usual, Clock::default());
    of_evictor(table, "256 MiB, Lru", usual, Lru::default());
    of_evictor(table, "16 MiB, Clock", Load { budget: 16 * MIB, block: 4 * KIB }, Clock::default());
    of_evictor(table, "16 GiB, Clock", Load { budget: 16 * GIB, ..usual }, Clock::default());
}
