//! Charges, handles, replacement and removal.

use std::collections::HashMap;
use std::error::Error;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use ebbpool_eviction::Departure::{Evicted, Removed, Replaced};
use ebbpool_eviction::{Cache, CacheError, Handle, Lru, Removal, Weigh};

use crate::support::{Budget, Bytes, Heard, fill, resident};

#[test]
fn insert_charges_the_value_the_key_and_the_bookkeeping() {
    let budget = Budget::new(1 << 20);
    let cache = budget.lru::<String, Vec<u8>>();
    cache.insert("k".repeat(1000), Vec::with_capacity(4096)).unwrap();
    assert!((5096 + 48..5096 + 200).contains(&budget.storage()), "{}", budget.storage());
    assert!(cache.get("k".repeat(1000).as_str()).is_some());
}

#[test]
fn values_weigh_what_they_own() {
    let word = || String::from("four");
    assert_eq!(7_u64.heap_bytes(), 0);
    assert_eq!(vec![0_u32; 10].heap_bytes(), 40);
    assert_eq!(vec![word(), word()].heap_bytes(), 2 * (size_of::<String>() as u64 + 4));
    assert_eq!((Some(word()), [word()], "borrowed").heap_bytes(), 8);
    assert_eq!(Box::<str>::from("four").heap_bytes(), 4);
    assert_eq!(Arc::<[u8]>::from([0; 100]).heap_bytes(), 100 + 2 * size_of::<usize>() as u64);
    assert!(HashMap::from([(1_u64, vec![0_u8; 100])]).heap_bytes() > 132);
}

#[test]
fn one_block_may_fill_the_budget_and_no_more() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, [1], 1000);
    for weight in [1001, u64::MAX] {
        let refused = cache.insert_weighted(2, vec![2], weight).unwrap_err();
        assert!(matches!(refused.error, CacheError::Memory(_)));
        assert_eq!(refused.value, [2]);
    }
    fill(&cache, [3], 0);
    assert_eq!((resident(&cache, 0..4), budget.storage()), (vec![1, 3], 1000));
}

#[test]
fn a_refusal_converts_to_a_boxed_error_whatever_the_value() {
    struct Opaque;
    let budget = Budget::new(10);
    let cache = Cache::builder(&budget, Lru::default()).name("pages").build();
    let insert = || -> Result<(), Box<dyn Error + Send + Sync>> {
        Ok(cache.insert_weighted(1, Opaque, 11)?)
    };
    assert!(insert().unwrap_err().to_string().contains("pages"));
}

#[test]
fn a_block_with_many_readers_is_charged_once() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, [1], 400);
    let _readers = [(); 5].map(|()| cache.get(&1).unwrap());
    budget.work().try_grow(600).unwrap();
    assert_eq!(budget.storage(), 400);
}

#[test]
fn hits_leave_no_pin_and_clearing_leaves_no_charge() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, [1], 600);
    for _ in 0..5 {
        assert_eq!(cache.get(&1).unwrap().clone()[0], 1);
    }
    budget.work().try_grow(1000).unwrap();
    fill(&cache, 0..10, 100);
    for _ in 0..2 {
        cache.clear();
        assert_eq!((budget.storage(), cache.len()), (0, 0));
    }
}

#[test]
fn a_value_is_charged_until_its_last_handle_drops_and_is_dropped_then() {
    type Depart = fn(&Cache<u32, Arc<()>>);
    let departures: [Depart; 3] = [
        |cache| assert!(cache.remove(&1)),
        |cache| cache.insert_weighted(1, Arc::new(()), 0).unwrap(),
        Cache::clear,
    ];
    for depart in departures {
        let budget = Budget::new(1000);
        let (cache, value) = (budget.lru(), Arc::new(()));
        cache.insert_weighted(1, Arc::clone(&value), 300).unwrap();
        let first = cache.get(&1).unwrap();
        depart(&cache);
        let second = first.clone();
        drop(first);
        assert_eq!((budget.storage(), Arc::strong_count(&value)), (300, 2));
        drop(second);
        assert_eq!((budget.storage(), Arc::strong_count(&value)), (0, 1));
    }
}

#[test]
fn a_handle_outlives_its_cache_and_keeps_only_its_own_block() {
    let budget = Budget::new(1000);
    let witness = Arc::new(());
    let held = Arc::clone(&witness);
    let cache = Cache::builder(&budget, Lru::default()).listener(move |_| _ = &held).build();
    fill(&cache, 0..10, 100);
    let block = cache.get(&7).unwrap();
    drop(cache);
    assert_eq!(budget.storage(), 100);
    let read = move || (*Handle::key(&block), Handle::weight(&block), block[0]);
    assert_eq!(std::thread::spawn(read).join().unwrap(), (7, 100, 7));
    assert_eq!(Arc::strong_count(&witness), 1, "the cache itself has been freed");
}

