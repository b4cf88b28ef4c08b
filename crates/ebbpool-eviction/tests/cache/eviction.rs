//! Which blocks go, and when none does.

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use ebbpool_eviction::{BlockId, BlockInfo, Cache, Clock, Departure, Evictor, Lru, RawBytes};
use ebbpool_policy::Unified;
use ebbpool_pool::Pool;
use futures::FutureExt;

use crate::support::{Budget, Bytes, Heard, OnDrop, disk, fill, resident};

fn hundreds(key: &u32) -> Option<u64> {
    Some(u64::from(key / 100))
}

#[test]
fn lru_evicts_the_shortest_run_of_the_least_recently_used() {
    let budget = Budget::new(1000);
    let heard = Heard::default();
    let cache: Bytes = Cache::builder(&budget, Lru::default()).listener(heard.listener()).build();
    fill(&cache, 0..5, 200);
    [1, 0].iter().for_each(|key| drop(cache.get(key)));
    assert!(cache.peek(&2).is_some() && cache.contains(&3));
    budget.squeeze(601);
    assert_eq!(heard.take_keys(), [2, 3, 4, 1]);
}

#[test]
fn clock_gives_a_block_that_was_hit_one_more_round() {
    let budget = Budget::new(400);
    let heard = Heard::default();
    let cache: Bytes = Cache::builder(&budget, Clock::default()).listener(heard.listener()).build();
    fill(&cache, 0..4, 100);
    [1, 0].iter().for_each(|key| drop(cache.get(key)));
    fill(&cache, 4..8, 100);
    assert_eq!(heard.take_keys(), [2, 3, 0, 1]);

    (4..8).for_each(|key| drop(cache.get(&key)));
    budget.work().try_grow(400).expect("hits delay an eviction but do not prevent it");
}

#[test]
fn an_eviction_that_would_fall_short_takes_nothing() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, 0..10, 100);
    let _pinned = cache.get(&5).unwrap();
    assert!(cache.insert_weighted(10, vec![], 901).is_err());
    assert!(budget.work().try_grow(901).is_err());
    assert_eq!(resident(&cache, 0..10).len(), 10);
}

#[test]
fn a_block_evicts_none_of_its_own_dataset() {
    let budget = Budget::new(1000);
    let cache: Bytes = Cache::builder(&budget, Lru::default()).datasets(hundreds).build();
    fill(&cache, [100, 101, 200, 102, 103], 250);
    assert!(cache.insert_weighted(104, vec![], 1).is_err());
    assert_eq!(resident(&cache, 0..300), [100, 101, 102, 103]);
    fill(&cache, [201], 250);
    assert_eq!(resident(&cache, 0..300), [101, 102, 103, 201]);
}

#[test]
fn a_tasks_share_counts_the_cache_that_it_may_evict() {
    let budget = Budget(Pool::builder(1000).policy(Unified::new(0.4).unwrap()).build().unwrap());
    let cache: Bytes = budget.lru();
    fill(&cache, 0..9, 100);
    let (mut a, mut b) = (budget.work(), budget.work());
    b.try_grow(50).unwrap();
    let outcomes = [200, 200, 100].map(|bytes| (a.try_grow(bytes).is_ok(), budget.storage()));
    assert_eq!(outcomes, [(true, 700), (false, 700), (true, 600)]);
}

#[test]
fn a_block_that_several_threads_keep_hitting_is_pinned_like_any_other() {
    for removed in [false, true] {
        let budget = Budget::new(1000);
        let cache: Bytes = Cache::new(&budget, Clock::default());
        fill(&cache, [1], 600);
        let hit_often = || {
            (0..1000).for_each(|_| drop(cache.get(&1)));
            cache.get(&1).unwrap()
        };
        let mine = hit_often();
        let theirs = std::thread::scope(|scope| scope.spawn(hit_often).join().unwrap());
        drop(mine);
        let handles = [theirs, hit_often(), cache.get(&1).unwrap().clone()];

        assert!(!removed || cache.remove(&1));
        let mut work = budget.work();
        let mut grow = pin!(work.grow_async(500));
        for handle in handles {
            assert!(grow.as_mut().now_or_never().is_none());
            assert_eq!((handle[0], budget.storage()), (1, 600));
        }
        futures::executor::block_on(grow).unwrap();
    }
}

#[test]
fn unpinning_a_block_serves_a_request_that_waits_for_it() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, [1], 600);
    let pinned = cache.get(&1).unwrap();
    let mut work = budget.work();
    let mut grow = pin!(work.grow_async(500));
    assert!(grow.as_mut().now_or_never().is_none());
    drop(pinned);
    futures::executor::block_on(grow).unwrap();
    assert!(cache.is_empty());
}

