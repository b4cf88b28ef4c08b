//! An owner that uses plain loads and stores, against whoever takes its credit back.

#![cfg(ebbpool_loom)]

use ebbpool_loom_tests::{PinnedBlock, holder, holding, leased, model, spawn};
use ebbpool_policy::{Elastic, Unified};

#[test]
fn credit_is_spent_or_revoked_but_never_both() {
    model(3, Elastic::default(), |pool| {
        let owner = spawn(leased(&pool.task("owner"), 100), |memory| memory.try_grow(10).is_ok());
        let mut rest = holder(pool, 0);
        let revoked = rest.try_grow(900).is_ok();
        let (spent, owner) = owner.join().unwrap();
        assert!(!(spent && revoked));
        assert_eq!(pool.usage().execution, owner.size() + rest.size());
    });
}

#[test]
fn credit_is_returned_once_when_its_owner_ends_the_lease_during_a_revocation() {
    model(4, Unified::default(), |pool| {
        let _ballast = holder(pool, 300);
        let owner = spawn(Some(leased(&pool.task("owner"), 100)), |memory| drop(memory.take()));
        pool.usage();
        owner.join().unwrap();
        assert_eq!(pool.usage().execution, 300);
    });
}

#[test]
fn a_task_that_turns_active_during_a_revocation_is_counted_once() {
    model(3, Unified::default(), |pool| {
        let owner = spawn(leased(&pool.task("owner"), 0), |memory| memory.try_grow(10).unwrap());
        pool.usage();
        let _owner = owner.join().unwrap();
        assert_eq!(pool.usage().execution, 10);
        assert_eq!(holder(pool, 0).acquire(1000).unwrap(), 500);
    });
}

#[test]
fn a_lease_that_opens_during_a_revocation_is_found_by_the_next() {
    model(3, Unified::default(), |pool| {
        let cache = PinnedBlock::new(pool);
        let owner = spawn(holder(pool, 100), |memory| memory.try_grow(10).unwrap());
        pool.usage();
        let _owner = owner.join().unwrap();
        cache.insert(890).unwrap();
    });
}

#[test]
fn a_lease_that_opens_as_a_waiter_arrives_keeps_nothing_from_it() {
    model(3, Elastic::default(), |pool| {
        let mut ballast = holder(pool, 20);
        let owner = spawn(holder(pool, 100), move |memory| {
            let _ = memory.try_grow(10);
            ballast.free();
        });
        holder(pool, 0).grow(890).unwrap();
        drop(owner.join());
    });
}

#[test]
fn a_lease_that_opens_as_a_task_arrives_keeps_to_the_new_cap() {
    model(3, Unified::default(), |pool| {
        let owner = spawn(holder(pool, 485), |memory| memory.try_grow(10).unwrap());
        let _newcomer = holder(pool, 1);
        let ((), mut memory) = owner.join().unwrap();
        assert!(memory.try_grow(10).is_err());
    });
}

#[test]
fn a_lease_that_opens_as_storage_grows_keeps_to_the_new_cap() {
    model(3, Unified::default(), |pool| {
        let (_other, cache) = (holder(pool, 1), PinnedBlock::new(pool));
        let owner = spawn(holder(pool, 385), |memory| memory.try_grow(10).unwrap());
        cache.insert(200).unwrap();
        let ((), mut memory) = owner.join().unwrap();
        assert!(memory.try_grow(10).is_err());
    });
}

#[test]
fn a_lease_keeps_to_a_cap_that_falls_as_a_sibling_grows() {
    model(3, Unified::default(), |pool| {
        let task = pool.task("task");
        let mut memory = leased(&task, 10);
        let sibling = spawn(holding(&task, 0), |memory| memory.try_grow(485).unwrap());
        let _newcomer = holder(pool, 1);
        let _sibling = sibling.join().unwrap();
        assert!(memory.try_grow(10).is_err());
    });
}

#[test]
fn a_lease_keeps_to_the_cap_of_a_task_that_a_release_counts_again() {
    model(2, Unified::default(), |pool| {
        let (task, mut memory) = (pool.task("task"), holder(pool, 485));
        let release = spawn(holding(&task, 10), |memory| memory.free());
        // If this comes while the release is recounting, it leaves the counting to that.
        let _sibling = holding(&task, 1);
        memory.try_grow(10).unwrap();
        drop(release.join());
        assert!(memory.try_grow(10).is_err());
    });
}
