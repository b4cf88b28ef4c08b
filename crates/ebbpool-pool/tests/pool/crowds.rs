//! Many waiters or operators at once. The work is counted in calls to the policy, which every look
//! at a waiter or a victim makes, and has to grow no faster than the crowd does.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ebbpool_policy::{Claim, Elastic, Layout, Load, Policy, Terms};
use ebbpool_pool::ErrorKind::{Cancelled, Deadlock, Timeout};
use ebbpool_pool::{Error, Reservation, Task};
use futures::executor::block_on;

use crate::support::{Call, Checked, holding, kind, pool_with, sorter};

const CROWD: u64 = 3000;
const BUDGET: u64 = 1 << 30;
/// Looking at everybody for each member of the crowd would cost `CROWD / 2` or more.
const CALLS_FOR_EACH: u64 = 600;

#[derive(Debug, Default)]
struct Counted(Elastic, AtomicU64);

impl Policy for Counted {
    fn layout(&self, budget: u64) -> Layout {
        self.0.layout(budget)
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        // The timer catches up on scans in proportion to time, which a test cannot bound.
        if std::thread::current().name() != Some("ebbpool-timer") {
            self.1.fetch_add(1, Relaxed);
        }
        self.0.terms(load, claim)
    }
}

fn in_linear_work(test: impl FnOnce(&Checked)) {
    let policy = Arc::new(Counted::default());
    test(&pool_with(BUDGET, policy.clone()));
    let calls = policy.1.load(Relaxed) / CROWD;
    assert!(calls <= CALLS_FOR_EACH, "{calls} calls for each");
}

fn request(task: &Task, bytes: u64) -> impl Future<Output = Result<Reservation, Error>> + use<> {
    let mut memory = task.reservation("waiter");
    async move { memory.grow_async(bytes).await.map(|()| memory) }
}

#[test]
fn a_crowd_is_cancelled_youngest_first() {
    in_linear_work(|pool| {
        let _hog = pool.holder("hog", BUDGET);
        let tasks: Vec<_> = (0..CROWD).map(|_| pool.task("query")).collect();
        let calls: Vec<_> = tasks.iter().map(|task| Call::waiting(request(task, 1))).collect();
        tasks.iter().rev().for_each(Task::cancel);
        calls.into_iter().for_each(|call| assert_eq!(kind(call.ends()), Cancelled));
    });
}

#[test]
fn a_crowd_hides_neither_a_deadlock_nor_a_holder_that_fits() {
    in_linear_work(|pool| {
        let [mut old, mut young] = [(); 2].map(|()| pool.holder("query", BUDGET / 2 - 10));
        let (mut running, mut small) = (pool.holder("running", 19), pool.holder("small", 1));
        let _old = Call::waiting(old.grow_async(100));
        let _crowd: Vec<_> =
            (0..CROWD).map(|_| Call::waiting(request(&pool.task("new"), 1))).collect();
        assert_eq!(kind(block_on(young.grow_async(100))), Deadlock);

        let mut small = Box::pin(small.grow_async(5));
        assert!(futures::FutureExt::now_or_never(&mut small).is_none());
        running.shrink(5);
        block_on(small).unwrap();
    });
}

#[test]
fn a_crowd_in_one_task_is_served_in_order_by_a_trickle_or_all_at_once() {
    for step in [1, CROWD] {
        in_linear_work(|pool| {
            let (mut hog, task) = (pool.holder("hog", BUDGET - 1), pool.task("query"));
            let _held = holding(&task, "join", 1);
            let calls: Vec<_> = (0..CROWD).map(|_| Call::waiting(request(&task, 1))).collect();
            let serve = |(number, mut call): (u64, Call<'_, Result<_, _>>)| {
                hog.shrink(if number % step == 0 { step } else { 0 });
                // The timer's thread may be the one that wakes it.
                std::iter::repeat_with(|| call.run()).flatten().next().unwrap().unwrap()
            };
            let _granted: Vec<_> = (0..).zip(calls).map(serve).collect();
            assert_eq!(task.held(), CROWD + 1);
        });
    }
}

#[test]
fn a_crowd_times_out_and_each_error_names_the_holder() {
    in_linear_work(|pool| {
        let _hog = pool.holder("hog", BUDGET);
        let mut crowd: Vec<_> = (0..CROWD).map(|_| pool.holder("query", 0)).collect();
        for memory in &mut crowd {
            let error = memory.within(Duration::ZERO).grow(1).unwrap_err();
            assert_eq!((error.kind(), &*error.holders()[0].name), (Timeout, "hog"));
        }
    });
}

#[test]
fn a_crowd_of_tasks_is_spilled_one_by_one() {
    in_linear_work(|pool| {
        let sorts: Vec<_> = (0..CROWD).map(|_| sorter(&pool.task("query"), "sort", 10)).collect();
        pool.holder("join", 0).within(Duration::ZERO).grow(BUDGET).unwrap();
        assert!(sorts.iter().all(|sort| sort.size() == 0));
    });
}
