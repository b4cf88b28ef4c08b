//! A task below its floor waits for a useful share, rather than spill tiny runs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::ErrorKind::Timeout;
use ebbpool_pool::{Error, Pool, Spillable};

use crate::support::{
    Call, Checked, Operator, holding, impatient, kind, operator, pool, pool_with, sorter, unified,
};

/// Adds a row, and returns how many runs have been written.
async fn add(sort: &mut Spillable<Operator>) -> Result<usize, Error> {
    sort.grow_async(1).await.map(|guard| guard.spills)
}

#[test]
fn a_late_sorter_waits_however_impatient_it_is() {
    for pool in [pool(), impatient(unified(0.0)), impatient(Elastic::default())] {
        let mut join = pool.holder("join", 996);
        let mut sort = sorter(&pool.task("late"), "sort", 4);
        let call = Call::waiting(add(&mut sort));
        join.free();
        assert_eq!(call.ends().unwrap(), 0);
    }
}

#[test]
fn it_spills_no_sibling_either() {
    let pool = pool();
    let (_join, task) = (pool.holder("join", 996), pool.task("late"));
    let sort = sorter(&task, "sort", 4);
    drop(Call::waiting(task.reservation("scan").grow_async(1)));
    assert_eq!(sort.size(), 4);
}

#[test]
fn it_spills_once_the_floor_has_fallen_to_what_it_holds() {
    let pool = pool();
    let (_join, mut sort) = (pool.holder("join", 800), sorter(&pool.task("late"), "sort", 200));
    let call = Call::waiting(add(&mut sort));
    let mut newcomer = pool.holder("newcomer", 0);
    let _newcomer = Call::waiting(newcomer.acquire_async(1));
    assert_eq!(call.ends().unwrap(), 1);
}

#[test]
fn it_spills_rather_than_fail_and_does_not_wait_in_vain_again_until_it_has_reached_the_floor() {
    let pool = pool();
    let (mut join, mut sort) = (pool.holder("join", 996), sorter(&pool.task("late"), "sort", 4));
    sort.set_deadline(Duration::from_millis(1));
    assert_eq!(sort.grow(4).unwrap().spills, 1);
    sort.set_deadline(Duration::MAX);
    assert_eq!(sort.grow(4).unwrap().spills, 2);

    join.shrink(396);
    drop(sort.grow(396).unwrap());
    assert_eq!(sort.grow(4).unwrap().spills, 3);
    join.force_grow(396).unwrap();
    drop(Call::waiting(add(&mut sort)));
}

#[test]
fn a_sorter_below_its_floor_leaves_an_operator_alone_for_longer_with_each_small_run() {
    let pool = Checked(Pool::new(1000).unwrap());
    let (_join, mut often) = (pool.holder("join", 990), sorter(&pool.task("often"), "sort", 0));
    let _once = sorter(&pool.task("once"), "sort", 4);
    // Thirty doublings make years. Rather than fail, a request spills it all the same.
    for _ in 0..30 {
        often.lock().unwrap().try_grow(6).unwrap();
        pool.holder("scan", 0).within(Duration::ZERO).grow(1).unwrap();
    }
    often.lock().unwrap().try_grow(6).unwrap();
    drop(sorter(&pool.task("late"), "sort", 0).grow(1).unwrap());
    assert_eq!(often.size(), 6, "it is the larger, and would otherwise go first");

    // A request that cannot spill itself leaves it alone only briefly.
    pool.holder("scan", 0).within(Duration::MAX).grow(10).unwrap();
}

#[test]
fn a_waiter_does_not_spill_every_row_of_an_operator_that_could_never_serve_it() {
    let pool = pool();
    let task = pool.task("query");
    let (_join, mut sort) = (holding(&task, "join", 800), sorter(&task, "sort", 0));
    let mut next = pool.holder("next", 0);
    let mut next = Call::waiting(next.grow_async(400));
    for _ in 0..100 {
        // As a holder above its cap, the task can only record what it uses.
        sort.lock().unwrap().parts().1.force_grow(1).unwrap();
        next.still_waits();
    }
    assert_eq!(sort.lock().unwrap().spills, 1);
}

#[test]
fn a_request_whose_time_is_up_ends_although_operators_keep_refilling() {
    let pool = pool_with(1000, Elastic::default());
    let _join = pool.holder("join", 600);
    let sorts: Arc<Mutex<Vec<Spillable<Operator>>>> = Arc::default();
    let refill_the_other = |index: usize| {
        let sorts = Arc::downgrade(&sorts);
        operator(&pool.task("query"), "sort", 1, move |memory, _| {
            memory.free();
            let sorts = sorts.upgrade().unwrap();
            Ok(sorts.lock().unwrap()[1 - index].lock()?.try_grow(1)?)
        })
    };
    *sorts.lock().unwrap() = vec![refill_the_other(0), refill_the_other(1)];
    assert_eq!(kind(pool.holder("late", 0).within(Duration::ZERO).grow(500)), Timeout);
}
