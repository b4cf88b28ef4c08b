//! A request for a spill, against the operator's owner.

#![cfg(ebbpool_loom)]

use ebbpool_loom_tests::{holder, model, spawn};
use ebbpool_policy::{Elastic, Unified};
use ebbpool_pool::{BoxError, Reservation, Spill, Spillable, Task};
use loom::cell::Cell;
use loom::future::block_on;

/// Loom fails the model if two threads touch the cell without an order between them.
struct Rows(Cell<u64>);

impl Spill for Rows {
    fn spill(&mut self, memory: &mut Reservation, _: u64) -> Result<(), BoxError> {
        memory.shrink(self.0.replace(0));
        Ok(())
    }
}

fn sorter(task: &Task, bytes: u64) -> Spillable<Rows> {
    let mut sort = task.spillable("sort", Rows(Cell::new(0)));
    add(&mut sort, bytes);
    sort
}

fn add(sort: &mut Spillable<Rows>, bytes: u64) {
    let rows = sort.grow(bytes).unwrap();
    rows.0.set(rows.0.get() + bytes);
}

#[test]
fn a_request_is_woken_when_the_owner_unlocks() {
    model(3, Unified::default(), |pool| {
        let mut sort = sorter(&pool.task("owner"), 1000);
        let guard = sort.lock().unwrap();
        let request = spawn(holder(pool, 0), |memory| memory.grow(300).unwrap());
        drop(guard);
        drop(request.join());
    });
}

#[test]
fn an_owner_waits_out_a_spill_and_sees_what_it_did() {
    model(3, Unified::default(), |pool| {
        let mut sort = sorter(&pool.task("owner"), 1000);
        let request = spawn(holder(pool, 0), |memory| memory.grow(300).unwrap());
        let mut guard = sort.lock().unwrap();
        let (rows, memory) = guard.parts();
        assert_eq!(rows.0.get(), memory.size());
        drop(guard);
        drop(request.join());
    });
}

#[test]
fn an_owner_that_goes_during_a_spill_leaves_nothing_behind() {
    model(2, Unified::default(), |pool| {
        let sort = sorter(&pool.task("owner"), 1000);
        let mut memory = holder(pool, 0);
        let owner = spawn(Some(sort), |sort| drop(sort.take()));
        memory.grow(300).unwrap();
        owner.join().unwrap();
        assert_eq!((pool.usage().execution, pool.snapshot().tasks.len()), (300, 1));
    });
}

#[test]
fn two_operators_that_each_need_the_others_memory_both_finish() {
    model(2, Unified::default(), |pool| {
        let task = pool.task("task");
        let (mut x, y) = (sorter(&task, 450), sorter(&task, 450));
        let y = spawn(y, |y| add(y, 400));
        add(&mut x, 400);
        drop(y.join());
    });
}

#[test]
fn a_waiter_finds_bytes_that_were_on_their_way_to_a_spillable_operator() {
    model(2, Elastic::default(), |pool| {
        let owner = spawn(sorter(&pool.task("owner"), 0), |sort| {
            let mut rows = sort.lock().unwrap();
            if rows.try_grow(900).is_ok() {
                rows.0.set(900);
            }
        });
        let mut memory = holder(pool, 0);
        memory.grow(300).unwrap();
        drop(owner.join());
    });
}

#[test]
fn a_request_wakes_an_owner_that_spills_on_its_own_thread() {
    model(3, Unified::default(), |pool| {
        let mut join = holder(pool, 1000);
        let mut requests = join.spill_requests();
        let newcomer = spawn(holder(pool, 0), |memory| memory.grow(300).unwrap());
        let request = block_on(requests.next()).unwrap();
        join.shrink(request.bytes());
        drop(request);
        drop(newcomer.join());
    });
}

#[test]
fn an_operator_at_its_cap_is_not_refused_because_another_request_spills_it() {
    model(2, Unified::default(), |pool| {
        let mut sort = sorter(&pool.task("owner"), 1000);
        let request = spawn(holder(pool, 0), |memory| memory.grow(300).unwrap());
        add(&mut sort, 100);
        drop(request.join());
    });
}
