//! Futures on real executors, beside blocked threads.

use std::sync::Arc;
use std::task::{Context, Wake};
use std::thread;
use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::Task;
use futures::executor::block_on;
use futures::future::join_all;

use crate::support::{Call, pool, pool_with};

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
