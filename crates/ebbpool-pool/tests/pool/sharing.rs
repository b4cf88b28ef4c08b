//! Caps, floors, limits and weights.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use ebbpool_policy::{Claim, Layout, Load, Policy, Static, Terms};
use ebbpool_pool::ErrorKind::{Exhausted, Invalid, OverBudget, OverCap, OverLimit, WouldBlock};
use ebbpool_pool::Pool;

use crate::support::{Shelf, holding, kind, pool, pool_with, unified};

#[test]
fn each_of_n_tasks_gets_at_most_one_nth() {
    let pool = pool();
    let _others = [pool.holder("a", 1), pool.holder("b", 1), pool.holder("c", 1)];
    let mut memory = pool.holder("d", 0);
    assert_eq!(memory.acquire(1000).unwrap(), 250);
    assert_eq!(memory.acquire(1).unwrap(), 0);
    assert_eq!(kind(memory.try_grow(1)), OverCap);
    assert_eq!(kind(memory.grow(1)), OverCap);
}

#[test]
fn acquire_waits_only_below_half_of_the_share() {
    let pool = pool();
    let mut first = pool.holder("first", 751);
    let mut second = pool.holder("second", 0);
    assert_eq!(kind(second.try_acquire(500)), WouldBlock);
    assert_eq!(kind(second.try_grow(250)), Exhausted);
    first.shrink(1);
    assert_eq!(second.try_acquire(500).unwrap(), 250);
}

#[test]
fn the_reservations_of_a_task_share_one_cap() {
    let pool = pool();
    let _other = pool.holder("other", 1);
    let task = pool.task("query");
    let _sort = holding(&task, "sort", 300);
    let mut join = task.reservation("join");
    assert_eq!(join.acquire(300).unwrap(), 200);
    assert_eq!(task.held(), 500);
}

#[test]
fn idle_tasks_do_not_shrink_the_share() {
    let pool = pool();
    let mut idle: Vec<_> = (0..4).map(|_| pool.holder("idle", 0)).collect();
    assert_eq!(kind(idle[0].try_grow(1001)), OverBudget);
    idle[1].grow(10).unwrap();
    idle[1].free();
    drop(pool.holder("fifth", 900));
    let _three = ["a", "b", "c"].map(|name| pool.holder(name, 300));
}

#[test]
fn a_task_that_was_granted_nothing_counts_until_it_shrinks() {
    let pool = pool();
    let mut limited = pool.task_builder("limited").limit(0).build().reservation("scan");
    assert_eq!(limited.acquire(10).unwrap(), 0);
    let mut memory = pool.holder("other", 0);
    assert_eq!(memory.acquire(1000).unwrap(), 500);
    limited.shrink(0);
    assert_eq!(memory.acquire(1000).unwrap(), 500);
}

#[test]
fn the_share_counts_evictable_cache_and_a_refusal_evicts_nothing() {
    let pool = pool_with(1000, unified(0.4));
    let _cache = Shelf::new(&pool, "cache", &[100; 9]);
    let _b = pool.holder("b", 50);
    let mut a = pool.holder("a", 200);
    assert_eq!(pool.held(), (250, 700));
    assert_eq!(kind(a.grow(200)), OverCap);
    assert_eq!(pool.held(), (250, 700));
    a.grow(100).unwrap();
    assert_eq!(pool.held(), (350, 600));
}

#[test]
fn a_limit_binds_even_when_memory_is_idle() {
    let pool = pool();
    let mut memory = pool.task_builder("small").limit(300).build().reservation("sort");
    assert_eq!(kind(memory.grow(301)), OverLimit);
    assert_eq!(memory.acquire(1000).unwrap(), 300);
    assert_eq!(kind(memory.try_grow(1)), OverLimit);
    memory.force_grow(50).unwrap();
    assert_eq!(memory.size(), 350);
}

#[test]
fn shares_follow_weights() {
    let pool = pool();
    let mut heavy = holding(&pool.task_builder("heavy").weight(3).build(), "sort", 1);
    let mut light = holding(&pool.task_builder("light").weight(0).build(), "sort", 1);
    assert_eq!(light.acquire(1000).unwrap(), 249);
    assert_eq!(heavy.acquire(1000).unwrap(), 749);
}

#[test]
fn static_regions_lend_nothing() {
    let pool = pool_with(1000, Static::new(400, 600, 0));
    let cache = Shelf::new(&pool, "cache", &[]);
    assert_eq!(kind(cache.put(601)), OverBudget);
    let mut memory = pool.holder("sort", 0);
    assert_eq!(kind(memory.grow(401)), OverBudget);
    cache.put(600).unwrap();
    assert_eq!(memory.acquire(1000).unwrap(), 400);
    assert_eq!((pool.held(), pool.storage_ceiling()), ((400, 600), 600));
}

/// Promises everything, and panics on demand.
#[derive(Debug, Default)]
struct Reckless {
    panics: AtomicBool,
}

impl Policy for Reckless {
    fn layout(&self, budget: u64) -> Layout {
        Layout::shared(budget.max(1000), 0)
    }

    fn terms(&self, _: &Load, _: &Claim) -> Terms {
        assert!(!self.panics.load(SeqCst), "a faulty policy");
        let all = u64::MAX;
        Terms { cap: all, floor: 0, share: all, execution_limit: all, protected: 0 }
    }
}

#[test]
fn no_policy_takes_the_pool_over_its_budget() {
    let pool = pool_with(1000, Reckless::default());
    let mut memory = pool.holder("greedy", 900);
    assert_eq!(kind(memory.try_grow(101)), Exhausted);
    assert_eq!(memory.acquire(u64::MAX).unwrap(), 100);
    assert_eq!(kind(pool.resize(999)), Invalid);
    assert_eq!(kind(Pool::builder(999).policy(Reckless::default()).build()), Invalid);
}

#[test]
fn a_policy_that_panics_grants_nothing_and_loses_nothing() {
    let policy = Arc::new(Reckless::default());
    let pool = pool_with(1000, policy.clone());
    let mut memory = pool.holder("sort", 100);
    policy.panics.store(true, SeqCst);
    let error = memory.grow(100).unwrap_err();
    assert!(error.to_string().contains("has panicked"), "{error}");
    drop(memory);
    policy.panics.store(false, SeqCst);
}
