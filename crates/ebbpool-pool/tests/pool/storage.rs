//! Caches of a user's own, through `Account` and `Reclaim`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;

use ebbpool_policy::Static;
use ebbpool_pool::ErrorKind::{Exhausted, OverBudget};
use ebbpool_pool::Purpose::Unroll;

use crate::support::{Shelf, kind, pool, pool_with, unified};

#[test]
fn storage_borrows_idle_memory_and_never_evicts_execution() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[1000]);
    let _sort = pool.holder("sort", 700);
    cache.put(200).unwrap();
    assert_eq!(pool.storage_ceiling(), 300);
    assert_eq!((kind(cache.put(301)), kind(cache.put(u64::MAX))), (Exhausted, OverBudget));
    assert_eq!(pool.held(), (700, 200));
    cache.put(300).unwrap();
    assert_eq!(pool.held(), (700, 300));
}

#[test]
fn execution_stops_at_the_protected_region() {
    let pool = pool_with(1000, unified(0.5));
    let _cache = Shelf::new(&pool, "cache", &[100; 10]);
    assert_eq!(pool.holder("sort", 0).acquire(1000).unwrap(), 500);
    assert_eq!(pool.held(), (0, 500));
}

#[test]
fn only_calls_that_may_wait_allow_io() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[100; 10]);
    let mut memory = pool.holder("sort", 100);
    memory.try_acquire(100).unwrap();
    assert_eq!(cache.writes.load(SeqCst), 0);
    memory.grow(100).unwrap();
    assert_eq!(cache.writes.load(SeqCst), 1);
}

#[test]
fn the_cache_that_stored_longest_ago_yields_first_and_eviction_spans_caches() {
    let pool = pool();
    let caches = [3, 5, 2].map(|blocks| Shelf::new(&pool, "cache", &vec![100; blocks]));
    let held = || caches.each_ref().map(|cache| cache.account.held());
    caches[2].put(100).unwrap();
    assert_eq!(held(), [200, 500, 300]);
    caches[2].pin();
    let mut memory = pool.holder("sort", 0);
    assert_eq!((kind(memory.try_grow(701)), held()), (Exhausted, [200, 500, 300]));
    memory.try_grow(500).unwrap();
    assert_eq!(held(), [0, 200, 300]);
}

#[test]
fn unroll_memory_is_storage_until_it_is_committed_or_released() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[]);
    cache.account.charge(600, Unroll, &*cache).unwrap();
    assert_eq!((pool.usage().unroll, cache.account.held()), (600, 600));
    cache.account.finish_unroll(300);
    cache.account.release_unroll(200);
    assert_eq!((pool.usage().unroll, pool.held()), (100, (0, 400)));
}

#[test]
fn static_unrolling_evicts_only_up_to_its_limit() {
    let pool = pool_with(1000, Static::new(400, 600, 200));
    let cache = Shelf::new(&pool, "cache", &[100; 6]);
    cache.account.charge(100, Unroll, &*cache).unwrap();
    assert_eq!(kind(cache.account.charge(300, Unroll, &*cache)), Exhausted);
    assert_eq!(pool.held(), (0, 500));
}

#[test]
fn a_cache_that_miscounts_cannot_corrupt_the_budget() {
    let pool = pool();
    let (cache, _other) = (Shelf::new(&pool, "cache", &[100]), Shelf::new(&pool, "other", &[500]));
    assert!(catch_unwind(AssertUnwindSafe(|| cache.account.release(101))).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| cache.account.release_unroll(1))).is_err());
    assert_eq!(pool.held(), (0, 600));
}
