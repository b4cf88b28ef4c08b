//! Who is woken, in what order, and how a wait ends.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::ErrorKind::{Cancelled, Deadlock, Exhausted, OverBudget, OverCap, Timeout};
use ebbpool_pool::{DEFAULT_DEADLINE, Pool};
use futures::executor::block_on;

use crate::support::{Call, Checked, Shelf, holding, kind, pool, pool_with, sorter, unified};

#[test]
fn a_release_wakes_a_blocked_thread() {
    let pool = pool();
    let mut first = pool.holder("first", 1000);
    thread::scope(|scope| {
        let second = scope.spawn(|| pool.holder("second", 0).acquire(400));
        pool.await_waiters(1);
        first.shrink(300);
        assert_eq!(second.join().unwrap().unwrap(), 300);
    });
}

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
fn removing_or_unpinning_a_block_wakes_a_waiter() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[200; 5]);
    cache.pin();
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|name| pool.holder(name, 0));
    let call = Call::waiting(a.grow_async(200));
    cache.remove_oldest();
    call.ends().unwrap();

    let (b, c) = (Call::waiting(b.grow_async(200)), Call::waiting(c.acquire_async(200)));
    cache.unpin();
    b.ends().unwrap();
    assert_eq!(c.ends().unwrap(), 200);
}

#[test]
fn an_unpin_reaches_a_waiter_behind_one_that_it_cannot_serve() {
    let pool = pool();
    let (large, small) = (Shelf::new(&pool, "large", &[900]), Shelf::new(&pool, "small", &[100]));
    large.pin();
    small.pin();
    let [mut old, mut young] = ["old", "young"].map(|name| pool.holder(name, 0));
    let mut old = Call::waiting(old.grow_async(400));
    let young = Call::waiting(young.grow_async(100));
    small.unpin();
    old.still_waits();
    young.ends().unwrap();
}

#[test]
fn a_new_task_lowers_the_floor_that_an_acquire_waits_for() {
    let pool = pool();
    let _hog = pool.holder("hog", 800);
    let [mut second, mut third] = ["second", "third"].map(|name| pool.holder(name, 0));
    let second = Call::waiting(second.acquire_async(400));
    let _third = Call::waiting(third.grow_async(100));
    assert_eq!(second.ends().unwrap(), 200);
}

#[test]
fn a_waiting_grow_fails_when_its_cap_falls() {
    let pool = pool();
    let _hog = pool.holder("hog", 1000);
    let [mut head, mut large, mut last] =
        ["head", "large", "last"].map(|name| pool.holder(name, 0));
    let mut head = Call::waiting(head.grow_async(10));
    let large = Call::waiting(large.grow_async(300));
    let _last = Call::waiting(last.grow_async(10));
    assert_eq!(kind(large.ends()), OverCap);
    head.still_waits();
}

#[test]
fn a_waiting_task_stays_active_when_a_sibling_frees_its_last_byte() {
    let pool = pool();
    let mut hog = pool.holder("hog", 999);
    let task = pool.task("query");
    let (sibling, mut memory) = (holding(&task, "sibling", 1), task.reservation("sort"));
    let mut call = Call::waiting(memory.acquire_async(400));
    drop(sibling);
    call.still_waits();
    hog.shrink(500);
    assert_eq!(hog.acquire(100).unwrap(), 1);
    assert_eq!(call.ends().unwrap(), 400);
}

#[test]
fn a_timeout_names_the_holder_and_leaves_nothing_behind() {
    let pool = Checked(Pool::builder(1000).deadline(Duration::from_millis(1)).build().unwrap());
    let mut hog = pool.holder("hog", 1000);
    let mut memory = pool.holder("late", 0);
    let error = memory.acquire(100).unwrap_err();
    hog.shrink(100);
    assert_eq!((error.kind(), pool.waiters()), (Timeout, 0));
    assert_eq!((&*error.holders()[0].name, error.holders()[0].bytes), ("hog", 1000));
    hog.try_grow(100).unwrap();
}

#[test]
fn a_deadline_can_be_set_for_a_reservation_or_for_one_call() {
    let pool = pool();
    assert_eq!(pool.deadline(), DEFAULT_DEADLINE);
    let _hog = pool.holder("hog", 1000);
    let mut memory = pool.holder("late", 0);
    memory.set_deadline(Duration::ZERO);
    drop(Call::waiting(memory.within(Duration::MAX).grow_async(1)));
    assert_eq!(kind(memory.grow(1)), Timeout);
    assert_eq!(kind(memory.split(0).grow(1)), Timeout);
}

#[test]
fn cancelling_a_task_fails_all_its_waiters_and_no_others() {
    let pool = pool();
    let _hog = pool.holder("hog", 1000);
    let task = pool.task("query");
    let (mut polled, mut other) = (task.reservation("polled"), pool.holder("other", 0));
    let polled = Call::waiting(polled.grow_async(10));
    let mut other = Call::waiting(other.grow_async(10));
    thread::scope(|scope| {
        let blocked = scope.spawn(|| task.reservation("blocked").acquire(10));
        pool.await_waiters(3);
        task.cancel();
        assert_eq!(kind(blocked.join().unwrap()), Cancelled);
    });
    assert_eq!(kind(polled.ends()), Cancelled);
    other.still_waits();
}