#[test]
fn a_listener_and_a_destructor_may_call_back_in() {
    let budget = Budget::new(1100);
    let heard = Heard::default();
    let mut other = budget.work();
    other.try_grow(100).unwrap();
    let other = Arc::new(Mutex::new(other));
    let shared = Arc::new(Mutex::new(None::<Cache<u32, Option<OnDrop>>>));

    let once = |new_key| {
        let (shared, other, pool) = (Arc::clone(&shared), Arc::clone(&other), budget.clone());
        let done = Arc::new(OnceLock::new());
        move || {
            let cache = shared.lock().unwrap().clone();
            if let (Some(cache), Ok(())) = (cache, done.set(())) {
                assert!(cache.get(&9).is_some());
                cache.insert_weighted(new_key, None, 10).unwrap();
                other.lock().unwrap().shrink(1);
                assert!(pool.usage().storage + pool.usage().execution <= 1100);
            }
        }
    };
    let (in_listener, in_drop, record) = (once(20), once(21), heard.listener());
    let listener = move |notice: ebbpool_eviction::Notice<'_, _, _>| {
        record(notice);
        in_listener();
    };
    let cache = Cache::builder(&budget, Lru::default()).listener(listener).build();
    *shared.lock().unwrap() = Some(cache.clone());
    for key in 0..11 {
        cache.insert_weighted(key, Some(OnDrop::new(in_drop.clone())), 100).unwrap();
    }
    shared.lock().unwrap().take();

    assert_eq!(other.lock().unwrap().size(), 98, "both callbacks ran to their end");
    let gone: Vec<_> = (0..=10).chain([20, 21]).filter(|key| !cache.contains(key)).collect();
    assert_eq!(heard.take_keys(), gone);
}

#[test]
fn a_listener_that_always_inserts_does_not_empty_the_cache() {
    let budget = Budget::new(100_000);
    let cache: Cache<u32, ()> = Cache::builder(&budget, Lru::default())
        .listener(|notice| _ = notice.cache.insert_weighted(notice.key + 1_000_000, (), 1))
        .build();
    (0..=100_000).for_each(|key| cache.insert_weighted(key, (), 1).unwrap());
    assert!((1..10).contains(&cache.stats().evictions));
}

/// Counts the blocks that it offers.
struct Counting(Box<dyn Evictor>, Arc<AtomicU64>);

impl Evictor for Counting {
    fn insert(&mut self, block: BlockId, info: BlockInfo) {
        self.0.insert(block, info);
    }

    fn touch(&mut self, block: BlockId) {
        self.0.touch(block);
    }

    fn remove(&mut self, block: BlockId, why: Departure) {
        self.0.remove(block, why);
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        self.0.propose(&mut |block| {
            self.1.fetch_add(1, Relaxed);
            offer(block)
        });
    }

    fn defers_hits(&self) -> bool {
        self.0.defers_hits()
    }
}

#[test]
fn blocks_that_cannot_be_evicted_are_not_passed_over_again_and_again() {
    type Obstacle = fn(&Budget, &Bytes);
    let pinned: Obstacle = |_, cache| {
        fill(cache, 0..1000, 1);
        let _pins: Vec<_> = (0..900).map(|key| cache.peek(&key)).collect();
        fill(cache, 1000..2000, 1);
    };
    let same_dataset: Obstacle = |_, cache| {
        fill(cache, (10_000..10_900).chain(0..100), 1);
        assert_eq!(
            (11_000..12_000).filter_map(|key| cache.insert_weighted(key, vec![], 1).ok()).count(),
            100
        );
    };
    let unwritten: Obstacle = |budget, cache| {
        fill(&cache.with_level(ebbpool_eviction::StorageLevel::MemoryAndDisk), 0..900, 1);
        for key in 1000..2000 {
            fill(cache, [key], 100);
            budget.work().try_grow(100).unwrap();
        }
    };
    for obstacle in [pinned, same_dataset, unwritten] {
        for evictor in [Box::new(Lru::default()) as Box<dyn Evictor>, Box::new(Clock::default())] {
            let (budget, offers) = (Budget::new(1000), Arc::default());
            let cache = Cache::builder(&budget, Counting(evictor, Arc::clone(&offers)))
                .datasets(|&key| (key >= 10_000).then_some(1))
                .disk(disk(), RawBytes)
                .build();
            obstacle(&budget, &cache.with_level(ebbpool_eviction::StorageLevel::MemoryOnly));
            assert!(offers.load(Relaxed) <= 2000, "{offers:?} offers");
        }
    }
}

#[test]
fn a_refusal_is_not_worked_out_again_until_something_has_changed() {
    let (budget, offers) = (Budget::new(1000), Arc::default());
    let cache = Cache::new(&budget, Counting(Box::new(Lru::default()), Arc::clone(&offers)));
    fill(&cache, 0..900, 1);
    let pinned = cache.get(&0).unwrap();
    assert!((0..100).all(|_| budget.work().try_grow(1000).is_err()));
    assert_eq!(offers.load(Relaxed), 900);

    fill(&cache, [900], 100);
    budget.work().try_grow(999).expect("the new block counts");
    fill(&cache, 1..900, 1);
    assert!(budget.work().try_grow(1000).is_err());
    drop(pinned);
    budget.work().try_grow(1000).expect("so does the block that was pinned");
}

#[test]
fn lru_is_exact_after_any_number_of_hits_with_no_insert_between() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut lru = Lru::default();
    let mut expected: Vec<_> = (0..50).map(BlockId::new).collect();
    expected.iter().for_each(|&block| lru.insert(block, BlockInfo::new(1, 0)));
    for hits in [1, 100, 16_383, 16_384, 16_400, 70_000] {
        for _ in 0..hits {
            // Mostly recent blocks, so that the last hits of the others lie far back.
            let oldest = if random.u16(..1000) == 0 { 0 } else { 45 };
            let block = expected.remove(random.usize(oldest..50));
            expected.push(block);
            lru.touch(block);
        }
        let mut offered = Vec::new();
        lru.propose(&mut |block| {
            offered.push(block);
            ControlFlow::Continue(())
        });
        assert_eq!(offered, expected);
    }
}
