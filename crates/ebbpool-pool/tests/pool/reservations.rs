//! What one reservation can do, at ordinary and at extreme sizes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use ebbpool_pool::ErrorKind::{Invalid, OverBudget};
use ebbpool_pool::{MAX_BUDGET, Mode, Pool};

use crate::support::{Checked, holding, kind, pool, pool_with, unified};

#[test]
fn a_reservation_outlives_its_task_and_is_returned_once() {
    let pool = pool();
    let task = pool.task("a");
    let (a, b) = (holding(&task, "sort", 300), pool.holder("b", 300));
    drop(task);
    assert_eq!((a.task().name(), a.name(), pool.held()), ("a", "sort", (600, 0)));
    thread::spawn(|| drop(a)).join().unwrap();
    assert_eq!((b.size(), pool.held()), (300, (300, 0)));
}

#[test]
fn giving_back_too_much_changes_nothing() {
    let pool = pool();
    let mut memory = pool.holder("sort", 300);
    assert_eq!(kind(memory.try_shrink(301)), Invalid);
    assert!(catch_unwind(AssertUnwindSafe(|| memory.shrink(400))).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| memory.split(301))).is_err());
    assert_eq!((memory.size(), pool.held()), (300, (300, 0)));
    assert_eq!(memory.free(), 300);
}

#[test]
fn split_and_merge_move_bytes_within_a_task() {
    let pool = pool();
    let mut whole = pool.holder("sort", 10);
    (0..3).for_each(|_| whole.grow(10).unwrap());
    let mut part = whole.split(15);
    assert_eq!((whole.size(), part.size(), part.name(), pool.held()), (25, 15, "sort", (40, 0)));
    (0..3).for_each(|_| part.grow(5).unwrap());
    whole.merge(part);
    assert_eq!((whole.size(), pool.held()), (55, (55, 0)));
    drop(whole.split(55));
    assert_eq!((whole.size(), pool.held()), (0, (0, 0)));
}

#[test]
fn merging_across_tasks_panics_and_leaks_nothing() {
    let pool = pool();
    let (mut a, b) = (pool.holder("a", 100), pool.holder("b", 200));
    assert!(catch_unwind(AssertUnwindSafe(|| a.merge(b))).is_err());
    assert_eq!((a.size(), pool.held()), (100, (100, 0)));
}

#[test]
fn extreme_requests_get_an_answer_at_every_budget() {
    for budget in [0, 1, 64 << 40, MAX_BUDGET] {
        let pool = pool_with(budget, unified(0.5));
        let mut memory = pool.holder("sort", 0);
        for _ in 0..3 {
            for bytes in [budget + 1, i64::MAX as u64, u64::MAX] {
                assert_eq!(kind(memory.try_grow(bytes)), OverBudget);
                assert_eq!(kind(memory.grow(bytes)), OverBudget);
            }
            assert_eq!(kind(memory.force_grow(u64::MAX)), Invalid);
            memory.grow(budget / 8).unwrap();
            assert_eq!(memory.acquire(u64::MAX).unwrap(), budget - budget / 8);
            memory.grow(0).unwrap();
            assert_eq!(memory.acquire(0).unwrap(), 0);
            assert_eq!(memory.free(), budget);
        }
    }
    assert_eq!(kind(Pool::new(MAX_BUDGET + 1)), Invalid);
}

#[test]
fn a_pool_has_a_mode_and_is_named_after_it() {
    let pool = Checked(Pool::builder(10).mode(Mode::OffHeap).build().unwrap());
    assert_eq!((pool.mode(), pool.holder("sort", 1).mode()), (Mode::OffHeap, Mode::OffHeap));
    assert_eq!(pool.snapshot().name, "off-heap");
    assert_eq!(Pool::builder(10).name("node 3").build().unwrap().snapshot().name, "node 3");
}
