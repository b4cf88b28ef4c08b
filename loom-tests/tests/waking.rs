//! No wake-up is lost, whatever ends the wait.

#![cfg(ebbpool_loom)]

use ebbpool_loom_tests::{PinnedBlock, enqueue, holder, model, spawn};
use ebbpool_policy::{Elastic, Unified};
use ebbpool_pool::ErrorKind;
use loom::future::block_on;

#[test]
fn a_release_wakes_a_blocked_thread() {
    model(4, Unified::default(), |pool| {
        let release = spawn(holder(pool, 1000), |memory| memory.shrink(300));
        assert_eq!(holder(pool, 0).acquire(400).unwrap(), 300);
        drop(release.join());
    });
}

#[test]
fn a_release_wakes_a_future() {
    model(4, Unified::default(), |pool| {
        let release = spawn(holder(pool, 1000), |memory| memory.shrink(300));
        block_on(holder(pool, 0).grow_async(300)).unwrap();
        drop(release.join());
    });
}

#[test]
fn removing_a_block_wakes_a_waiter() {
    model(3, Unified::default(), |pool| {
        let cache = PinnedBlock::new(pool);
        cache.insert(1000).unwrap();
        let remove = spawn(cache, |cache| cache.account.release(1000));
        holder(pool, 0).grow(300).unwrap();
        drop(remove.join());
    });
}

#[test]
fn an_unpin_wakes_a_waiter() {
    model(3, Unified::default(), |pool| {
        let cache = PinnedBlock::new(pool);
        cache.insert(1000).unwrap();
        let unpin = spawn(cache, |cache| cache.unpin());
        holder(pool, 0).grow(300).unwrap();
        drop(unpin.join());
    });
}

#[test]
fn a_new_task_wakes_a_waiter_whose_floor_it_lowers() {
    model(3, Unified::default(), |pool| {
        // The waiter is active already, so it only reads the total weight.
        let (_hog, mut memory) = (holder(pool, 799), holder(pool, 1));
        let newcomer = spawn(holder(pool, 0), |memory| memory.force_grow(1).unwrap());
        assert_eq!(memory.acquire(400).unwrap(), 199);
        drop(newcomer.join());
    });
}

#[test]
fn a_larger_budget_wakes_a_waiter() {
    model(3, Unified::default(), |pool| {
        let _hog = holder(pool, 1000);
        let resize = spawn(pool.clone(), |pool| pool.resize(1300).unwrap());
        holder(pool, 0).grow(300).unwrap();
        drop(resize.join());
    });
}

#[test]
fn a_cancellation_wakes_a_waiter() {
    model(4, Unified::default(), |pool| {
        let (_hog, mut memory) = (holder(pool, 1000), holder(pool, 0));
        let cancel = spawn(memory.task(), |task| task.cancel());
        assert_eq!(memory.grow(300).unwrap_err().kind(), ErrorKind::Cancelled);
        drop(cancel.join());
    });
}

#[test]
fn an_expiry_and_a_grant_end_a_wait_once() {
    model(2, Unified::default(), |pool| {
        let release = spawn(holder(pool, 1000), |memory| memory.shrink(300));
        let mut memory = holder(pool, 0);
        // A step on a word that the waiter also uses lets loom run this at any point of the wait.
        let timer = spawn(pool.clone(), |pool| {
            pool.usage();
            ebbpool_sync::ring_alarms();
        });
        let result = memory.grow(300).map_err(|error| error.kind());
        let _others = (release.join(), timer.join());
        let held = (memory.size(), pool.usage().execution);
        assert!(matches!(
            (result, held),
            (Ok(()), (300, 1000)) | (Err(ErrorKind::Timeout), (0, 700))
        ));
    });
}

#[test]
fn a_future_that_is_dropped_as_it_is_granted_passes_the_bytes_on() {
    model(2, Unified::default(), |pool| {
        let (hog, mut old) = (holder(pool, 1000), holder(pool, 0));
        let request = enqueue(old.grow_async(300));
        let release = spawn(hog, |memory| memory.shrink(300));
        let young = spawn(holder(pool, 0), |memory| memory.grow(300).unwrap());
        drop(request);
        let _others = (release.join(), young.join());
        assert_eq!((old.size(), pool.usage().execution), (0, 1000));
    });
}

#[test]
fn nobody_overtakes_a_waiter_between_a_release_and_its_wake_up() {
    model(3, Unified::default(), |pool| {
        let (hog, mut old) = (holder(pool, 1000), holder(pool, 0));
        let request = enqueue(old.grow_async(300));
        let release = spawn(hog, |memory| memory.shrink(300));
        assert!(holder(pool, 0).try_grow(1).is_err());
        assert!(PinnedBlock::new(pool).insert(1).is_err());
        let _hog = release.join();
        block_on(request).unwrap();
    });
}

#[test]
fn of_two_holders_that_wait_for_each_other_exactly_one_fails() {
    model(3, Elastic::default(), |pool| {
        let ask = |memory: &mut ebbpool_pool::Reservation| {
            let result = memory.grow(300).map_err(|error| error.kind());
            memory.free();
            result
        };
        let mut memory = holder(pool, 400);
        let other = spawn(holder(pool, 400), ask);
        let results = [ask(&mut memory), other.join().unwrap().0];
        assert!(results.contains(&Ok(())) && results.contains(&Err(ErrorKind::Deadlock)));
    });
}
