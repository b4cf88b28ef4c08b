//! Who is woken, in what order, and how a wait ends.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use ebbpool_pool::ErrorKind::{Cancelled, OverBudget, OverCap, Timeout};
use ebbpool_pool::{DEFAULT_DEADLINE, Pool};

use crate::support::{Call, Checked, Shelf, holding, kind, pool, pool_with, unified};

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
fn a_future_that_is_not_polled_swallows_neither_a_release_nor_an_unpin() {
    for unpins in [false, true] {
        let pool = pool();
        let cache = Shelf::new(&pool, "cache", &[1000]);
        cache.pin();
        let [mut parked, mut live] = ["parked", "live"].map(|name| pool.holder(name, 0));
        let _parked = Call::waiting(parked.grow_async(100));
        let live = Call::waiting(live.grow_async(100));
        if unpins {
            cache.unpin()
        } else {
            cache.remove_oldest()
        }
        live.ends().unwrap();
    }
}

#[test]
fn the_earmark_of_a_future_that_is_not_polled_moves_on_at_its_deadline() {
    let pool = pool();
    let (mut hog, mut parked) = (pool.holder("hog", 1000), pool.holder("parked", 0));
    parked.set_deadline(Duration::from_millis(20));
    let mut parked = Call::started(parked.grow_async(100));
    _ = parked.run();
    hog.shrink(100);
    pool.holder("live", 0).grow(100).unwrap();
}

#[test]
fn an_acquire_is_woken_when_a_sibling_takes_its_task_past_the_floor() {
    let pool = pool();
    let (mut hog, task) = (pool.holder("hog", 900), pool.task("query"));
    let [mut first, mut second, mut third] = [(); 3].map(|()| task.reservation("sort"));
    let first = Call::waiting(first.grow_async(300));
    let _second = Call::waiting(second.grow_async(100));
    let third = Call::waiting(third.acquire_async(100));
    hog.shrink(200);
    first.ends().unwrap();
    assert_eq!(third.ends().unwrap(), 0);
}
