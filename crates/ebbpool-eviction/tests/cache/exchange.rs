//! Inserts that take the place of their victims in one step.

use ebbpool_eviction::{Cache, Clock, Evictor, Lru};

use crate::support::{Budget, Bytes, Heard, fill, resident};

/// All that can be seen of a cache after each of a seeded series of calls.
fn history(evictor: impl Evictor, seed: u64, has_listener: bool) -> Vec<impl Eq + std::fmt::Debug> {
    let budget = Budget::new(1000);
    let builder = Cache::builder(&budget, evictor);
    let cache: Bytes =
        if has_listener { builder.listener(Heard::default().listener()) } else { builder }.build();
    let (mut random, mut pins) = (fastrand::Rng::with_seed(seed), [const { None }; 2]);
    let call = |_| {
        let (key, weight) =
            (random.u32(..40), if seed.is_multiple_of(2) { 50 } else { random.u64(1..200) });
        match random.u8(..10) {
            0 => pins[random.usize(..2)] = cache.get(&key),
            1..5 => drop(cache.get(&key)),
            _ => fill(&cache, [key], weight),
        }
        let (stats, evictions) = (cache.stats(), budget.snapshot().evictions);
        (resident(&cache, 0..40), budget.storage(), stats.evictions, stats.evicted_bytes, evictions)
    };
    (0..500).map(call).collect()
}

/// A cache with a listener evicts through the pool.
#[test]
fn an_exchange_evicts_and_counts_as_the_pool_would() {
    for seed in 0..20 {
        assert_eq!(history(Lru::default(), seed, false), history(Lru::default(), seed, true));
    }
    for seed in (0..20).step_by(2) {
        assert_eq!(history(Clock::default(), seed, false), history(Clock::default(), seed, true));
    }
}

#[test]
fn a_block_that_takes_the_slot_of_one_from_before_a_clear_is_new() {
    /// Inserts two blocks into the full cache as it is dropped, which is in the middle of the clear.
    struct Value(Option<Cache<u32, Self>>);

    impl Drop for Value {
        fn drop(&mut self) {
            if let Some(cache) = self.0.take() {
                (5000..5002).for_each(|key| cache.insert_weighted(key, Self(None), 1).unwrap());
            }
        }
    }

    let budget = Budget::new(3000);
    let cache = budget.lru();
    cache.insert_weighted(0, Value(Some(cache.clone())), 1).unwrap();
    (1..3000).for_each(|key| cache.insert_weighted(key, Value(None), 1).unwrap());
    cache.clear();
    assert_eq!((cache.len(), cache.contains(&5000), cache.contains(&5001)), (2, true, true));
}
