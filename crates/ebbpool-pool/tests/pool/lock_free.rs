//! What goes on while another thread is stopped with the pool's lock in its hands.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Once};
use std::thread;

use ebbpool_policy::{Claim, Layout, Load, Policy, Terms};

use crate::support::pool_with;

/// More than the budget, so the policy is asked about it only under the lock.
const STALLS: u64 = 5000;
/// It is asked about this once for the grow, and then under the lock for a lease.
const STALLS_IN_A_LEASE: u64 = 77;

/// Spark's rules, which stop between two barriers when they are first asked about either of those.
#[derive(Debug)]
struct Stalling {
    barrier: Barrier,
    once: Once,
    in_a_lease: AtomicUsize,
}

impl Stalling {
    fn new() -> Arc<Self> {
        Arc::new(Self { barrier: Barrier::new(2), once: Once::new(), in_a_lease: 0.into() })
    }
}

impl Policy for Stalling {
    fn layout(&self, budget: u64) -> Layout {
        Layout::shared(budget, 0)
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        let opens_a_lease =
            claim.bytes == STALLS_IN_A_LEASE && self.in_a_lease.fetch_add(1, SeqCst) == 1;
        if claim.bytes == STALLS || opens_a_lease {
            self.once.call_once(|| (0..2).for_each(|_| _ = self.barrier.wait()));
        }
        Terms::fair(load, claim)
    }
}

#[test]
fn tasks_start_grow_shrink_and_end_while_the_lock_is_held() {
    let policy = Stalling::new();
    let pool = pool_with(1000, policy.clone());
    let mut running = pool.holder("running", 100);
    let mut leased = pool.holder("leased", 10);
    (0..10).for_each(|_| leased.grow(10).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| pool.holder("stalled", 0).try_grow(STALLS).unwrap_err());
        policy.barrier.wait();

        let mut newcomer = pool.holder("newcomer", 100);
        for _ in 0..100 {
            running.grow(50).unwrap();
            assert_eq!(newcomer.acquire(50).unwrap(), 50);
            running.shrink(50);
            newcomer.shrink(50);
        }
        drop((newcomer, leased));
        policy.barrier.wait();
    });
    assert_eq!(pool.held(), (100, 0));
}

#[test]
fn a_lease_is_used_ended_and_dropped_while_the_lock_is_held() {
    let policy = Stalling::new();
    let pool = pool_with(1 << 20, policy.clone());
    let [mut used, mut outgrown] = [(); 2].map(|()| pool.holder("leased", 10));
    [&mut used, &mut outgrown].map(|memory| memory.grow(10)).into_iter().for_each(Result::unwrap);
    thread::scope(|scope| {
        // Opening a lease asks the policy again under the lock, and leaves other leases open.
        scope.spawn(|| pool.holder("stalled", 1).grow(STALLS_IN_A_LEASE).unwrap());
        policy.barrier.wait();
        used.grow(10).unwrap();
        used.shrink(20);
        outgrown.grow(100_000).unwrap();
        drop((used, outgrown));
        policy.barrier.wait();
    });
}
