//! Reads and inserts on a warm cache, beside the peers.

use std::cell::LazyCell;
use std::time::Duration;

use ebbpool::{Clock, Evictor, Lru};
use ebbpool_benches::{Row, Table, on_threads, thread_counts};
use ebbpool_lirs::Lirs;
use fastrand::Rng;
use foyer_memory::{LruConfig, S3FifoConfig};

use crate::peers::{Contender, Foyer, Moka, Quick, Ufo, Value, ebbpool};

type Block = Box<[u8]>;

/// How many keys are drawn in advance.
const DRAWS: usize = 1 << 22;

#[derive(Clone, Copy, PartialEq)]
enum Mix {
    /// Every key is cached.
    Hits,
    /// There are four keys to a block. One operation in ten inserts any of them, and mostly evicts.
    Inserts,
    /// There are two keys to a block, and a read that misses inserts its key.
    ReadThrough,
    /// Every operation inserts a new key, and evicts.
    OnlyInserts,
}

/// Reads that follow Zipf's law, with an exponent of 0.99.
struct Traffic {
    mix: Mix,
    blocks: u64,
    keys: u64,
    draws: Box<[u32; DRAWS]>,
}

impl Traffic {
    fn new(mix: Mix, blocks: u64) -> Self {
        let keys = match mix {
            Mix::Hits | Mix::OnlyInserts => blocks,
            Mix::Inserts => 4 * blocks,
            Mix::ReadThrough => 2 * blocks,
        };
        let mut total = 0.0;
        let running = |rank| {
            total += (rank as f64).powf(-0.99);
            total
        };
        let totals: Vec<f64> = (1..=keys).map(running).collect();
        let mut rng = Rng::with_seed(1);
        let mut by_rank: Vec<u32> = (0..keys as u32).collect();
        rng.shuffle(&mut by_rank);
        let draw = |_| {
            let share = rng.f64() * total;
            by_rank[totals.partition_point(|&total| total < share)]
        };
        let draws = (0..DRAWS).map(draw).collect::<Vec<_>>().try_into().unwrap();
        Self { mix, blocks, keys, draws }
    }

    /// Builds, fills and warms a cache on the first call, and times it on each.
    fn on<C: Contender>(
        &self,
        threads: usize,
        new: impl FnOnce(u64) -> C,
    ) -> impl FnMut(u64) -> Duration {
        let cache = LazyCell::new(|| {
            // Spare room, because a sharded peer evicts before it is full.
            let cache = new(if self.mix == Mix::Hits { 2 * self.blocks } else { self.blocks });
            self.draws.iter().take(self.blocks as usize).for_each(|&key| cache.write(key.into()));
            let cache = if self.mix == Mix::Hits { cache.filled(self.blocks) } else { cache };
            self.run(&cache, 1, (40 * self.blocks).min(DRAWS as u64 * 3), 0);
            cache
        });
        let mut turn = 0;
        move |ops| {
            turn += 1;
            self.run(&*cache, threads, ops, turn)
        }
    }

    fn run(&self, cache: &impl Contender, threads: usize, ops: u64, turn: u64) -> Duration {
        on_threads(threads, ops, |thread| {
            let mut rng = Rng::with_seed(turn << 16 | thread as u64);
            let first = rng.usize(..DRAWS);
            move |op| {
                let key = self.draws[(first + op as usize) % DRAWS].into();
                match self.mix {
                    Mix::Inserts if op % 10 == 9 => cache.write(rng.u64(..self.keys)),
                    Mix::OnlyInserts => cache.write(turn << 44 | (thread as u64) << 36 | op),
                    mix if !cache.read(key) && mix == Mix::ReadThrough => cache.write(key),
                    _ => {}
                }
            }
        })
    }

    fn beside_quick_cache<V: Value>(&self, row: Row<'_>, threads: usize) {
        row.contender("Clock", self.on(threads, |blocks| ebbpool::<V>(blocks, Clock::default())))
            .contender("quick_cache", self.on(threads, Quick::<V>::new))
            .contender("TinyUFO", self.on(threads, Ufo::<V>::new))
            .time();
    }

    fn beside_foyer_and_moka<E: Evictor + Default>(
        &self,
        table: &mut Table,
        work: &str,
        (threads, evictor): (usize, &str),
    ) {
        let lru = |blocks| Foyer::<Block>::new(blocks, LruConfig::default());
        let s3_fifo = |blocks| Foyer::<Block>::new(blocks, S3FifoConfig::default());
        table
            .row(format!("{work}, {evictor}"))
            .contender(evictor, self.on(threads, |blocks| ebbpool::<Block>(blocks, E::default())))
            .contender("foyer LRU", self.on(threads, lru))
            .contender("foyer S3-FIFO", self.on(threads, s3_fifo))
            .contender("moka", self.on(threads, Moka::<Block>::new))
            .headline()
            .time();
    }
}

pub(crate) fn rows(table: &mut Table) {
    let mixes = [
        (Mix::Hits, "Cache hits"),
        (Mix::Inserts, "10% inserts"),
        (Mix::ReadThrough, "Read-through"),
        (Mix::OnlyInserts, "Inserts alone"),
    ];
    for (mix, name) in mixes {
        let small = Traffic::new(mix, 10_000);
        for (threads, label) in thread_counts(&[1, 2, 8]) {
            let work = format!("{name}, {label}");
            let row = table.row(format!("{work}, Clock")).headline();
            small.beside_quick_cache::<Block>(row, threads);
            small.beside_quick_cache::<u64>(table.row(format!("{work}, u64 values")), threads);
            if matches!(mix, Mix::Hits | Mix::Inserts) {
                small.beside_foyer_and_moka::<Lru>(table, &work, (threads, "Lru"));
                small.beside_foyer_and_moka::<Lirs>(table, &work, (threads, "Lirs"));
            }
        }
        let large = Traffic::new(mix, 1_000_000);
        for (threads, label) in thread_counts(&[1]) {
            let row = table.row(format!("{name}, {label}, a million blocks"));
            large.beside_quick_cache::<Block>(row, threads);
        }
    }
}
