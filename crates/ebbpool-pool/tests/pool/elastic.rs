//! The `Elastic` policy at work in a pool.

use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::ErrorKind::Exhausted;

use crate::support::{Call, Checked, Shelf, impatient, kind, operator, pool_with, sorter};

fn elastic() -> Checked {
    pool_with(1000, Elastic::default())
}

#[test]
fn a_task_borrows_past_its_share_and_is_the_first_to_spill() {
    let pool = elastic();
    let mut small = sorter(&pool.task("small"), "sort", 100);
    let large = sorter(&pool.task("large"), "sort", 800);
    drop(small.grow(100).unwrap());
    assert_eq!((small.size(), large.size()), (200, 0));
}

#[test]
fn the_largest_borrower_spills_itself() {
    let pool = elastic();
    let others = [360, 40].map(|bytes| sorter(&pool.task("other"), "sort", bytes));
    let mut large = sorter(&pool.task("large"), "sort", 500);
    drop(large.grow(50).unwrap());
    assert_eq!([large.size(), others[0].size(), others[1].size()], [50, 360, 40]);
}

#[test]
fn spillable_memory_leaves_headroom_that_fixed_memory_can_use() {
    let pool = elastic();
    let mut sort = pool.holder("sort", 750);
    sort.set_spillable(true);
    assert_eq!(kind(sort.try_grow(1)), Exhausted);
    sort.try_grow_part(0, 10).unwrap();
    assert_eq!(sort.size(), 760);
    let _join = pool.holder("join", 240);
}

#[test]
fn fixed_memory_is_not_held_to_one_nth() {
    let pool = elastic();
    let _others = ["a", "b", "c"].map(|name| pool.holder(name, 10));
    let _join = pool.holder("join", 970);
}

#[test]
fn the_protected_region_yields_only_to_a_request_that_would_fail() {
    let pool = elastic();
    let _cache = Shelf::new(&pool, "cache", &[100; 10]);
    let task = pool.task("query");
    let mut sort = sorter(&task, "sort", 500);
    assert_eq!(kind(sort.lock().unwrap().try_grow(100)), Exhausted);
    let mut join = task.reservation("join");
    join.grow(500).unwrap();
    assert_eq!((sort.size(), pool.held()), (0, (500, 500)));
    join.try_grow(200).unwrap();
    assert_eq!(pool.held(), (700, 300));
}

#[test]
fn an_operator_that_the_pool_can_spill_at_any_time_may_use_most_of_the_headroom() {
    let pool = elastic();
    let mut sort = sorter(&pool.task("a"), "sort", 750);
    let mut guard = sort.lock().unwrap();
    guard.try_grow(188).unwrap();
    assert_eq!(kind(guard.try_grow(1)), Exhausted);
    drop(guard);
    drop(sort);

    let mut own_thread = pool.holder("b", 750);
    let _requests = own_thread.spill_requests();
    assert_eq!(kind(own_thread.try_grow(1)), Exhausted);
}

#[test]
fn an_operator_stops_spilling_once_what_it_has_left_is_small() {
    let pool = elastic();
    let _join = pool.holder("join", 900);
    let mut sort = operator(&pool.task("a"), "sort", 80, |memory, _| {
        memory.shrink(memory.size().min(70));
        Ok(())
    });
    // It is below its floor, so it would wait if it had the time.
    sort.set_deadline(Duration::ZERO);
    assert_eq!(sort.grow(40).unwrap().spills, 1);
    assert_eq!(sort.size(), 50);
}

#[test]
fn how_far_a_task_is_above_its_share_is_judged_by_weight() {
    let pool = elastic();
    let heavy = sorter(&pool.task_builder("heavy").weight(4).build(), "sort", 720);
    let light = sorter(&pool.task("light"), "sort", 280);
    pool.holder("join", 0).grow(50).unwrap();
    assert_eq!((heavy.size(), light.size()), (720, 0));
}

#[test]
fn a_waiter_held_back_by_the_headroom_spills_a_task_within_its_share_in_the_end() {
    let pool = impatient(Elastic::default());
    let (_join, sort) = (pool.holder("join", 600), sorter(&pool.task("query"), "sort", 100));
    let mut memory = pool.holder("window", 50);
    memory.set_spillable(true);
    Call::started(memory.grow_async(50)).ends().unwrap();
    assert_eq!(sort.size(), 0);
}
