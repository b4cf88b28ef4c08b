//! What the models share.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::Duration;

use ebbpool_policy::Policy;
use ebbpool_pool::{Account, Demand, Error, Pool, Purpose, Reclaim, Reservation, Task};
use loom::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread::JoinHandle;

/// The budget of every model.
pub const BUDGET: u64 = 1000;

/// Runs `body` in every interleaving with at most `preemptions` forced switches of thread, and
/// checks each time that all memory has come back. `LOOM_MAX_PREEMPTIONS` overrides the bound.
///
/// A lost wake-up shows as loom's report of a deadlock, since no deadline rings by itself.
pub fn model<P: Policy + Clone>(preemptions: usize, policy: P, body: fn(&Pool)) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(preemptions);
    checker.max_branches = 10_000;
    checker.check(move || {
        let pool =
            Pool::builder(BUDGET).policy(policy.clone()).patience(Duration::MAX).build().unwrap();
        body(&pool);
        let usage = pool.usage();
        assert_eq!((usage.execution, usage.storage, usage.debt), (0, 0, 0));
        drop(holder(&pool, pool.layout().execution));
    });
}

/// Starts a thread that works on `value` and hands it back with the result.
pub fn spawn<T: 'static, R: 'static>(
    mut value: T,
    work: impl FnOnce(&mut T) -> R + 'static,
) -> JoinHandle<(R, T)> {
    loom::thread::spawn(move || (work(&mut value), value))
}

/// A reservation of `bytes` in `task`. Its next grow may open a lease.
pub fn holding(task: &Task, bytes: u64) -> Reservation {
    let mut memory = task.reservation("memory");
    memory.try_grow(bytes).unwrap();
    memory
}

/// A reservation of `bytes` in a task of its own.
pub fn holder(pool: &Pool, bytes: u64) -> Reservation {
    holding(&pool.task("task"), bytes)
}

/// A reservation of `bytes` whose lease has room for at least 10 more.
pub fn leased(task: &Task, bytes: u64) -> Reservation {
    let mut memory = holding(task, bytes.max(1));
    memory.try_grow(10).unwrap();
    memory.shrink(memory.size() - bytes);
    memory
}

/// Polls a request once, which leaves it asleep in the queue.
pub fn enqueue<F: Future>(request: F) -> Pin<Box<F>> {
    let mut request = Box::pin(request);
    assert!(request.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    request
}

/// A cache of one pinned block, which orders nothing by itself.
#[derive(Debug)]
pub struct PinnedBlock {
    /// What the block is charged to.
    pub account: Account,
    evictable: AtomicU64,
}

impl PinnedBlock {
    /// A cache that holds nothing yet.
    pub fn new(pool: &Pool) -> Arc<Self> {
        Arc::new_cyclic(|cache: &Weak<Self>| Self {
            account: pool.account("cache", cache.clone()),
            evictable: AtomicU64::new(0),
        })
    }

    /// Stores the block.
    ///
    /// # Errors
    ///
    /// If there is no room.
    pub fn insert(&self, bytes: u64) -> Result<(), Error> {
        self.account.charge(bytes, Purpose::Block, self)
    }

    /// Makes the block evictable.
    pub fn unpin(&self) {
        self.evictable.store(self.account.held(), Relaxed);
        self.account.notify_evictable();
    }
}

impl Reclaim for PinnedBlock {
    fn evictable(&self, _: &Demand<'_>) -> u64 {
        self.evictable.load(Relaxed)
    }

    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64> {
        let wanted = demand.bytes();
        let take = |bytes| (bytes >= wanted).then_some(0);
        self.evictable.fetch_update(Relaxed, Relaxed, take).map(|bytes| demand.repay(bytes, 1))
    }
}
