//! Operators that can only spill on their own thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use ebbpool_pool::ErrorKind::{Deadlock, Exhausted, OverCap, SpillRequested, Timeout};
use ebbpool_pool::Pool;

use crate::support::{Call, Checked, holding, impatient, kind, pool, unified};

#[test]
fn a_request_can_be_polled_and_answered_with_scratch_memory() {
    let pool = pool();
    let mut join = pool.holder("join", 900);
    let mut requests = join.spill_requests();
    assert!(requests.poll().is_none());
    let [mut a, mut b] = ["a", "b"].map(|name| pool.holder(name, 0));
    let (a, b) = (Call::waiting(a.grow_async(300)), Call::waiting(b.grow_async(50)));

    let request = requests.poll().unwrap();
    assert_eq!(request.bytes(), 250);
    join.grow(100).unwrap();
    assert_eq!(kind(join.grow(401)), Exhausted);
    join.shrink(350);
    drop(request);
    a.ends().unwrap();
    b.ends().unwrap();
    assert!(requests.poll().is_none());
    assert_eq!(pool.snapshot().activity.spilled, 250);
}

#[test]
fn a_request_can_be_awaited_until_the_reservation_goes() {
    let pool = pool();
    let mut join = pool.holder("join", 1000);
    let mut requests = join.spill_requests();
    let next = Call::waiting(requests.next());
    let mut other = pool.holder("other", 0);
    let call = Call::waiting(other.grow_async(200));
    let request = next.ends().unwrap();
    join.shrink(request.bytes());
    drop(request);
    call.ends().unwrap();

    let next = Call::waiting(requests.next());
    drop(join);
    assert!(next.ends().is_none());
}

#[test]
fn an_operator_that_declines_is_not_asked_again_until_it_changes() {
    let pool = pool();
    let mut join = pool.holder("join", 1000);
    let mut requests = join.spill_requests();
    let mut other = pool.holder("other", 0);
    let mut call = Call::waiting(other.grow_async(200));
    drop(requests.poll().unwrap());
    call.still_waits();
    assert!(requests.poll().is_none());
}

#[test]
fn a_victim_that_waits_for_the_requester_is_named_in_the_timeout() {
    let pool = pool();
    let mut x = pool.holder("X", 900);
    let mut requests = x.spill_requests();
    let mut prefetch = x.task().reservation("prefetch");
    let prefetch = thread::spawn(move || prefetch.within(Duration::from_millis(100)).grow(200));
    let error = prefetch.join().unwrap().unwrap_err();
    assert_eq!((error.kind(), pool.waiters()), (Timeout, 0));
    assert!(error.to_string().contains(r#"Asked to spill, with no answer: "X""#), "{error}");
    assert!(requests.poll().is_none());
}

#[test]
fn an_operator_with_nobody_else_to_ask_is_told_to_spill() {
    let pool = pool();
    let mut join = pool.holder("join", 1000);
    let _requests = join.spill_requests();
    let error = join.grow(100).unwrap_err();
    assert_eq!(error.kind(), SpillRequested);
    assert!(error.to_string().ends_with("Spill this operator, and ask again"), "{error}");
    join.shrink(100);
    join.grow(100).unwrap();
}

#[test]
fn two_such_operators_never_wait_for_each_other() {
    let pool = pool();
    let task = pool.task("query");
    let [(mut a, _a_requests), (mut b, _b_requests)] = ["a", "b"].map(|name| {
        let mut memory = holding(&task, name, 500);
        let requests = memory.spill_requests();
        (memory, requests)
    });
    let _a = Call::waiting(a.grow_async(100));
    assert_eq!(kind(b.grow(100)), SpillRequested);
}

#[test]
fn a_reservation_has_one_inbox_at_a_time() {
    let pool = pool();
    let mut join = pool.holder("join", 1000);
    let requests = join.spill_requests();
    assert!(catch_unwind(AssertUnwindSafe(|| join.spill_requests())).is_err());
    drop(requests);
    let mut requests = join.spill_requests();
    let mut other = pool.holder("other", 0);
    let _call = Call::waiting(other.grow_async(1));
    assert!(requests.poll().is_some());
}

#[test]
fn a_thread_does_not_wait_out_its_deadline_for_an_operator_that_it_runs_itself() {
    // With the real patience and with none.
    for pool in [Checked(Pool::new(1000).unwrap()), impatient(unified(0.0))] {
        let mut aggregate = pool.holder("aggregate", 1000);
        let mut requests = aggregate.spill_requests();
        assert!(requests.poll().is_none());
        assert_eq!(kind(aggregate.task().reservation("scan").grow(10)), OverCap);
        let error = pool.holder("other", 0).grow(10).unwrap_err();
        assert_eq!(error.kind(), Deadlock);
        assert!(error.to_string().contains(r#"with no answer: "aggregate""#), "{error}");
    }
}

#[test]
fn an_operator_that_has_moved_to_another_thread_is_waited_for() {
    let pool = impatient(unified(0.0));
    let mut join = pool.holder("join", 1000);
    let mut requests = join.spill_requests();
    let (moved, has_moved) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            moved.send(requests.poll().is_none()).unwrap();
            pool.await_waiters(1);
            let request = futures::executor::block_on(requests.next()).unwrap();
            join.shrink(request.bytes());
        });
        assert!(has_moved.recv().unwrap());
        pool.holder("other", 0).grow(10).unwrap();
    });
}

#[test]
fn an_operator_that_waits_for_memory_is_woken_when_it_is_asked_to_spill() {
    let pool = impatient(unified(0.0));
    let (_hog, mut sort) = (pool.holder("hog", 900), pool.holder("sort", 100));
    let _requests = sort.spill_requests();
    let own = Call::waiting(sort.grow_async(10));
    let mut other = pool.holder("other", 0);
    let _other = Call::waiting(other.grow_async(10));
    assert_eq!(kind(own.ends()), SpillRequested);
}

#[test]
fn an_operator_that_is_told_to_spill_finds_the_request_and_has_scratch_memory() {
    let pool = pool();
    let mut join = pool.holder("join", 1000);
    let mut requests = join.spill_requests();
    assert_eq!(kind(join.grow(100)), SpillRequested);
    let request = requests.poll().unwrap();
    join.grow(10).unwrap();
    join.shrink(10 + request.bytes());
    drop(request);
    join.grow(100).unwrap();

    assert_eq!(kind(join.grow(100)), SpillRequested);
    join.shrink(100);
    assert!(requests.poll().is_none(), "it has spilled without polling");
}

#[test]
fn an_acquire_returns_short_when_its_operator_is_asked_to_spill() {
    let pool = impatient(unified(0.0));
    let (_hog, mut sort) = (pool.holder("hog", 900), pool.holder("sort", 100));
    let _requests = sort.spill_requests();
    let own = Call::waiting(sort.acquire_async(10));
    let mut other = pool.holder("other", 0);
    let _other = Call::waiting(other.grow_async(10));
    assert_eq!(own.ends().unwrap(), 0);
}