#[test]
fn an_unpinned_old_value_is_room_for_its_replacement() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, [1], 600);
    fill(&cache, [2, 3], 200);
    fill(&cache, [1], 500);
    assert_eq!((resident(&cache, 0..4), budget.storage()), (vec![1, 2, 3], 900));
    fill(&cache, [2], 400);
    assert_eq!((resident(&cache, 0..4), budget.storage()), (vec![1, 2], 900));
    fill(&cache, [1], 1000);
    assert_eq!((resident(&cache, 0..4), budget.storage()), (vec![1], 1000));
}

#[test]
fn a_refused_replacement_changes_nothing() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, [1], 600);
    fill(&cache, [2], 400);
    assert!(cache.insert_weighted(1, vec![], 1001).is_err());
    let _pinned = cache.get(&1).unwrap();
    assert!(cache.insert_weighted(1, vec![], 600).is_err());
    assert_eq!((cache.get(&1).unwrap().len(), cache.len(), budget.storage()), (600, 2, 1000));
}

#[test]
fn insert_if_absent_and_try_remove_leave_what_they_find_in_use() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, [1], 500);
    assert!(cache.insert_if_absent(2, vec![2], 500).unwrap());
    assert!(!cache.insert_if_absent(2, vec![9], 1000).unwrap());
    let pinned = cache.get(&2).unwrap();
    assert_eq!((cache.try_remove(&2), pinned[0], cache.len()), (Removal::Pinned, 2, 2));
    drop(pinned);
    assert_eq!([cache.try_remove(&2), cache.try_remove(&2)], [Removal::Removed, Removal::Absent]);
}

#[test]
fn retain_and_remove_dataset_take_only_what_they_name() {
    let budget = Budget::new(1000);
    let datasets = |key: &u32| (*key < 200).then_some(u64::from(key / 100));
    let cache: Bytes = Cache::builder(&budget, Lru::default()).datasets(datasets).build();
    fill(&cache, 0..300, 1);
    cache.remove_dataset(1);
    cache.retain(|key, value| cache.contains(key) && value.unwrap()[0] % 2 == 0);
    let expected: Vec<_> = (0..100).chain(200..300).filter(|key| key % 2 == 0).collect();
    assert_eq!((resident(&cache, 0..300), budget.storage()), (expected, 100));
}

#[test]
fn the_listener_and_the_statistics_tell_what_happened() {
    let budget = Budget::new(1000);
    let heard = Heard::default();
    let cache: Bytes = Cache::builder(&budget, Lru::default()).listener(heard.listener()).build();
    fill(&cache, [1, 2, 3, 3], 400);
    let _orphan = cache.get(&2).unwrap();
    cache.remove(&2);
    assert!(cache.get(&1).is_none() && cache.get(&2).is_none() && cache.get(&4).is_none());
    assert!(cache.peek(&3).is_some());
    assert_eq!(heard.take(), [(1, Evicted), (3, Replaced), (2, Removed)]);

    let stats = cache.stats();
    assert_eq!((stats.blocks, stats.bytes, stats.charged_bytes), (1, 400, 800));
    assert_eq!((stats.hits, stats.misses, stats.hit_ratio()), (1, 3, 0.25));
    assert_eq!((stats.evictions, stats.evicted_bytes), (1, 400));
    drop(cache);
    assert_eq!(heard.take(), []);
}

#[test]
fn keys_with_one_hash_keep_their_own_values() {
    #[derive(Clone, PartialEq, Eq)]
    struct Colliding(u32);
    impl Hash for Colliding {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }
    let budget = Budget::new(50);
    let cache = budget.lru();
    (0..100).for_each(|key| cache.insert_weighted(Colliding(key), key, 1).unwrap());
    for key in 0..100 {
        assert_eq!(cache.get(&Colliding(key)).map(|value| *value), (key >= 50).then_some(key));
    }
}

#[test]
fn large_and_over_aligned_values_are_kept_intact() {
    #[repr(align(256))]
    struct Page([u32; 500]);
    let budget = Budget::new(100);
    let cache = budget.lru();
    (0..300).for_each(|key| cache.insert_weighted(key, Page([key; 500]), 1).unwrap());
    assert!((200..300).all(|key| cache.get(&key).unwrap().0 == [key; 500]));
}
