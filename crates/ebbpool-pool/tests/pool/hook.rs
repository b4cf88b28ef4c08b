//! What async calls send to the blocking hook, and what happens when it has no thread for them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ebbpool_pool::ErrorKind::Cancelled;
use ebbpool_pool::{Job, Pool};
use futures::executor::block_on;
use futures::future::join_all;

use crate::support::{Call, Checked, Shelf, kind, sorter, unified};

/// A pool whose blocking work piles up until the test runs it.
fn hooked(protected: f64) -> (Checked, impl Fn() -> Job) {
    let jobs = Arc::new(Mutex::new(Vec::new()));
    let inbox = jobs.clone();
    let builder = Pool::builder(1000).blocking_hook(move |job| inbox.lock().unwrap().push(job));
    let pool = Checked(builder.policy(unified(protected)).patience(Duration::MAX).build().unwrap());
    (pool, move || jobs.lock().unwrap().pop().expect("no work was sent to the hook"))
}

#[test]
fn spills_and_evictions_of_async_calls_go_through_the_hook() {
    let (pool, next_job) = hooked(0.0);
    let _cache = Shelf::new(&pool, "cache", &[100]);
    let mut sort = sorter(&pool.task("query"), "sort", 900);
    let call = Call::waiting(async { sort.grow_async(100).await.map(|guard| guard.spills) });
    next_job()();
    assert_eq!(call.ends().unwrap(), 0);

    let call = Call::waiting(async { sort.grow_async(100).await.map(|guard| guard.spills) });
    next_job()();
    assert_eq!(call.ends().unwrap(), 1);
    assert_eq!(pool.held(), (100, 0));
}

#[test]
fn evictions_that_overlap_stop_at_the_protected_region() {
    let (pool, next_job) = hooked(0.5);
    let _cache = Shelf::new(&pool, "cache", &[250; 4]);
    let mut memories = [(); 4].map(|()| pool.holder("query", 0));
    let calls = memories.each_mut().map(|memory| Call::waiting(memory.grow_async(100)));
    (0..4).for_each(|_| next_job()());
    calls.into_iter().rev().for_each(|call| call.ends().unwrap());
    assert_eq!(pool.held(), (400, 500));
}

#[test]
fn work_that_the_hook_drops_is_done_by_the_caller() {
    let (pool, next_job) = hooked(0.0);
    let call = Call::waiting(pool.run_blocking(|| 7));
    drop(next_job());
    assert_eq!(call.ends(), 7);
}

#[test]
fn work_that_outlives_its_future_loses_nothing() {
    for runs in [true, false] {
        let (pool, next_job) = hooked(0.0);
        let finish = |job: Job| {
            if runs {
                job()
            }
        };
        let cache = Shelf::new(&pool, "cache", &[1000]);
        let mut memory = pool.holder("late", 0);
        drop(Call::waiting(memory.grow_async(100)));
        finish(next_job());
        assert_eq!(pool.held(), (0, if runs { 0 } else { 1000 }));
        drop(cache);

        let mut sort = sorter(&pool.task("query"), "sort", 1000);
        drop(Call::waiting(memory.grow_async(100)));
        finish(next_job());
        assert_eq!(
            sort.lock().unwrap().spills,
            0,
            "the request was withdrawn before the spill began"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn spillable_operators_run_in_spawned_tasks() {
    let hook = |job| drop(tokio::task::spawn_blocking(job));
    let pool = Checked(Pool::builder(1000).blocking_hook(hook).build().unwrap());
    let sorts = (0..8).map(|_| {
        let mut sort = sorter(&pool.task("query"), "sort", 0);
        tokio::spawn(async move {
            for _ in 0..300 {
                drop(sort.grow_async(10).await.unwrap());
                tokio::task::yield_now().await;
            }
            sort.into_inner_async().await.unwrap().0.spills
        })
    });
    for spills in join_all(sorts).await {
        assert!(spills.unwrap() >= 2);
    }
    // A blocking thread may still be letting go of the last job.
    while !pool.snapshot().tasks.is_empty() {
        tokio::task::yield_now().await;
    }
}

#[test]
fn bytes_evicted_for_a_request_that_then_fails_are_freed() {
    let (pool, next_job) = hooked(0.0);
    let cache = Shelf::new(&pool, "cache", &[100; 10]);
    let task = pool.task("query");
    let mut memory = task.reservation("sort");
    let call = Call::waiting(memory.grow_async(100));
    next_job()();
    task.cancel();
    assert_eq!(kind(call.ends()), Cancelled);
    assert_eq!(pool.held(), (0, 900));
    drop(cache);
}

#[test]
fn an_eviction_that_cannot_block_does_not_go_through_the_hook() {
    let pool = Pool::builder(1000).blocking_hook(|_| panic!("nothing here can block"));
    let pool = Checked(pool.build().unwrap());
    drop(Shelf::new(&pool, "a cache that could block, and has gone", &[]));
    let _cache = Shelf::with_blocking_eviction(&pool, "cache", &[100; 10], false);
    Call::started(pool.holder("query", 0).grow_async(100)).ends().unwrap();
}

#[test]
fn a_hook_that_never_starts_a_job_holds_up_no_eviction_spill_or_other_work() {
    let (pool, next_job) = hooked(0.0);
    let _cache = Shelf::new(&pool, "cache", &[100]);
    let mut sort = sorter(&pool.task("query"), "sort", 900);
    let mut memory = pool.holder("late", 0);
    block_on(memory.grow_async(100)).unwrap();
    block_on(memory.grow_async(100)).unwrap();
    assert_eq!(block_on(pool.run_blocking(|| 7)), 7);
    next_job()();
    // The hook has got to a job, so it is trusted again.
    let call = Call::waiting(pool.run_blocking(|| 8));
    next_job()();
    assert_eq!(call.ends(), 8);
    assert_eq!((sort.lock().unwrap().spills, pool.held()), (1, (200, 0)));
}

#[test]
fn a_spill_that_waits_for_the_hook_keeps_neither_the_owner_nor_a_release_waiting() {
    let (pool, next_job) = hooked(0.0);
    let (mut sort, hog) = (sorter(&pool.task("query"), "sort", 900), pool.holder("hog", 100));
    let mut memory = pool.holder("late", 0);
    let call = Call::waiting(memory.grow_async(100));
    drop(hog);
    call.ends().unwrap();
    next_job()();
    assert_eq!(sort.size(), 900);

    let call = Call::waiting(memory.grow_async(100));
    assert_eq!(sort.lock().unwrap().spills, 1);
    call.ends().unwrap();
}

#[test]
fn a_cancellation_ends_a_wait_for_the_hook() {
    let (pool, _next_job) = hooked(0.0);
    let _sort = sorter(&pool.task("query"), "sort", 1000);
    let task = pool.task("late");
    let mut memory = task.reservation("join");
    let call = Call::waiting(memory.grow_async(100));
    task.cancel();
    assert_eq!(kind(call.ends()), Cancelled);
}
