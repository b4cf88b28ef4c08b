//! What the oldest waiter keeps from others, and what it lends them.

use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::ErrorKind::Exhausted;
use ebbpool_pool::Pool;
use futures::executor::block_on;

use crate::support::{Call, Checked, Shelf, kind, pool, pool_with, sorter, unified};

#[test]
fn freed_bytes_are_earmarked_for_the_oldest_waiter() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[]);
    let mut hog = pool.holder("hog", 1000);
    let [mut old, mut young, mut late] = ["old", "young", "late"].map(|name| pool.holder(name, 0));
    let mut old = Call::waiting(old.grow_async(200));
    let mut young = Call::waiting(young.grow_async(50));

    hog.shrink(199);
    assert!(!old.is_woken() && !young.is_woken());
    assert_eq!(kind(late.try_grow(1)), Exhausted);
    assert_eq!(kind(cache.put(1)), Exhausted);
    old.still_waits();

    hog.shrink(50);
    assert!(old.is_woken() && !young.is_woken());
    young.still_waits();
    hog.shrink(11);
    late.try_grow(4).unwrap();
    cache.put(6).unwrap();
    young.ends().unwrap();
    old.ends().unwrap();
}

#[test]
fn a_waiter_that_leaves_passes_its_earmark_on() {
    let pool = pool();
    let mut hog = pool.holder("hog", 1000);
    let [mut old, mut young] = ["old", "young"].map(|name| pool.holder(name, 0));
    let old = Call::waiting(old.grow_async(200));
    let young = Call::waiting(young.grow_async(50));
    hog.shrink(100);
    drop(old);
    young.ends().unwrap();
}

#[test]
fn two_partial_earmarks_do_not_keep_each_other_waiting() {
    let pool = pool_with(1000, Elastic::default());
    let task = pool.task("young");
    let sort = sorter(&task, "sort", 150);
    let (_idle, hog) = (pool.holder("idle", 100), pool.holder("hog", 750));
    let (mut old, mut young) = (pool.holder("old", 0), task.reservation("join"));
    let old_call = Call::waiting(old.grow_async(800));
    let mut young_call = Call::waiting(young.grow_async(800));
    assert_eq!(sort.size(), 0, "spilled for the younger");

    drop(hog);
    young_call.still_waits();
    old_call.ends().unwrap();
    drop(old);
    young_call.ends().unwrap();
}

#[test]
fn a_holder_that_fits_goes_before_a_waiter_that_waits_for_it() {
    let pool = pool_with(1000, Elastic::default());
    let [mut old, mut young] = ["old", "young"].map(|name| pool.holder(name, 400));
    let mut old = Call::waiting(old.grow_async(500));
    block_on(young.grow_async(100)).unwrap();
    old.still_waits();
    drop(young);
    old.ends().unwrap();
}

#[test]
fn an_earmark_does_not_count_against_the_limit_of_a_holder_that_borrows_from_it() {
    let pool = pool_with(1000, Elastic::default());
    let [mut join, mut sort] = ["join", "sort"].map(|name| pool.holder(name, 300));
    sort.set_spillable(true);
    let mut join = Call::waiting(join.grow_async(500));
    sort.within(Duration::from_secs(5)).grow(100).unwrap();
    join.still_waits();
    drop(sort);
    join.ends().unwrap();
}

#[test]
fn the_earmark_of_an_acquire_follows_its_cap_as_tasks_end() {
    let pool = pool();
    let others = [(); 8].map(|()| pool.holder("other", 1));
    let mut hog = pool.holder("hog", 0);
    hog.force_grow(992).unwrap();
    let [mut old, mut young] = ["old", "young"].map(|name| pool.holder(name, 0));
    let old = Call::waiting(old.acquire_async(400));
    let mut young = Call::waiting(young.acquire_async(400));
    drop(others);
    hog.shrink(172);
    young.still_waits();
    assert_eq!(old.ends().unwrap(), 180);
}

#[test]
fn holders_go_on_working_while_somebody_waits_for_them() {
    let pool = pool();
    let (_build, mut small) = (pool.holder("build", 600), pool.holder("small", 200));
    let mut large = pool.holder("large", 0);
    let mut large = Call::waiting(large.grow_async(300));
    for _ in 0..10 {
        small.try_grow(50).unwrap();
        small.grow(50).unwrap();
        small.shrink(100);
    }
    large.still_waits();
    drop(small);
    large.ends().unwrap();
}

#[test]
fn holders_that_take_turns_do_not_starve_a_large_request() {
    let pool = pool_with(1000, Elastic::default());
    let [mut a, mut b] = [401, 1].map(|bytes| pool.holder("rival", bytes));
    let mut large = pool.holder("large", 0);
    let large = Call::waiting(large.grow_async(700));
    b.try_grow(400).unwrap();
    a.shrink(400);
    assert_eq!(kind(a.try_grow(400)), Exhausted, "it owes nothing, so it is not waited for");
    b.try_grow(10).unwrap();
    b.shrink(410);
    large.ends().unwrap();
}

#[test]
fn a_borrower_that_stays_idle_does_not_hold_back_other_holders_until_the_deadline() {
    let pool = Checked(Pool::builder(1000).policy(Elastic::default()).build().unwrap());
    let [mut a, mut b] = [401, 1].map(|bytes| pool.holder("rival", bytes));
    let mut large = pool.holder("large", 0);
    let _large = Call::waiting(large.grow_async(700));
    b.try_grow(400).unwrap();
    a.shrink(400);
    a.grow(100).unwrap();
}

#[test]
fn a_waiter_earmarks_nothing_that_the_policy_would_not_let_it_use() {
    let pool = pool_with(1000, Elastic::default());
    let (_join, mut sort) = (pool.holder("join", 700), pool.holder("sort", 60));
    sort.set_spillable(true);
    let _sort = Call::waiting(sort.grow_async(200));
    drop(pool.holder("newcomer", 240));
}

#[test]
fn loads_borrow_only_what_they_cannot_evict_and_the_waiter_takes_that_back() {
    let pool = pool_with(1000, unified(0.5));
    let cache = Shelf::new(&pool, "cache", &[]);
    let (mut join, mut next) = (pool.holder("join", 600), pool.holder("next", 0));
    let mut next = Call::waiting(next.grow_async(490));
    assert_eq!(kind(cache.put(10)), Exhausted);
    (0..100).for_each(|_| cache.load(10).unwrap());
    assert_eq!(pool.held(), (600, 10));

    cache.pin();
    (0..9).for_each(|_| cache.load(10).unwrap());
    join.shrink(100);
    next.still_waits();
    assert_eq!(kind(cache.load(10)), Exhausted, "the waiter lacks only what loads have borrowed");
    cache.unpin();
    next.ends().unwrap();
}

#[test]
fn whoever_may_hold_the_pins_that_a_waiter_needs_can_reserve() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[600]);
    cache.pin();
    let mut next = pool.holder("next", 0);
    let next = Call::waiting(next.grow_async(450));
    drop(pool.holder("scan", 10));
    cache.unpin();
    next.ends().unwrap();
}