#[test]
fn nobody_waits_for_memory_that_cannot_come() {
    let pool = pool_with(1_048_576, unified(0.0));
    let barrier = Barrier::new(2);
    let results = thread::scope(|scope| {
        let ask = || {
            let mut memory = pool.holder("query", 32_768);
            barrier.wait();
            memory.grow(999_448).map_err(|error| error.kind())
        };
        [scope.spawn(ask), scope.spawn(ask)].map(|thread| thread.join().unwrap())
    });
    assert!(results.contains(&Err(OverCap)), "{results:?}");
    assert_eq!(kind(pool.holder("alone", 0).grow(1_048_577)), OverBudget);
}

#[test]
fn when_every_holder_waits_the_youngest_holder_fails() {
    let pool = pool_with(1000, Elastic::default());
    let [mut old, mut young, running] = ["old", "young", "running"].map(|n| pool.holder(n, 330));
    let mut empty = pool.holder("empty", 0);
    let mut old = Call::waiting(old.grow_async(400));
    let mut doomed = Call::waiting(young.grow_async(400));
    let mut empty = Call::waiting(empty.grow_async(400));
    doomed.still_waits();
    drop(running);
    assert_eq!(kind(doomed.ends()), Deadlock);
    old.still_waits();
    empty.still_waits();
    drop(young);
    old.ends().unwrap();
}

#[test]
fn a_holder_that_fits_jumps_the_queue_rather_than_fail() {
    let pool = pool_with(1000, Elastic::default());
    let [mut old, mut young] = ["old", "young"].map(|name| pool.holder(name, 400));
    let mut old = Call::waiting(old.grow_async(500));
    block_on(young.grow_async(100)).unwrap();
    old.still_waits();
    drop(young);
    old.ends().unwrap();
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
    let pool = pool_with(1000, Elastic::default());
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
    let pool = pool_with(1000, Elastic::default());
    let [mut waiting, mut running] = ["waiting", "running"].map(|name| pool.holder(name, 500));
    let call = Call::waiting(waiting.grow_async(100));
    running.shrink(100);
    call.ends().unwrap();
}

#[test]
fn a_holder_that_jumps_the_queue_is_not_held_back_by_the_earmarks_that_it_passes() {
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
fn a_deadlock_fails_one_task_however_its_waiters_are_spread() {
    let pool = pool_with(1000, Elastic::default());
    let [mut spared, doomed, running] =
        ["spared", "doomed", "running"].map(|n| pool.holder(n, 330));
    let [mut old, mut young] = ["old", "young"].map(|name| doomed.task().reservation(name));
    let old = Call::waiting(old.grow_async(400));
    let mut spared = Call::waiting(spared.grow_async(400));
    let young = Call::waiting(young.grow_async(400));
    drop(running);
    assert_eq!([kind(old.ends()), kind(young.ends())], [Deadlock; 2]);
    spared.still_waits();
    drop(doomed);
    spared.ends().unwrap();
}

#[test]
fn a_deadlock_is_found_once_the_last_pinned_block_has_gone() {
    let pool = pool_with(1000, Elastic::default());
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
fn a_grant_ends_the_waits_of_siblings_that_it_takes_to_the_floor_or_the_cap() {
    let pool = pool();
    let mut hog = pool.holder("hog", 1000);
    let (task, mut other) = (pool.task("query"), pool.holder("other", 0));
    let [mut first, mut partial, mut whole] = [(); 3].map(|()| task.reservation("sort"));
    let first = Call::waiting(first.grow_async(300));
    let mut other = Call::waiting(other.grow_async(300));
    let partial = Call::waiting(partial.acquire_async(100));
    let whole = Call::waiting(whole.grow_async(100));
    hog.shrink(300);
    first.ends().unwrap();
    assert_eq!(partial.ends().unwrap(), 0);
    assert_eq!(kind(whole.ends()), OverCap);
    other.still_waits();
}

#[test]
fn an_unpin_wakes_nobody_behind_a_waiter_that_finds_nothing_left() {
    let pool = pool();
    let (large, small) = (Shelf::new(&pool, "large", &[900]), Shelf::new(&pool, "small", &[100]));
    large.pin();
    small.pin();
    let mut memories = [(); 3].map(|()| pool.holder("query", 0));
    let [served, mut next, last] = memories.each_mut().map(|m| Call::waiting(m.grow_async(100)));
    small.unpin();
    served.ends().unwrap();
    next.still_waits();
    assert!(!last.is_woken());
    large.unpin();
    next.ends().unwrap();
    last.ends().unwrap();
}

#[test]
fn a_task_that_waits_for_admission_hides_no_deadlock() {
    let pool = pool_with(1000, Elastic::default());
    let [mut old, mut young] = ["old", "young"].map(|name| pool.holder(name, 500));
    let _queued = Call::waiting(pool.task_builder("queued").admit(100));
    let _old = Call::waiting(old.grow_async(100));
    let error = Call::started(young.grow_async(100)).ends().unwrap_err();
    assert_eq!(error.kind(), Deadlock);
    assert!(error.to_string().contains("every holder was waiting too"), "{error}");
}
