//! Starting a task when a minimum can be guaranteed.

use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::ErrorKind::{Exhausted, OverBudget, OverLimit, Timeout};
use ebbpool_pool::{Error, Pool, Task};
use futures::executor::block_on;

use crate::support::{Call, Checked, Shelf, holding, kind, pool, pool_with, sorter};

fn admit(pool: &Pool, minimum: u64) -> impl Future<Output = Result<Task, Error>> + use<> {
    pool.task_builder("admitted").admit(minimum)
}

#[test]
fn a_guarantee_survives_other_tasks_caches_and_debt() {
    let pool = pool();
    let task = block_on(admit(&pool, 400)).unwrap();
    assert_eq!((pool.held(), task.held()), ((400, 0), 0));
    let cache = Shelf::new(&pool, "cache", &[300]);
    cache.pin();
    let mut others = ["a", "b", "c"].map(|name| pool.holder(name, 100));
    assert_eq!(kind(cache.put(1)), Exhausted);
    others[0].force_grow(50).unwrap();

    let mut memory = holding(&task, "sort", 400);
    memory.free();
    assert_eq!(pool.held(), (750, 300));
    drop((task, memory));
    assert_eq!(pool.held(), (350, 300));
}

#[test]
fn an_admitted_task_can_grow_past_its_guarantee() {
    let pool = pool();
    let task = block_on(admit(&pool, 400)).unwrap();
    let mut memory = holding(&task, "sort", 100);
    assert_eq!(memory.acquire(1000).unwrap(), 900);
    memory.shrink(700);
    assert_eq!(pool.held(), (400, 0));
}

#[test]
fn tasks_start_in_order_and_after_running_tasks_are_served() {
    let pool = pool_with(1000, Elastic::default());
    let mut hog = pool.holder("hog", 1000);
    let mut large = Call::waiting(admit(&pool, 300));
    let mut small = Call::waiting(admit(&pool, 10));
    let mut running = pool.holder("running", 0);
    let running = Call::waiting(running.grow_async(100));
    hog.shrink(399);
    large.still_waits();
    small.still_waits();
    running.ends().unwrap();
    hog.shrink(11);
    let _tasks = (large.ends().unwrap(), small.ends().unwrap());
}

#[test]
fn a_task_that_gives_up_its_place_lets_the_next_start() {
    let pool = pool();
    let _hog = pool.holder("hog", 900);
    let (large, small) = (Call::waiting(admit(&pool, 300)), Call::waiting(admit(&pool, 10)));
    drop(large);
    small.ends().unwrap();
}

#[test]
fn a_minimum_above_the_present_share_waits_for_tasks_to_end() {
    let pool = pool();
    let other = sorter(&pool.task("other"), "sort", 10);
    let call = Call::waiting(admit(&pool, 800));
    assert_eq!(other.size(), 10);
    drop(other);
    call.ends().unwrap();
}

#[test]
fn admission_evicts_and_takes_protected_cache_only_if_nothing_runs() {
    let pool = pool_with(1000, Elastic::default());
    let _cache = Shelf::new(&pool, "cache", &[100; 10]);
    let first = block_on(admit(&pool, 400)).unwrap();
    let second = Call::waiting(admit(&pool, 700));
    assert_eq!(pool.held(), (400, 600));
    drop(first);
    let _second = second.ends().unwrap();
    assert_eq!(pool.held(), (700, 300));
}

#[test]
fn a_minimum_that_cannot_be_met_is_an_error() {
    let pool = Checked(Pool::builder(1000).deadline(Duration::from_millis(1)).build().unwrap());
    let _hog = pool.holder("hog", 1000);
    assert_eq!(kind(block_on(admit(&pool, u64::MAX))), OverBudget);
    assert_eq!(kind(block_on(pool.task_builder("a").limit(10).admit(11))), OverLimit);
    let error = block_on(admit(&pool, 10)).unwrap_err();
    assert_eq!(error.kind(), Timeout);
    assert!(error.to_string().starts_with(r#"task "admitted" asked to start with 10 B"#));
}

#[test]
fn a_waiter_is_served_from_the_guarantee_that_its_sibling_gives_back() {
    let pool = pool_with(1000, Elastic::default());
    let task = block_on(admit(&pool, 400)).unwrap();
    let (mut sibling, _hog) = (holding(&task, "sibling", 400), pool.holder("hog", 600));
    let (mut other, mut memory) = (pool.holder("other", 0), task.reservation("sort"));
    let mut older = Call::waiting(other.grow_async(100));
    let call = Call::waiting(memory.grow_async(100));
    sibling.shrink(100);
    call.ends().unwrap();
    older.still_waits();
}
