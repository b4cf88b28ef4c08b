//! Idle credit makes calls cheap, and no caller can tell that it is there.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use ebbpool_policy::{Claim, Layout, Load, Policy, Terms};
use ebbpool_pool::ErrorKind::{Cancelled, Exhausted, OverCap, OverLimit};
use ebbpool_pool::{Pool, Purpose, Reservation, Task};

use crate::support::{Call, Checked, Shelf, kind, pool, pool_with, unified};

/// A reservation of `bytes` with a lease, which has room for at least 10 more.
fn leased(task: &Task, bytes: u64) -> Reservation {
    let mut memory = task.reservation("leased");
    memory.grow(bytes).unwrap();
    memory.grow(10).unwrap();
    memory.shrink(10);
    memory
}

/// Spark's rules, with a count of how often they are consulted.
#[derive(Debug, Default)]
struct Counted(AtomicUsize);

impl Policy for Counted {
    fn layout(&self, budget: u64) -> Layout {
        Layout::shared(budget, 0)
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        self.0.fetch_add(1, SeqCst);
        Terms::fair(load, claim)
    }
}

#[test]
fn pairs_inside_a_lease_consult_nobody_and_a_revoked_lease_returns() {
    let policy = Arc::new(Counted::default());
    let pool = pool_with(1000, policy.clone());
    let mut memory = leased(&pool.task("a"), 100);
    let mut consultations = |pairs| {
        let before = policy.0.load(SeqCst);
        for _ in 0..pairs {
            memory.grow(10).unwrap();
            memory.shrink(10);
        }
        policy.0.load(SeqCst) - before
    };
    assert_eq!(consultations(100), 0);
    assert_eq!(pool.held(), (100, 0));
    assert!(consultations(2000) > 0);
    assert_eq!(consultations(100), 0);
}

#[test]
fn a_reservation_beside_a_full_cache_leases_what_it_has_released_and_gives_that_up() {
    let policy = Arc::new(Counted::default());
    let pool = pool_with(1000, policy.clone());
    let cache = Shelf::new(&pool, "cache", &[100; 10]);
    let mut memory = pool.holder("sort", 0);
    let mut round = || {
        (0..2).for_each(|_| memory.grow(50).unwrap());
        memory.free();
        policy.0.load(SeqCst)
    };
    let consultations: Vec<_> = (0..40).map(|_| round()).collect();
    assert_eq!(consultations[20], consultations[39]);
    cache.put(100).unwrap();
    assert_eq!(pool.held(), (0, 1000));
}

#[test]
fn a_ramp_renews_its_lease_rarely() {
    let policy = Arc::new(Counted::default());
    let pool = pool_with(1 << 30, policy.clone());
    let mut memory = pool.holder("sort", 0);
    (0..10_000).for_each(|_| memory.grow(4096).unwrap());
    assert!(policy.0.load(SeqCst) < 100);
}

#[test]
fn idle_credit_causes_no_refusal_and_no_eviction() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[100]);
    let task = pool.task("a");
    let _idle = leased(&task, 100);
    let mut rest = task.reservation("rest");
    rest.try_grow(800).unwrap();
    assert_eq!(pool.held(), (900, 100));
    rest.free();

    let _idle_again = leased(&task, 100);
    cache.put(700).unwrap();
    assert_eq!(pool.held(), (200, 800));
}

/// A reservation with 100 bytes of credit, whose owner has worked on since a revocation.
fn working(pool: &Pool) -> Reservation {
    let mut memory = pool.task("worker").reservation("leased");
    (0..40).for_each(|_| work(&mut memory));
    pool.usage();
    (0..2000).for_each(|_| work(&mut memory));
    memory
}

fn work(memory: &mut Reservation) {
    memory.grow(100).unwrap();
    memory.free();
}

fn on_another_thread(call: impl FnOnce() + Send) {
    thread::scope(|scope| scope.spawn(call).join().unwrap());
}

#[test]
fn evictions_on_other_threads_leave_a_working_lease_alone() {
    let policy = Arc::new(Counted::default());
    let pool = pool_with(1000, policy.clone());
    let cache = Shelf::new(&pool, "cache", &[100; 10]);
    let mut memory = working(&pool);
    on_another_thread(|| {
        (0..20).for_each(|_| cache.put(100).unwrap());
        pool.holder("other", 0).grow(200).unwrap();
    });
    let before = policy.0.load(SeqCst);
    (0..100).for_each(|_| work(&mut memory));
    assert_eq!(policy.0.load(SeqCst), before);
    assert_eq!(pool.held(), (0, 700));
}

#[test]
fn a_working_lease_causes_no_eviction_on_its_own_thread() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[100; 10]);
    let _memory = working(&pool);
    cache.put(100).unwrap();
    assert_eq!(pool.held(), (0, 1000));
}

#[test]
fn a_working_lease_causes_no_refusal_and_no_short_grant_on_any_thread() {
    let requests: [fn(&Checked, &Shelf); 4] = [
        |_, cache| assert!(cache.account.charge_if_free(100, Purpose::Block)),
        |_, cache| cache.put(1000).unwrap(),
        |pool, _| pool.holder("other", 0).try_grow(1000).unwrap(),
        |pool, _| assert_eq!(pool.holder("other", 0).acquire(1000).unwrap(), 1000),
    ];
    for request in requests {
        let pool = pool();
        let cache = Shelf::new(&pool, "cache", &[100; 10]);
        let _memory = working(&pool);
        on_another_thread(|| request(&pool, &cache));
    }
}

#[test]
fn a_cache_that_goes_on_inserting_gets_the_credit_of_work_that_has_stopped() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[100; 10]);
    let _memory = working(&pool);
    on_another_thread(|| {
        while cache.account.held() < 1000 {
            cache.put(100).unwrap();
        }
    });
    assert_eq!(pool.held(), (0, 1000));
}

