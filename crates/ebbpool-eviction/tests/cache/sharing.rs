//! Several caches in one pool.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use ebbpool_eviction::{Cache, Clock, Evictor, Lru, RawBytes, StorageLevel};
use ebbpool_pool::{Account, Demand, Purpose, Reclaim};

use crate::support::{Budget, Bytes, Heard, disk, fill, resident};

#[test]
fn the_coldest_blocks_go_first_whichever_cache_has_them() {
    let (budget, heard) = (Budget::new(1000), Heard::default());
    let caches: [Bytes; 3] = [(); 3]
        .map(|()| Cache::builder(&budget, Lru::default()).listener(heard.listener()).build());
    for (key, cache) in [0, 0, 1, 2, 1, 1, 0, 2, 1, 1].into_iter().enumerate() {
        fill(&caches[cache], [key as u32], 100);
    }
    drop(caches[0].get(&1));
    fill(&caches[2], [10], 100);
    budget.squeeze(1000);
    assert_eq!(heard.take_keys(), [0, 2, 3, 4, 5, 6, 7, 8, 9, 1, 10]);
}

#[test]
fn a_heavy_warm_block_does_not_go_with_a_light_cold_one() {
    let budget = Budget::new(1000);
    let (first, second): (Bytes, Bytes) = (budget.lru(), budget.lru());
    fill(&first, [0], 1);
    fill(&second, [0], 9);
    fill(&first, [1], 990);
    budget.squeeze(10);
    assert_eq!((resident(&first, 0..2), second.len()), (vec![1], 0));
}

#[test]
fn an_eviction_that_spans_caches_is_all_or_nothing() {
    let budget = Budget::new(1000);
    let (small, large): (Bytes, Bytes) = (budget.lru(), budget.lru());
    fill(&small, 0..3, 100);
    fill(&large, 0..7, 100);
    let pinned = small.get(&0).unwrap();
    assert!(budget.work().try_grow(901).is_err() && large.insert_weighted(7, vec![], 901).is_err());
    assert_eq!((small.len(), large.len()), (3, 7));

    let second = large.get(&0).unwrap();
    assert!(budget.work().try_grow(801).is_err(), "the pool's earlier count is only a limit");
    assert_eq!((small.len(), large.len()), (3, 7));
    drop((pinned, second));
    budget.work().try_grow(1000).unwrap();
}

#[test]
fn an_old_block_that_cannot_be_evicted_does_not_make_its_cache_yield() {
    let budget = Budget::new(1000);
    let busy: Bytes = Cache::builder(&budget, Lru::default())
        .datasets(|&key| (key % 100 == 1).then_some(1))
        .build();
    let idle: Bytes = budget.lru();
    fill(&busy, 0..2, 100);
    fill(&idle, 0..4, 100);
    fill(&busy, 2..6, 100);
    let _pinned = busy.peek(&0);
    fill(&busy, [101, 201], 100);
    assert_eq!((busy.len(), resident(&idle, 0..4)), (8, vec![2, 3]));
}

#[test]
fn an_idle_cache_makes_way_for_a_busy_one_whatever_their_evictors() {
    let evictors: [fn() -> Box<dyn Evictor>; 2] =
        [|| Box::new(Lru::default()), || Box::new(Clock::default())];
    for (first, second) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let budget = Budget::new(2000);
        let [idle, busy]: [Bytes; 2] =
            [first, second].map(|it| Cache::new(&budget, evictors[it]()));
        fill(&idle, 0..2000, 1);
        (0..2000).for_each(|key| drop(idle.get(&key)));
        for key in (0..1600).cycle().take(4 * 1600).filter(|key| busy.get(key).is_none()) {
            fill(&busy, [key], 1);
        }
        assert_eq!((idle.len(), busy.len()), (400, 1600), "evictors {first} and {second}");
    }
}

#[test]
fn the_index_of_an_idle_disk_cache_makes_way_too() {
    let budget = Budget::new(1_000_000);
    let idle: Bytes = Cache::builder(&budget, Lru::default()).disk(disk(), RawBytes).build();
    let busy: Bytes = budget.lru();
    fill(&idle.with_level(StorageLevel::DiskOnly), 0..2000, 1);
    assert!(idle.stats().disk_index_bytes > 300_000);
    fill(&busy, 0..90, 10_000);
    assert_eq!(busy.len(), 90);
}

/// A cache of one pinned byte, which counts the questions that it is asked.
struct Bystander(Account, Arc<AtomicU64>);

impl Bystander {
    fn answer(&self, answer: u64) -> u64 {
        self.1.fetch_add(1, Relaxed);
        answer
    }
}

impl Reclaim for Bystander {
    fn evictable(&self, _: &Demand<'_>) -> u64 {
        self.answer(0)
    }

    fn evict(&self, _: &mut Demand<'_>) -> Result<(), u64> {
        Err(self.answer(0))
    }

    fn coldest(&self) -> Option<u64> {
        Some(self.answer(u64::MAX))
    }
}

#[test]
fn inserts_and_refusals_do_not_ask_caches_that_have_not_changed() {
    let (budget, questions) = (Budget::new(1500), Arc::new(AtomicU64::new(0)));
    let new = |this: &Weak<Bystander>| {
        Bystander(budget.account("other", this.clone()), questions.clone())
    };
    let others: Vec<_> = (0..500).map(|_| Arc::new_cyclic(new)).collect();
    others.iter().for_each(|other| other.0.charge(1, Purpose::Block, &**other).unwrap());
    let cache: Bytes = budget.lru();
    for keys in [0..20, 20..1000] {
        questions.store(0, Relaxed);
        for key in keys {
            fill(&cache, [key], 100);
            assert!(budget.work().try_grow(1001).is_err());
            assert!(cache.insert_weighted(5000, vec![], 1001).is_err());
        }
    }
    assert_eq!(questions.load(Relaxed), 0);
}
