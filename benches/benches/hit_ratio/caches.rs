//! The contenders. Each has one shard, blocks of equal weight, and inserts on every miss.

use std::collections::BTreeSet;

use ebbpool::{Clock, Evictor, Lru, MemoryManager};
use ebbpool_lirs::Lirs;
use foyer_memory::{CacheBuilder, S3FifoConfig};

use crate::traces::Trace;

/// Counts the hits of a cache with room for so many blocks.
type Hits = fn(&Trace, usize) -> usize;

pub(crate) const CACHES: [(&str, Hits); 7] = [
    ("Lirs", ebbpool::<Lirs>),
    ("Lru", ebbpool::<Lru>),
    ("Clock", ebbpool::<Clock>),
    ("quick_cache", quick_cache),
    ("moka", moka),
    ("foyer S3-FIFO", foyer),
    ("Belady", belady),
];

fn replay(trace: &Trace, read: impl Fn(&usize) -> bool, write: impl Fn(usize)) -> usize {
    let misses = trace.keys.iter().filter(|key| !read(key)).map(|&key| write(key)).count();
    trace.keys.len() - misses
}

fn ebbpool<E: Evictor + Default>(trace: &Trace, capacity: usize) -> usize {
    let cache = MemoryManager::new(capacity as u64).unwrap().cache(E::default());
    replay(trace, |key| cache.get(key).is_some(), |key| cache.insert_weighted(key, (), 1).unwrap())
}

fn quick_cache(trace: &Trace, capacity: usize) -> usize {
    let cache = std::cell::RefCell::new(quick_cache::unsync::Cache::new(capacity));
    replay(trace, |key| cache.borrow().get(key).is_some(), |key| cache.borrow_mut().insert(key, ()))
}

fn moka(trace: &Trace, capacity: usize) -> usize {
    let cache = moka::sync::Cache::new(capacity as u64);
    let write = |key| {
        cache.insert(key, ());
        // Otherwise it evicts late, and holds more than its capacity meanwhile.
        cache.run_pending_tasks();
    };
    replay(trace, |key| cache.get(key).is_some(), write)
}

fn foyer(trace: &Trace, capacity: usize) -> usize {
    let builder = CacheBuilder::new(capacity).with_shards(1);
    let cache: foyer_memory::Cache<usize, ()> =
        builder.with_eviction_config(S3FifoConfig::default()).build();
    replay(trace, |key| cache.get(key).is_some(), |key| drop(cache.insert(key, ())))
}

/// Evicts the block that is needed furthest in the future.
fn belady(trace: &Trace, capacity: usize) -> usize {
    let end = trace.keys.len();
    // Past the end, so that each key that is never used again has a time of its own.
    let mut upcoming: Vec<usize> = (end..end + trace.distinct).collect();
    let mut next_use = vec![0; end];
    for (time, &key) in trace.keys.iter().enumerate().rev() {
        next_use[time] = std::mem::replace(&mut upcoming[key], time);
    }

    let (mut cached, mut hits) = (BTreeSet::new(), 0);
    for (time, next_use) in next_use.into_iter().enumerate() {
        if cached.remove(&time) {
            hits += 1;
        } else if cached.len() == capacity {
            cached.pop_last();
        }
        cached.insert(next_use);
    }
    hits
}
