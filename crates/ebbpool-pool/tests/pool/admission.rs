//! Starting a task when a minimum can be guaranteed.

use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::ErrorKind::{Exhausted, OverBudget, OverCap, OverLimit, Timeout};
use ebbpool_pool::{Error, Pool, Task};
use futures::executor::block_on;

use crate::support::{
    Call, Checked, Shelf, holding, impatient, kind, pool, pool_with, sorter, unified,
};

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
fn a_task_that_gives_up_its_place_lets_the_next_start() {
    let pool = pool();
    let _hog = pool.holder("hog", 900);
    let (large, small) = (Call::waiting(admit(&pool, 300)), Call::waiting(admit(&pool, 10)));
    drop(large);
    small.ends().unwrap();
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

#[test]
fn tasks_start_in_order_and_holders_are_not_kept_waiting_for_them() {
    let pool = pool_with(1000, Elastic::default());
    let (mut hog, mut running) = (pool.holder("hog", 900), pool.holder("running", 50));
    let mut large = Call::waiting(admit(&pool, 300));
    let mut small = Call::waiting(admit(&pool, 10));
    running.try_grow(50).unwrap();
    hog.shrink(200);
    large.still_waits();
    small.still_waits();
    hog.shrink(110);
    let _tasks = (small.ends().unwrap(), large.ends().unwrap());
}

#[test]
fn a_minimum_that_is_free_is_not_held_to_a_share() {
    let pool = pool();
    let _idle = pool.holder("idle", 1);
    Call::started(admit(&pool, 800)).ends().unwrap();
}

#[test]
fn a_minimum_that_no_release_could_serve_fails_at_once_and_holds_up_nobody() {
    let pool = pool_with(1000, unified(0.5));
    let (_cache, _idle) = (Shelf::new(&pool, "cache", &[10; 100]), pool.holder("idle", 1));
    assert_eq!(kind(Call::started(admit(&pool, 600)).ends()), OverCap);
    Call::started(admit(&pool, 10)).ends().unwrap();
}

#[test]
fn an_admission_that_has_waited_spills_idle_operators_and_takes_protected_cache() {
    let pool = impatient(Elastic::default());
    let _cache = Shelf::new(&pool, "cache", &[100; 5]);
    let (sort, _idle) = (sorter(&pool.task("query"), "sort", 400), pool.holder("idle", 1));
    let _task = Call::started(admit(&pool, 900)).ends().unwrap();
    assert_eq!((sort.size(), pool.held()), (0, (901, 0)));
}
