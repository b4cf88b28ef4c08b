//! The two ways past the budget: `force_grow`, and lowering it.

use std::sync::atomic::Ordering::SeqCst;

use ebbpool_policy::Static;
use ebbpool_pool::ErrorKind::{Exhausted, Invalid, OverBudget, OverCap};
use ebbpool_pool::MAX_BUDGET;

use crate::support::{Call, Shelf, kind, operator, pool, pool_with, sorter, unified};

#[test]
fn memory_that_exists_already_is_recorded_as_debt() {
    let pool = pool();
    let (mut a, mut b) = (pool.holder("a", 900), pool.holder("b", 0));
    a.force_grow(300).unwrap();
    let usage = pool.usage();
    assert_eq!((usage.execution, usage.debt, usage.free), (1200, 200, 0));
    let error = b.try_grow(1).unwrap_err();
    assert_eq!(error.kind(), Exhausted);
    assert!(error.to_string().contains("200 B of debt"), "{error}");
    assert_eq!(kind(Shelf::new(&pool, "cache", &[]).put(1)), Exhausted);
    a.shrink(400);
    b.try_grow(100).unwrap();
}

#[test]
fn debt_is_paid_from_protected_storage_without_io() {
    let pool = pool_with(1000, unified(0.5));
    let cache = Shelf::new(&pool, "cache", &[100; 5]);
    let mut memory = pool.holder("a", 500);
    memory.force_grow(150).unwrap();
    assert_eq!(pool.held(), (650, 300));
    memory.force_grow(400).unwrap();
    assert_eq!((pool.held(), pool.usage().debt), ((1050, 0), 50));
    assert_eq!(cache.writes.load(SeqCst), 0);
}

#[test]
fn debt_takes_back_the_earmarks_of_the_youngest_waiters() {
    let pool = pool();
    let mut hog = pool.holder("hog", 1000);
    let [mut old, mut young] = ["old", "young"].map(|name| pool.holder(name, 0));
    let (old, mut young) =
        (Call::waiting(old.grow_async(100)), Call::waiting(young.grow_async(100)));
    hog.shrink(200);
    hog.force_grow(100).unwrap();
    young.still_waits();
    old.ends().unwrap();
}

#[test]
fn debt_has_a_ceiling() {
    let pool = pool();
    let mut memory = pool.holder("a", 0);
    memory.force_grow(MAX_BUDGET).unwrap();
    assert_eq!(kind(memory.force_grow(1)), Invalid);
    assert_eq!(pool.usage().debt, MAX_BUDGET - 1000);
}

#[test]
fn a_larger_budget_serves_waiters() {
    let pool = pool();
    let _hog = pool.holder("hog", 1000);
    let mut memory = pool.holder("late", 0);
    let call = Call::waiting(memory.grow_async(400));
    pool.resize(1400).unwrap();
    call.ends().unwrap();
    assert_eq!(kind(pool.resize(u64::MAX)), Invalid);
    assert_eq!(pool.usage().budget, 1400);
}

#[test]
fn a_smaller_budget_fails_waiters_that_no_longer_fit() {
    let pool = pool();
    let _hog = pool.holder("hog", 1000);
    let mut memory = pool.holder("late", 0);
    let call = Call::waiting(memory.grow_async(400));
    pool.resize(399).unwrap();
    assert_eq!(kind(call.ends()), OverBudget);
}

#[test]
fn static_regions_are_resized_in_proportion_and_owe_separately() {
    let pool = pool_with(1000, Static::new(400, 600, 0));
    let _cache = Shelf::new(&pool, "cache", &[100; 6]);
    let _memory = pool.holder("sort", 400);
    pool.resize(500).unwrap();
    assert_eq!((pool.held(), pool.usage().debt), ((400, 300), 200));
    pool.resize(2000).unwrap();
    assert_eq!(pool.usage().free, 1300);
}

#[test]
fn a_forced_grow_fails_a_sibling_that_it_takes_past_the_cap() {
    let pool = pool();
    let _hog = pool.holder("hog", 1000);
    let (task, mut other) = (pool.task("query"), pool.holder("other", 0));
    let [mut waiting, mut forced] = [(); 2].map(|()| task.reservation("sort"));
    let _head = Call::waiting(other.grow_async(100));
    let call = Call::waiting(waiting.grow_async(100));
    forced.force_grow(300).unwrap();
    assert_eq!(kind(call.ends()), OverCap);
}

#[test]
fn a_smaller_budget_evicts_and_then_spills_the_largest_until_it_fits() {
    let pool = pool_with(1000, unified(0.2));
    let _cache = Shelf::new(&pool, "cache", &[100; 2]);
    let sorts = [500, 200, 100].map(|bytes| sorter(&pool.task("query"), "sort", bytes));
    pool.resize(900).unwrap();
    assert_eq!((pool.held(), pool.layout().protected), ((800, 100), 180));
    pool.resize(250).unwrap();
    assert_eq!((sorts.each_ref().map(|sort| sort.size()), pool.held()), ([0, 0, 100], (100, 0)));
}

#[test]
fn a_forced_grow_spills_an_idle_operator_and_passes_over_one_that_frees_nothing() {
    let pool = pool();
    let _spent = operator(&pool.task("spent"), "spent", 600, |_, _| Ok(()));
    let sort = sorter(&pool.task("query"), "sort", 300);
    let mut debtor = pool.holder("debtor", 0);
    debtor.force_grow(200).unwrap();
    assert_eq!((sort.size(), pool.usage().debt), (0, 0));
}

#[test]
fn a_busy_operator_pays_the_debt_when_it_next_locks_unless_that_has_been_paid() {
    for is_paid in [false, true] {
        let pool = pool();
        let mut sort = sorter(&pool.task("query"), "sort", 900);
        let guard = sort.lock().unwrap();
        pool.resize(500).unwrap();
        drop(guard);
        if is_paid {
            pool.resize(1000).unwrap();
        }
        assert_eq!((sort.lock().unwrap().spills, pool.usage().debt), (usize::from(!is_paid), 0));
    }
}

#[test]
fn operators_on_their_own_threads_are_asked_in_turn_until_the_debt_is_paid() {
    let pool = pool();
    let [mut large, mut small] = [600, 400].map(|bytes| pool.holder("query", bytes));
    let [mut first, mut second] = [&mut large, &mut small].map(|memory| memory.spill_requests());
    pool.resize(700).unwrap();
    assert!(second.poll().is_none());
    let request = first.poll().unwrap();
    assert_eq!(request.bytes(), 300);
    large.shrink(100);
    drop(request);
    drop(first.poll().expect("it is asked again while it frees something"));
    let request = second.poll().unwrap();
    small.shrink(request.bytes());
    drop(request);
    assert!(first.poll().is_none() && second.poll().is_none() && pool.usage().debt == 0);
}

#[test]
fn blocks_pay_the_debt_as_they_are_unpinned() {
    let shared = pool_with(1000, unified(0.5));
    for pool in [shared, pool_with(1000, Static::new(0, 1000, 0))] {
        let cache = Shelf::new(&pool, "cache", &[100; 5]);
        cache.pin();
        pool.resize(250).unwrap();
        let writes = cache.writes.load(SeqCst);
        cache.unpin();
        assert_eq!((pool.held(), pool.usage().debt), ((0, 200), 0));
        assert_eq!(cache.writes.load(SeqCst), writes, "an unpin does no I/O");
    }
}