#[test]
fn a_reservation_keeps_what_it_had_to_evict_for_across_a_release() {
    let pool = pool();
    let cache = Shelf::new(&pool, "cache", &[100; 10]);
    let mut memory = leased(&pool.task("worker"), 0);
    // Each insert takes all that is free, so at first every grow evicts.
    let mut round = || {
        work(&mut memory);
        on_another_thread(|| cache.put(100).unwrap());
        cache.account.held()
    };
    let held: Vec<_> = (0..1100).map(|_| round()).collect();
    assert_eq!(held[10], 1000);
    assert!(held[1000..].contains(&900));
}

#[test]
fn bytes_that_were_forced_past_a_limit_are_not_kept_as_credit() {
    let pool = pool_with(1 << 20, unified(0.0));
    let mut memory = pool.task_builder("limited").limit(1000).build().reservation("sort");
    (0..2).for_each(|_| memory.try_grow(500).unwrap());
    memory.force_grow(5000).unwrap();
    memory.free();
    assert_eq!(kind(memory.try_grow(6000)), OverLimit);
}

#[test]
fn a_spared_lease_ends_when_a_sibling_has_evicted_its_way_to_a_cap_that_then_falls() {
    let pool = pool_with(1000, unified(0.0));
    let cache = Shelf::new(&pool, "cache", &[100; 10]);
    let mut memory = working(&pool);
    let mut sibling = memory.task().reservation("sibling");
    on_another_thread(|| sibling.grow(450).unwrap());
    drop(cache);
    let _second = pool.holder("second", 1);
    assert_eq!(kind(memory.try_grow(100)), OverCap);
}

#[test]
fn idle_credit_does_not_make_a_task_active() {
    let pool = pool();
    let _idle = leased(&pool.task("a"), 0);
    let mut idle = leased(&pool.task("b"), 10);
    idle.free();
    assert_eq!(pool.holder("c", 0).acquire(1000).unwrap(), 1000);
}

#[test]
fn a_lease_ends_when_a_new_task_lowers_the_cap() {
    let pool = pool();
    let mut first = leased(&pool.task("first"), 495);
    let _second = pool.holder("second", 1);
    assert_eq!(kind(first.try_grow(10)), OverCap);
}

#[test]
fn a_lease_ends_when_storage_lowers_the_cap() {
    let pool = pool_with(1000, unified(0.5));
    let _other = pool.holder("other", 1);
    let mut memory = leased(&pool.task("a"), 395);
    let _cache = Shelf::new(&pool, "cache", &[200]);
    assert_eq!(kind(memory.try_grow(10)), OverCap);
}

#[test]
fn a_lease_ends_when_a_sibling_takes_the_task_near_a_cap_that_then_falls() {
    let pool = pool();
    let task = pool.task("a");
    let mut small = leased(&task, 10);
    let mut sibling = task.reservation("sibling");
    sibling.grow(485).unwrap();
    let _second = pool.holder("second", 1);
    assert_eq!(kind(small.try_grow(10)), OverCap);
}

#[test]
fn a_lease_respects_limits_debt_and_cancellation() {
    let pool = pool();
    let mut limited = leased(&pool.task_builder("limited").limit(150).build(), 100);
    assert_eq!(kind(limited.try_grow(51)), OverLimit);
    drop(limited);

    let mut memory = leased(&pool.task("a"), 100);
    let mut debtor = pool.holder("debtor", 0);
    debtor.force_grow(901).unwrap();
    assert_eq!(kind(memory.try_grow(1)), Exhausted);
    drop((memory, debtor));

    let task = pool.task("b");
    let mut memory = leased(&task, 100);
    task.cancel();
    assert_eq!(kind(memory.try_grow(1)), Cancelled);
}

#[test]
fn leases_that_are_settled_under_their_owners_never_overspend() {
    const BUDGET: u64 = 4000;
    let pool = pool_with(BUDGET, unified(0.0));
    let (task, used) = (pool.task("shared"), AtomicUsize::new(0));
    thread::scope(|scope| {
        for seed in 0..4 {
            let (task, used) = (&task, &used);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for _ in 0..2000 {
                    let mut memory = task.reservation("churn");
                    for _ in 0..8 {
                        let bytes = if random.u8(..8) == 0 { 2000 } else { random.usize(1..50) };
                        if memory.try_grow(bytes as u64).is_ok() {
                            assert!(used.fetch_add(bytes, SeqCst) + bytes <= BUDGET as usize);
                        }
                    }
                    used.fetch_sub(memory.size() as usize, SeqCst);
                }
            });
        }
    });
}

#[test]
fn async_and_forced_grows_use_the_lease_too() {
    let policy = Arc::new(Counted::default());
    let pool = pool_with(1000, policy.clone());
    let mut memory = leased(&pool.task("a"), 100);
    let before = policy.0.load(SeqCst);
    Call::started(memory.grow_async(5)).ends().unwrap();
    memory.force_grow(5).unwrap();
    assert_eq!((memory.size(), policy.0.load(SeqCst)), (110, before));
}

#[test]
fn a_task_is_not_said_to_hold_its_idle_credit() {
    let pool = pool();
    assert_eq!(leased(&pool.task("a"), 100).task().held(), 100);
}

#[test]
fn a_lease_that_was_never_settled_does_not_keep_its_pool_alive() {
    let policy = Arc::new(Counted::default());
    let pool = Pool::builder(1000).policy(policy.clone()).build().unwrap();
    drop((leased(&pool.task("a"), 100), pool));
    assert_eq!(Arc::strong_count(&policy), 1);
}
