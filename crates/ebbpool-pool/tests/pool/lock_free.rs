//! What goes on while another thread is stopped with the pool's lock in its hands.

use std::sync::{Arc, Barrier, Once};
use std::thread;

use ebbpool_policy::{Claim, Layout, Load, Policy, Terms};

use crate::support::pool_with;

/// More than the budget, so only the arbiter asks the policy about it.
const STALLS: u64 = 5000;

/// Spark's rules, which stop between two barriers when they are first asked for `STALLS`.
#[derive(Debug)]
struct Stalling {
    barrier: Barrier,
    once: Once,
}

impl Policy for Stalling {
    fn layout(&self, budget: u64) -> Layout {
        Layout::shared(budget, 0)
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        if claim.bytes == STALLS {
            self.once.call_once(|| (0..2).for_each(|_| _ = self.barrier.wait()));
        }
        Terms::fair(load, claim)
    }
}

#[test]
fn tasks_start_grow_shrink_and_end_while_the_lock_is_held() {
    let policy = Arc::new(Stalling { barrier: Barrier::new(2), once: Once::new() });
    let pool = pool_with(1000, policy.clone());
    let mut running = pool.holder("running", 100);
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
        drop(newcomer);
        policy.barrier.wait();
    });
    assert_eq!(pool.held(), (100, 0));
}
