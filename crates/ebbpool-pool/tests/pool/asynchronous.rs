//! Futures on real executors, beside blocked threads.

use std::sync::{Arc, Mutex};
use std::task::{Context, Wake};
use std::thread;
use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::ErrorKind::Cancelled;
use ebbpool_pool::{Job, Pool, Task};
use futures::executor::block_on;
use futures::future::join_all;

use crate::support::{Call, Checked, Shelf, kind, pool, pool_with, sorter, unified};

/// Takes more than half of the budget, over and over, so that only one can run at a time.
async fn take_turns(task: Task) {
    let mut memory = task.reservation("turn");
    for _ in 0..100 {
        memory.grow_async(600).await.unwrap();
        tokio::task::yield_now().await;
        assert_eq!(memory.free(), 600);
    }
}

#[test]
fn tokio_tasks_other_executors_and_threads_share_one_queue() {
    let pool = pool_with(1000, Elastic::default());
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    let spawned: Vec<_> = (0..8).map(|_| runtime.spawn(take_turns(pool.task("tokio")))).collect();
    thread::scope(|scope| {
        scope.spawn(|| block_on(join_all((0..8).map(|_| take_turns(pool.task("futures"))))));
        for _ in 0..100 {
            pool.holder("thread", 0).grow(600).unwrap();
        }
    });
    block_on(join_all(spawned)).into_iter().for_each(Result::unwrap);
}

#[test]
fn a_waker_that_panics_harms_neither_the_releaser_nor_other_waiters() {
    struct Faulty;

    impl Wake for Faulty {
        fn wake(self: Arc<Self>) {
            panic!("a faulty waker");
        }
    }

    let pool = pool();
    let hog = pool.holder("hog", 1000);
    let (mut first, mut second) = (pool.holder("first", 0), pool.holder("second", 0));
    let mut faulty = Box::pin(first.grow_async(100));
    let waker = Arc::new(Faulty).into();
    assert!(faulty.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    let sound = Call::waiting(second.grow_async(100));
    drop(hog);
    sound.ends().unwrap();
}

#[tokio::test]
async fn a_request_that_loses_a_select_leaves_no_trace() {
    let pool = pool();
    let mut hog = pool.holder("hog", 950);
    let mut memory = pool.holder("late", 0);
    let late = tokio::time::timeout(Duration::from_millis(1), memory.acquire_async(100)).await;
    assert!(late.is_err());
    assert_eq!((memory.size(), pool.waiters()), (0, 0));
    hog.try_grow(50).unwrap();
}

#[test]
fn a_future_that_is_dropped_after_its_wake_up_takes_nothing() {
    let pool = pool();
    let mut hog = pool.holder("hog", 1000);
    let mut memory = pool.holder("late", 0);
    let call = Call::waiting(memory.grow_async(100));
    hog.shrink(100);
    assert!(call.is_woken());
    drop(call);
    assert_eq!(memory.size(), 0);
    hog.try_grow(100).unwrap();
}

/// A pool whose blocking work piles up until the test runs it.
fn hooked(protected: f64) -> (Checked, impl Fn() -> Job) {
    let jobs = Arc::new(Mutex::new(Vec::new()));
    let inbox = jobs.clone();
    let builder = Pool::builder(1000).blocking_hook(move |job| inbox.lock().unwrap().push(job));
    let pool = Checked(builder.policy(unified(protected)).build().unwrap());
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
        let lock = Call::waiting(async { sort.lock_async().await.map(|guard| guard.spills) });
        finish(next_job());
        assert_eq!(lock.ends().unwrap(), usize::from(runs));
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
