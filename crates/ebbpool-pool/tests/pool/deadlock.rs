//! Waiters that no running holder could serve.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::ErrorKind::{Deadlock, OverCap};

use crate::support::{Call, Checked, Shelf, holding, impatient, kind, pool, pool_with, sorter};

fn elastic() -> Checked {
    pool_with(1000, Elastic::default())
}

#[test]
fn a_pinned_block_is_no_deadlock() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[600]);
    cache.pin();
    let mut memory = pool.holder("alone", 400);
    let call = Call::waiting(memory.grow_async(100));
    cache.unpin();
    call.ends().unwrap();
}

#[test]
fn a_pinned_block_that_has_gone_hides_no_deadlock() {
    let pool = elastic();
    let cache = Shelf::new(&pool, "cache", &[300]);
    cache.pin();
    let [mut a, mut b] = ["a", "b"].map(|name| pool.holder(name, 350));
    let (first, mut second) = (Call::waiting(a.grow_async(300)), Call::waiting(b.grow_async(300)));
    cache.remove_oldest();
    first.ends().unwrap();
    second.still_waits();
    assert_eq!(kind(Call::started(a.grow_async(100)).ends()), Deadlock);
}

#[test]
fn a_holder_that_is_running_is_no_deadlock() {
    let pool = elastic();
    let [mut waiting, mut running] = ["waiting", "running"].map(|name| pool.holder(name, 500));
    let call = Call::waiting(waiting.grow_async(100));
    running.shrink(100);
    call.ends().unwrap();
}

#[test]
fn a_deadlock_is_found_once_the_last_pinned_block_has_gone() {
    let pool = elastic();
    let cache = Shelf::new(&pool, "cache", &[100]);
    cache.pin();
    let [mut a, mut b] = ["a", "b"].map(|name| pool.holder(name, 450));
    let (first, mut second) = (Call::waiting(a.grow_async(100)), Call::waiting(b.grow_async(100)));
    cache.remove_oldest();
    first.ends().unwrap();
    second.still_waits();
    assert_eq!(kind(a.within(Duration::from_secs(5)).grow(100)), Deadlock);
}

#[test]
fn a_task_that_waits_for_admission_hides_no_deadlock() {
    let pool = elastic();
    let [mut old, mut young] = ["old", "young"].map(|name| pool.holder(name, 500));
    let _queued = Call::waiting(pool.task_builder("queued").admit(100));
    let _old = Call::waiting(old.grow_async(100));
    let error = Call::started(young.grow_async(100)).ends().unwrap_err();
    assert_eq!(error.kind(), Deadlock);
    assert!(error.to_string().contains("holders of the rest were waiting too"), "{error}");
}

#[test]
fn the_youngest_holder_is_told_whoever_else_idles_or_waits() {
    let pool = elastic();
    let [mut old, mut young, idle] = [450, 450, 50].map(|bytes| pool.holder("query", bytes));
    let mut empty = pool.holder("empty", 0);
    let mut old = Call::waiting(old.grow_async(200));
    let mut waits_for_idle = Call::waiting(empty.grow_async(100));
    assert_eq!(kind(Call::started(young.grow_async(200)).ends()), Deadlock);
    old.still_waits();
    waits_for_idle.still_waits();
    drop((young, idle));
    old.ends().unwrap();
}

#[test]
fn a_holder_whose_memory_would_help_nobody_is_spared() {
    let pool = elastic();
    let [mut old, mut young, mut small, _running] =
        [450, 440, 5, 50].map(|bytes| pool.holder("query", bytes));
    let mut sibling = young.task().reservation("sibling");
    let mut old = Call::waiting(old.grow_async(200));
    let doomed = Call::waiting(young.grow_async(100));
    let mut small = Call::waiting(small.grow_async(300));
    sibling.force_grow(50).unwrap();
    assert_eq!(kind(doomed.ends()), Deadlock, "a sibling's bytes count as they are now");
    old.still_waits();
    small.still_waits();
}

