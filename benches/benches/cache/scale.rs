//! How the cost of an operation grows with the number of blocks, beside a bare map's.

use std::cell::{Cell, LazyCell, RefCell};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use ebbpool::{Cache, Clock, Evictor, Handle, Lru, MemoryManager};
use ebbpool_benches::{Table, timed};
use ebbpool_lirs::Lirs;
use fastrand::Rng;

use crate::peers::{Bare, Contender, WEIGHT, ebbpool};

/// A full cache, and the first key that it has not seen.
struct Full<C> {
    _pins: Vec<Handle<u64, u64>>,
    cache: C,
    next: Cell<u64>,
    rng: RefCell<Rng>,
}

impl<C: Contender> Full<C> {
    fn new(cache: C, blocks: u64) -> Self {
        Self {
            _pins: Vec::new(),
            cache: cache.filled(blocks),
            next: blocks.into(),
            rng: Rng::with_seed(1).into(),
        }
    }

    /// Each evicts a block.
    fn inserts(&self, ops: u64) -> Duration {
        let first = self.next.replace(self.next.get() + ops);
        timed(ops, |op| self.cache.write(first + op))
    }

    /// Spread evenly over the newest `blocks` keys, which the processor's caches like least.
    fn hits(&self, blocks: u64, ops: u64) -> Duration {
        let (mut rng, newest) = (self.rng.borrow_mut().fork(), self.next.get());
        timed(ops, |_| assert!(self.cache.read(newest - blocks + rng.u64(..blocks))))
    }
}

/// The oldest nine blocks in ten are pinned.
fn mostly_pinned(blocks: u64, evictor: impl Evictor) -> Full<Cache<u64, u64>> {
    let full = Full::new(ebbpool(blocks, evictor), blocks);
    Full { _pins: (0..blocks / 10 * 9).flat_map(|key| full.cache.peek(&key)).collect(), ..full }
}

/// The oldest nine blocks in ten belong to the dataset of the even keys. Each pair of operations
/// adds a block to it, which evicts another's, and puts a block of another in its place.
fn mostly_own_dataset(blocks: u64, evictor: impl Evictor) -> impl FnMut(u64) -> Duration {
    let cache = LazyCell::new(move || {
        let builder = MemoryManager::new(blocks * WEIGHT).unwrap().cache_builder(evictor);
        let cache: Cache<u64, u64> = builder.datasets(|key| Some(key % 2)).build();
        (0..blocks).for_each(|key| cache.write(2 * key + u64::from(key >= blocks / 10 * 9)));
        cache
    });
    let mut key = 2 * blocks;
    move |ops| {
        let cache = &*cache;
        timed(ops, |_| {
            key += 1;
            if key.is_multiple_of(2) {
                cache.remove(&(key - 2));
            }
            cache.write(key ^ 1);
        })
    }
}

/// The maps are lazy, because they take seconds to fill.
fn of_evictor<E: Evictor + Default>(
    table: &mut Table,
    (evictor, blocks): (&str, u64),
    map: &impl Deref<Target = Full<Bare<u64>>>,
    arcs: &impl Deref<Target = Full<Bare<Arc<u64>>>>,
) {
    let cache = LazyCell::new(|| Full::new(ebbpool::<u64>(blocks, E::default()), blocks));
    table
        .row(format!("{blocks} blocks, hit, {evictor}"))
        .contender(evictor, |ops| cache.hits(blocks, ops))
        .contender("dashmap", |ops| map.hits(blocks, ops))
        .contender("dashmap of Arcs", |ops| arcs.hits(blocks, ops))
        .time();

    let pinned = LazyCell::new(|| mostly_pinned(blocks, E::default()));
    table
        .row(format!("{blocks} blocks, insert, {evictor}"))
        .contender(evictor, |ops| cache.inserts(ops))
        .contender("90% pinned", |ops| pinned.inserts(ops))
        .contender("90% own dataset", mostly_own_dataset(blocks, E::default()))
        .contender("dashmap", |ops| map.inserts(ops))
        .time();
}

pub(crate) fn rows(table: &mut Table) {
    for blocks in [10_000, 10_000_000] {
        let map = LazyCell::new(|| Full::new(Bare::new(blocks), blocks));
        let arcs = LazyCell::new(|| Full::new(Bare::new(blocks), blocks));
        of_evictor::<Clock>(table, ("Clock", blocks), &map, &arcs);
        of_evictor::<Lru>(table, ("Lru", blocks), &map, &arcs);
        of_evictor::<Lirs>(table, ("Lirs", blocks), &map, &arcs);
    }
}
