//! Many waiters at once. Each test crawls if one step costs in proportion to their number.

use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::ErrorKind::{Cancelled, Deadlock, Timeout};
use ebbpool_pool::{Error, Reservation, Task};

use crate::support::{Call, Checked, holding, kind, pool_with};

const CROWD: u64 = 20_000;
const BUDGET: u64 = 1 << 30;

fn elastic() -> Checked {
    pool_with(BUDGET, Elastic::default())
}

fn waiter(task: &Task, bytes: u64) -> Call<'static, Result<Reservation, Error>> {
    let mut memory = task.reservation("waiter");
    Call::waiting(async move { memory.grow_async(bytes).await.map(|()| memory) })
}

#[test]
fn a_crowd_is_cancelled_youngest_first() {
    let pool = elastic();
    let _hog = pool.holder("hog", BUDGET);
    let tasks: Vec<_> = (0..CROWD).map(|_| pool.task("query")).collect();
    let calls: Vec<_> = tasks.iter().map(|task| waiter(task, 1)).collect();
    tasks.iter().rev().for_each(Task::cancel);
    calls.into_iter().for_each(|call| assert_eq!(kind(call.ends()), Cancelled));
}

#[test]
fn a_crowd_in_one_task_waits_for_a_running_holder_and_then_deadlocks() {
    let pool = elastic();
    let (running, mut other) = (pool.holder("running", 1), pool.holder("other", BUDGET / 2 - 1));
    let task = pool.task("query");
    let held = holding(&task, "join", BUDGET / 2);
    let other = Call::waiting(other.grow_async(2));
    let calls: Vec<_> = (0..CROWD).map(|_| waiter(&task, 2)).collect();
    drop(running);
    calls.into_iter().for_each(|call| assert_eq!(kind(call.ends()), Deadlock));
    drop(held);
    other.ends().unwrap();
}

#[test]
fn one_release_serves_a_crowd() {
    let pool = elastic();
    let hog = pool.holder("hog", BUDGET);
    let calls: Vec<_> = (0..CROWD).map(|_| waiter(&pool.task("query"), 1)).collect();
    drop(hog);
    let _granted: Vec<_> = calls.into_iter().map(|call| call.ends().unwrap()).collect();
    assert_eq!(pool.held(), (CROWD, 0));
}

#[test]
fn a_crowd_times_out_and_each_error_names_the_holder() {
    let pool = elastic();
    let _hog = pool.holder("hog", BUDGET);
    let mut crowd: Vec<_> = (0..CROWD).map(|_| pool.holder("query", 0)).collect();
    for memory in &mut crowd {
        let error = memory.within(Duration::ZERO).grow(1).unwrap_err();
        assert_eq!((error.kind(), &*error.holders()[0].name), (Timeout, "hog"));
    }
}