#[test]
fn a_deadlock_fails_one_task_however_its_waiters_are_spread() {
    let pool = elastic();
    let [mut spared, doomed] = ["spared", "doomed"].map(|name| pool.holder(name, 400));
    let _running = pool.holder("running", 200);
    let [mut old, mut young] = ["old", "young"].map(|name| doomed.task().reservation(name));
    let old = Call::waiting(old.grow_async(200));
    let mut spared = Call::waiting(spared.grow_async(200));
    let young = Call::waiting(young.grow_async(200));
    pool.resize(900).unwrap();
    assert_eq!([kind(old.ends()), kind(young.ends())], [Deadlock; 2]);
    spared.still_waits();
    drop(doomed);
    spared.ends().unwrap();
}

#[test]
fn what_a_deadlocked_task_can_spill_is_spilled_first() {
    let pool = elastic();
    let task = pool.task("old");
    let (sort, mut old) = (sorter(&task, "sort", 50), holding(&task, "join", 50));
    let (mut young, _idle) = (pool.holder("young", 890), pool.holder("idle", 10));
    let mut old = Call::waiting(old.grow_async(500));
    assert_eq!(sort.size(), 50, "its task is below its floor");
    Call::started(young.grow_async(50)).ends().unwrap();
    old.still_waits();
}

#[test]
fn an_operator_that_never_answers_hides_no_deadlock() {
    let pool = elastic();
    let [mut old, mut young, mut silent] = [450, 450, 100].map(|bytes| pool.holder("query", bytes));
    let _requests = silent.spill_requests();
    let _old = Call::waiting(old.grow_async(200));
    assert_eq!(kind(Call::started(young.grow_async(200)).ends()), Deadlock);
}

#[test]
fn of_two_threads_that_wait_for_each_others_guards_one_is_told() {
    for (is_one_task, told) in [(true, OverCap), (false, Deadlock)] {
        let (pool, barrier) = (elastic(), Barrier::new(2));
        let shared = pool.task("query");
        let task = || if is_one_task { shared.clone() } else { pool.task("query") };
        let partition = || {
            let mut sort = sorter(&task(), "sort", 0);
            let mut guard = sort.lock().unwrap();
            guard.parts().1.force_grow(500).unwrap();
            barrier.wait();
            task().reservation("scan").grow(10).map_err(|error| error.kind())
        };
        let results = thread::scope(|scope| {
            [scope.spawn(partition), scope.spawn(partition)].map(|thread| thread.join().unwrap())
        });
        assert!(results.contains(&Ok(())) && results.contains(&Err(told)), "{results:?}");
    }
}

#[test]
fn a_request_that_only_its_own_task_stands_in_the_way_of_is_over_its_cap() {
    let pool = elastic();
    let mut sort = pool.holder("sort", 700);
    sort.set_spillable(true);
    let error = sort.grow(100).unwrap_err();
    assert_eq!(error.kind(), OverCap);
    assert!(error.to_string().contains("allows only 50 B more"), "{error}");
}

#[test]
fn a_future_that_is_not_polled_hides_no_deadlock_after_it_has_been_told_to_look_again() {
    let pool = impatient(Elastic::default());
    let [mut parked, mut live, mut small] = [450, 450, 1].map(|bytes| pool.holder("query", bytes));
    let parked = Call::waiting(parked.grow_async(200));
    drop(small.spill_requests());
    assert!(parked.is_woken());
    assert_eq!(kind(Call::started(live.grow_async(200)).ends()), Deadlock);
}

#[test]
fn a_future_does_not_wait_out_its_deadline_for_a_guard_of_its_own_task() {
    let pool = impatient(Elastic::default());
    let task = pool.task("query");
    let mut sort = sorter(&task, "sort", 0);
    let mut guard = Call::started(sort.lock_async()).ends().unwrap();
    guard.parts().1.force_grow(1000).unwrap();
    assert_eq!(kind(Call::started(task.reservation("scan").grow_async(1)).ends()), OverCap);
}
