//! Never over budget, and never over a cap.

#![cfg(ebbpool_loom)]

use std::sync::Arc;

use ebbpool_loom_tests::{PinnedBlock, holder, holding, leased, model, spawn};
use ebbpool_policy::{Elastic, Unified};
use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::Ordering::Relaxed;

#[test]
fn two_grows_never_pass_the_budget() {
    model(3, Elastic::default(), |pool| {
        let other = spawn(holder(pool, 0), |memory| memory.try_grow(600).is_ok());
        let mut memory = holder(pool, 0);
        let granted = memory.try_grow(600).is_ok();
        assert_ne!(granted, other.join().unwrap().0);
    });
}

#[test]
fn a_grow_and_an_insert_never_pass_the_budget() {
    model(3, Unified::default(), |pool| {
        let insert = spawn(PinnedBlock::new(pool), |cache| cache.insert(600).is_ok());
        let mut memory = holder(pool, 0);
        let granted = memory.try_grow(600).is_ok();
        assert_ne!(granted, insert.join().unwrap().0);
    });
}

#[test]
fn two_threads_of_one_task_never_pass_its_cap() {
    model(3, Unified::default(), |pool| {
        let (_other, task) = (holder(pool, 1), pool.task("task"));
        let sibling = spawn(task.reservation("a"), |memory| memory.try_grow(300).is_ok());
        let mut memory = task.reservation("b");
        let granted = memory.try_grow(300).is_ok();
        let (sibling_granted, _sibling) = sibling.join().unwrap();
        assert_ne!(granted, sibling_granted);
        assert_eq!(pool.usage().execution, 301);
    });
}

#[test]
fn a_task_that_one_thread_empties_as_another_grows_is_counted_once() {
    model(3, Unified::default(), |pool| {
        let (_other, task) = (holder(pool, 1), pool.task("task"));
        let sibling = spawn(holding(&task, 10), |memory| memory.free());
        let mut memory = holding(&task, 490);
        drop(sibling.join());
        assert_eq!(memory.acquire(1000).unwrap(), 10);
    });
}

#[test]
fn memory_is_freed_before_its_bytes_are_granted_again() {
    model(3, Elastic::default(), |pool| {
        let freed = Arc::new(AtomicBool::new(false));
        let flag = freed.clone();
        let release = spawn(holder(pool, 1000), move |memory| {
            flag.store(true, Relaxed);
            memory.shrink(500);
        });
        if holder(pool, 0).try_grow(500).is_ok() {
            assert!(freed.load(Relaxed));
        }
        drop(release.join());
    });
}

#[test]
fn a_resize_and_a_grow_agree_on_the_debt() {
    model(3, Unified::default(), |pool| {
        let grow = spawn(holder(pool, 0), |memory| memory.try_grow(600).is_ok());
        pool.resize(500).unwrap();
        let (granted, _memory) = grow.join().unwrap();
        let usage = pool.usage();
        let expected = if granted { (600, 0, 100) } else { (0, 500, 0) };
        assert_eq!((usage.execution, usage.free, usage.debt), expected);
    });
}

#[test]
fn no_lease_outlives_a_resize_into_debt() {
    model(3, Elastic::default(), |pool| {
        let grow = spawn(holder(pool, 100), |memory| memory.try_grow(10).is_ok());
        let cache = PinnedBlock::new(pool);
        cache.insert(500).unwrap();
        pool.resize(550).unwrap();
        let (_, mut memory) = grow.join().unwrap();
        assert!(memory.try_grow(1).is_err());
    });
}

#[test]
fn no_lease_outlives_a_forced_grow_into_debt() {
    model(3, Elastic::default(), |pool| {
        let cache = PinnedBlock::new(pool);
        cache.insert(500).unwrap();
        let grow = spawn(leased(&pool.task("task"), 100), |memory| memory.try_grow(5).is_ok());
        let mut debtor = holder(pool, 0);
        debtor.force_grow(450).unwrap();
        let (_, mut memory) = grow.join().unwrap();
        assert!(memory.try_grow(1).is_err());
    });
}

#[test]
fn two_spillable_grows_never_pass_the_execution_limit() {
    model(3, Elastic::default(), |pool| {
        let sorter = || {
            let mut memory = holder(pool, 100);
            memory.set_spillable(true);
            memory
        };
        let mut memory = sorter();
        let other = spawn(sorter(), |memory| memory.try_grow(300).is_ok());
        let granted = memory.try_grow(300).is_ok();
        assert_ne!(granted, other.join().unwrap().0);
    });
}

#[test]
fn a_block_that_is_unpinned_during_a_resize_pays_the_debt() {
    model(3, Unified::default(), |pool| {
        let cache = PinnedBlock::new(pool);
        cache.insert(1000).unwrap();
        let unpin = spawn(cache, |cache| cache.unpin());
        pool.resize(500).unwrap();
        let _cache = unpin.join().unwrap();
        assert_eq!(pool.usage().debt, 0);
    });
}
