//! The lock behind the DataFusion adapter's reservations.

#![cfg(ebbpool_loom)]

use std::sync::Arc;

use ebbpool_loom_tests::{model, spawn};
use ebbpool_policy::Unified;
use ebbpool_sync::BiasedLock;

#[test]
fn a_biased_lock_admits_one_thread_as_the_bias_moves() {
    model(3, Unified::default(), |_| {
        let lock = Arc::new(BiasedLock::<u32>::default());
        let add_two = |lock: &mut Arc<BiasedLock<_>>| (0..2).for_each(|_| lock.with(|n| *n += 1));
        let other = spawn(lock.clone(), add_two);
        add_two(&mut lock.clone());
        other.join().unwrap();
        assert_eq!(lock.with(|n| *n), 4);
    });
}

#[test]
fn a_biased_lock_is_handed_on_when_its_thread_has_gone_on_to_another() {
    model(3, Unified::default(), |_| {
        let (lock, next) = (Arc::new(BiasedLock::<u32>::default()), BiasedLock::<u32>::default());
        lock.with(|n| *n += 1);
        let other = spawn(lock.clone(), |lock| lock.with(|n| *n += 1));
        lock.with(|n| *n += 1);
        next.with(|n| *n += 1);
        other.join().unwrap();
        assert_eq!(lock.with(|n| *n), 3);
    });
}
