//! Making `Spillable` operators give memory back.

use std::error::Error as _;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use ebbpool_policy::Elastic;
use ebbpool_pool::ErrorKind::{Exhausted, OverCap, SpillFailed, Timeout, WouldBlock};
use ebbpool_pool::{Pool, Spillable};

use crate::support::{
    Call, Checked, Operator, Shelf, holding, impatient, kind, operator, pool, pool_with, sorter,
    unified,
};

#[test]
fn an_idle_sorter_yields_to_fixed_work_of_any_task() {
    let pool = pool();
    let task = pool.task("query");
    for asker in [task.clone(), pool.task("other")] {
        let mut sort = sorter(&task, "sort", 1000);
        let mut fixed = asker.reservation("fixed");
        fixed.grow(50).unwrap();
        assert_eq!((sort.lock().unwrap().spills, pool.held()), (1, (50, 0)));
    }
}

#[test]
fn only_grow_makes_others_spill_at_first() {
    let pool = pool();
    let sort = sorter(&pool.task("query"), "sort", 1000);
    let mut other = pool.holder("other", 0);
    assert_eq!(kind(other.try_grow(50)), Exhausted);
    assert_eq!(kind(other.try_acquire(50)), WouldBlock);
    drop(Call::waiting(other.acquire_async(50)));
    assert_eq!(sort.size(), 1000);
}

#[test]
fn a_task_already_above_its_cap_spills_nothing_in_vain() {
    let pool = pool();
    let task = pool.task("query");
    let (sort, mut join) = (sorter(&task, "sort", 200), holding(&task, "join", 450));
    let _newcomer = pool.holder("other", 1);
    assert_eq!(kind(join.grow(100)), OverCap);
    assert_eq!(sort.size(), 200);
}

#[test]
fn a_deadline_of_zero_allows_spills_but_no_wait() {
    let pool = pool();
    let task = pool.task("query");
    let _sorts: Vec<_> = (0..500).map(|_| sorter(&task, "sort", 1)).collect();
    let _fixed = pool.holder("other", 500);
    let mut join = task.reservation("join");
    join.within(Duration::ZERO).grow(500).unwrap();
    assert_eq!(kind(pool.holder("late", 0).within(Duration::ZERO).grow(1)), Timeout);
}

#[test]
fn eviction_comes_before_spilling() {
    let pool = pool();
    let _cache = Shelf::new(&pool, "cache", &[100]);
    let sort = sorter(&pool.task("query"), "sort", 900);
    let mut other = pool.holder("other", 0);
    other.grow(100).unwrap();
    assert_eq!((sort.size(), pool.held()), (900, (1000, 0)));
}

#[test]
fn the_smallest_consumer_that_covers_the_need_spills_or_else_the_largest() {
    for (bytes, left) in
        [(150, [100, 0, 300, 400]), (200, [100, 0, 300, 400]), (500, [0, 200, 300, 0])]
    {
        let pool = pool();
        let task = pool.task("query");
        let sorts = [100, 200, 300, 400].map(|size| sorter(&task, "sort", size));
        task.reservation("join").grow(bytes).unwrap();
        assert_eq!(sorts.each_ref().map(|sort| sort.size()), left);
    }
}

#[test]
fn the_order_is_its_own_task_then_tasks_above_their_share_then_itself() {
    let pool = pool();
    let (big, ours) = (sorter(&pool.task("big"), "big", 600), pool.task("ours"));
    let modest = sorter(&pool.task("modest"), "modest", 200);
    let (sibling, mut own) = (sorter(&ours, "sibling", 100), sorter(&ours, "own", 100));
    let mut grow = |bytes| {
        drop(own.grow(bytes).unwrap());
        [sibling.size(), big.size(), modest.size(), own.size()]
    };
    assert_eq!(grow(100), [0, 600, 200, 200]);
    assert_eq!(grow(100), [0, 0, 200, 300]);
    assert_eq!(grow(300), [0, 0, 200, 300]);
}

#[test]
fn a_task_within_its_share_is_left_alone_at_first() {
    let pool = pool();
    let _fixed = pool.holder("fixed", 800);
    let sort = sorter(&pool.task("modest"), "sort", 200);
    drop(Call::waiting(pool.holder("late", 0).grow_async(100)));
    assert_eq!(sort.size(), 200);
}

#[test]
fn nothing_spills_for_a_request_that_would_still_be_over_its_cap() {
    let pool = pool();
    let _other = pool.holder("other", 1);
    let task = pool.task("query");
    let (sort, mut join) = (sorter(&task, "sort", 200), holding(&task, "join", 200));
    assert_eq!((kind(join.grow(301)), sort.size()), (OverCap, 200));
    join.grow(300).unwrap();
    assert_eq!(sort.size(), 0);
}

#[test]
fn spilling_goes_on_until_the_request_fits() {
    let pool = pool();
    let asked = Arc::new(Mutex::new(Vec::new()));
    let record = asked.clone();
    let _sort = operator(&pool.task("query"), "sort", 1000, move |memory, wanted| {
        record.lock().unwrap().push(wanted);
        memory.shrink(100);
        Ok(())
    });
    pool.holder("other", 0).grow(250).unwrap();
    assert_eq!(*asked.lock().unwrap(), [250, 150, 50]);
}

#[test]
fn what_a_spill_freed_is_measured_not_trusted() {
    for z_goes in [true, false] {
        let pool = pool();
        let task = pool.task("query");
        let mut z = holding(&task, "z", 400);
        let mut x = operator(&task, "x", 600, move |_, _| {
            z.shrink(if z_goes { 400 } else { 0 });
            Ok(())
        });
        let result = task.reservation("y").grow(300).map_err(|error| error.kind());
        assert_eq!(result, if z_goes { Ok(()) } else { Err(OverCap) });
        assert_eq!(x.lock().unwrap().spills, 1);
    }
}

#[test]
fn a_failed_spill_is_passed_over_and_reported_to_its_owner_once() {
    let pool = pool();
    let task = pool.task("query");
    let mut broken = operator(&task, "broken", 400, |_, _| Err("the disk is full".into()));
    let _sound = sorter(&task, "sound", 600);
    task.reservation("join").grow(300).unwrap();
    let error = broken.lock().unwrap_err();
    assert_eq!(error.kind(), SpillFailed);
    assert_eq!(error.to_string(), r#""broken" could not spill: the disk is full"#);
    assert_eq!(error.source().unwrap().to_string(), "the disk is full");
    assert_eq!(broken.lock().unwrap().spills, 1);
}

#[test]
fn a_spill_that_panics_fails_its_owner_for_good_and_nobody_else() {
    let pool = pool();
    let task = pool.task("query");
    let mut broken = operator(&task, "broken", 400, |_, wanted| panic!("torn at {wanted}"));
    let _sound = sorter(&task, "sound", 600);
    task.reservation("join").grow(300).unwrap();
    assert!(broken.lock().unwrap_err().to_string().contains("torn at 300"));
    assert_eq!(kind(broken.grow(1)), SpillFailed);
    assert_eq!(broken.into_inner().map(drop).unwrap_err().kind(), SpillFailed);
}

#[test]
fn an_operator_hears_at_once_that_its_own_spill_failed() {
    let pool = pool();
    let _fixed = pool.holder("fixed", 700);
    let mut sort = operator(&pool.task("query"), "sort", 300, |_, _| Err("no disk".into()));
    assert_eq!(kind(sort.grow(100)), SpillFailed);
    assert_eq!(kind(futures::executor::block_on(sort.grow_async(100))), SpillFailed);
}

#[test]
fn two_threads_that_each_lock_an_operator_and_grow_both_finish() {
    for _ in 0..50 {
        let pool = pool();
        let (task, barrier) = (pool.task("query"), Barrier::new(2));
        thread::scope(|scope| {
            for mut sort in [sorter(&task, "x", 450), sorter(&task, "y", 450)] {
                let barrier = &barrier;
                scope.spawn(move || {
                    sort.set_deadline(Duration::MAX);
                    let mut guard = sort.lock().unwrap();
                    barrier.wait();
                    guard.grow(400).unwrap();
                });
            }
        });
    }
}

#[test]
fn a_busy_operator_spills_when_it_is_unlocked_or_next_grows() {
    let pool = pool();
    let mut other = pool.holder("other", 0);
    for unlocks in [true, false] {
        let mut sort = sorter(&pool.task("query"), "sort", 1000);
        let mut guard = sort.lock().unwrap();
        let call = Call::waiting(other.grow_async(100));
        if unlocks {
            drop(guard);
            call.ends().unwrap();
        } else {
            guard.grow(1).unwrap();
            assert_eq!(guard.spills, 1);
            call.ends().unwrap();
        }
        other.free();
    }
}

#[test]
fn an_owner_that_relocks_first_serves_the_request() {
    let pool = pool();
    let mut sort = sorter(&pool.task("query"), "sort", 1000);
    let (guard, mut other) = (sort.lock().unwrap(), pool.holder("other", 0));
    let call = Call::waiting(other.grow_async(100));
    drop(guard);
    let guard = sort.lock().unwrap();
    assert_eq!(guard.spills, 1);
    call.ends().unwrap();
}

#[test]
fn a_thread_never_waits_for_an_operator_that_it_has_locked() {
    let pool = pool();
    let task = pool.task("query");
    let mut sort = sorter(&task, "sort", 1000);
    let _guard = sort.lock().unwrap();
    assert_eq!(kind(task.reservation("join").grow(1)), OverCap);
}

#[test]
fn a_slow_spill_is_entered_once_and_its_bytes_go_to_whoever_caused_it() {
    let pool = pool();
    let barrier = Arc::new(Barrier::new(2));
    let inside = barrier.clone();
    let mut sort = operator(&pool.task("query"), "sort", 1000, move |memory, wanted| {
        inside.wait();
        inside.wait();
        memory.shrink(wanted);
        Ok(())
    });
    let [mut older, mut cause, mut late] = ["older", "cause", "late"].map(|n| pool.holder(n, 0));
    let mut older = Call::waiting(older.acquire_async(100));
    thread::scope(|scope| {
        let cause = scope.spawn(|| cause.grow(100));
        barrier.wait();
        assert_eq!(kind(late.within(Duration::from_millis(1)).grow(100)), Timeout);
        barrier.wait();
        cause.join().unwrap().unwrap();
    });
    older.still_waits();
    assert_eq!(sort.lock().unwrap().spills, 1);
}

#[test]
fn an_operator_that_is_dropped_during_a_spill_is_freed_after_it() {
    let pool = pool();
    let barrier = Arc::new(Barrier::new(2));
    let inside = barrier.clone();
    let sort = operator(&pool.task("query"), "sort", 1000, move |_, _| {
        inside.wait();
        inside.wait();
        Ok(())
    });
    thread::scope(|scope| {
        let other = scope.spawn(|| pool.holder("other", 0).grow(100));
        barrier.wait();
        drop(sort);
        assert_eq!(pool.held(), (1000, 0));
        barrier.wait();
        other.join().unwrap().unwrap();
    });
}

#[test]
fn state_that_has_been_taken_back_is_not_spilled() {
    let pool = pool();
    let (state, mut memory) = sorter(&pool.task("query"), "sort", 1000).into_inner().unwrap();
    let mut other = pool.holder("other", 0);
    let call = Call::waiting(other.grow_async(100));
    assert_eq!((state.spills, memory.size()), (0, 1000));
    memory.shrink(100);
    call.ends().unwrap();
}

#[test]
fn a_waiter_hears_of_memory_that_becomes_spillable_later() {
    let pool = pool();
    let mut join = pool.holder("join", 1000);
    let [mut old, mut young] = ["old", "young"].map(|name| pool.holder(name, 0));
    let _never_spills = Call::waiting(old.acquire_async(100));
    let mut call = Call::waiting(young.grow_async(100));
    let mut requests = join.spill_requests();
    call.still_waits();
    assert!(requests.poll().is_some());
}

#[test]
fn the_largest_task_is_found_however_tasks_have_grown_and_shrunk_since_the_last_search() {
    let pool = pool_with(100_000, Elastic::default().with_headroom(0.0).unwrap());
    let mut sorts: Vec<_> = (0..40).map(|_| sorter(&pool.task("query"), "sort", 0)).collect();
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..200 {
        let mut sizes: Vec<u64> = (1..40).map(|size| size * 50).chain([20_000]).collect();
        random.shuffle(&mut sizes);
        for (sort, &size) in sorts.iter_mut().zip(&sizes) {
            sort.lock().unwrap().parts().1.free();
            sort.lock().unwrap().try_grow(size).unwrap();
        }
        pool.holder("join", 0).grow(pool.usage().free + 1).unwrap();
        sizes.iter_mut().for_each(|size| *size %= 20_000);
        assert!(sorts.iter().map(|sort| sort.size()).eq(sizes), "round {round}");
    }
}

#[test]
fn a_search_gets_past_any_number_of_consumers_that_free_nothing() {
    let pool = pool_with(1000, Elastic::default().with_headroom(0.0).unwrap());
    let barren = |_| operator(&pool.task("barren"), "barren", 24, |_, _| Ok(()));
    let _barren: Vec<_> = (0..39).map(barren).collect();
    let _sort = sorter(&pool.task("query"), "sort", 23);
    let _small = [(); 20].map(|()| pool.holder("small", 2));
    pool.holder("join", 0).grow(10).unwrap();
}

#[test]
fn a_request_that_no_spill_could_bring_within_its_cap_lowers_no_other_cap() {
    let pool = pool();
    let _hog = pool.holder("hog", 1000);
    let _spillable = sorter(&pool.task("idle"), "sort", 0);
    let mut memory = pool.holder("waiting", 0);
    let call = Call::waiting(memory.grow_async(500));
    assert_eq!(kind(pool.holder("greedy", 0).grow(900)), OverCap);
    assert!(!call.is_woken());
}

#[test]
fn an_operator_with_little_time_spills_itself_rather_than_wait_for_a_busy_one() {
    let pool = pool();
    let task = pool.task("query");
    let (mut busy, mut hurried) = (sorter(&task, "busy", 600), sorter(&task, "hurried", 400));
    let _guard = futures::executor::block_on(busy.lock_async()).unwrap();
    for (deadline, spills) in [(Duration::ZERO, 1), (Duration::from_millis(40), 2)] {
        hurried.set_deadline(deadline);
        assert_eq!(hurried.grow(400).unwrap().spills, spills);
    }
}

#[test]
fn a_thread_waits_for_an_operator_that_another_thread_has_locked() {
    let pool = pool();
    let task = pool.task("query");
    let mut sort = sorter(&task, "sort", 1000);
    let guard = sort.lock().unwrap();
    thread::scope(|scope| {
        let join = scope.spawn(|| task.reservation("join").grow(1));
        while pool.waiters() == 0 && !join.is_finished() {
            thread::yield_now();
        }
        drop(guard);
        join.join().unwrap().unwrap();
    });
}

#[test]
fn an_operator_may_spill_itself_to_take_the_whole_budget() {
    let pool = pool();
    let mut sort = sorter(&pool.task("query"), "sort", 100);
    drop(sort.grow(1000).unwrap());
    assert_eq!(sort.size(), 1000);
}

#[test]
fn a_guard_gives_bytes_back_and_an_operator_has_a_deadline_of_its_own() {
    let pool = pool();
    let mut sort = sorter(&pool.task("query"), "sort", 100);
    sort.lock().unwrap().shrink(100);
    assert_eq!(pool.held(), (0, 0));

    let _hog = pool.holder("hog", 1000);
    sort.set_deadline(Duration::ZERO);
    assert_eq!(kind(Call::started(async { sort.grow_async(1).await.map(drop) }).ends()), Timeout);
}

#[test]
fn bytes_granted_to_an_operator_whose_spill_failed_meanwhile_go_back() {
    let pool = pool_with(1000, Elastic::default());
    let (hog, task) = (pool.holder("hog", 950), pool.task("query"));
    let mut sort = operator(&task, "sort", 50, |_, _| Err("the disk is full".into()));
    let call = Call::waiting(async { sort.grow_async(100).await.map(drop) });
    assert_eq!(kind(task.reservation("join").within(Duration::ZERO).grow(1)), Timeout);
    drop(hog);
    assert_eq!(kind(call.ends()), SpillFailed);
    assert_eq!(pool.held(), (50, 0));
}

#[test]
fn a_request_that_has_waited_spills_an_idle_operator_whatever_its_share() {
    // With the real patience and with none.
    for pool in [Checked(Pool::new(1000).unwrap()), impatient(unified(0.0))] {
        let _fixed = pool.holder("fixed", 800);
        let _grown =
            (sorter(&pool.task("modest"), "sort", 200), pool.holder("a", 0).grow(100).unwrap());
        let _acquired = sorter(&pool.task("modest"), "sort", 200);
        assert_eq!(pool.holder("b", 0).acquire(100).unwrap(), 100);
    }
}

#[test]
fn a_request_spills_an_idle_operator_rather_than_time_out() {
    let pool = pool();
    let (_fixed, _sort) = (pool.holder("fixed", 800), sorter(&pool.task("modest"), "sort", 200));
    pool.holder("late", 0).within(Duration::from_millis(1)).grow(100).unwrap();
}

#[test]
fn a_waiter_behind_a_future_that_is_not_polled_hears_of_memory_that_becomes_spillable() {
    let pool = impatient(Elastic::default());
    let (_fixed, mut join) = (pool.holder("fixed", 800), pool.holder("join", 200));
    let [mut parked, mut live] = ["parked", "live"].map(|name| pool.holder(name, 0));
    let _parked = Call::waiting(parked.grow_async(100));
    let mut live = Call::waiting(live.grow_async(100));
    let mut requests = join.spill_requests();
    live.still_waits();
    let request = requests.poll().unwrap();
    join.shrink(request.bytes());
    drop(request);
    live.ends().unwrap();
}

#[test]
fn locking_has_a_deadline_and_a_failed_unwrapping_hands_the_operator_back() {
    let pool = pool();
    let barrier = Arc::new(Barrier::new(2));
    let inside = barrier.clone();
    let mut sort = operator(&pool.task("query"), "sort", 1000, move |memory, _| {
        (0..2).for_each(|_| _ = inside.wait());
        memory.shrink(100);
        Err("the disk is full".into())
    });
    sort.set_deadline(Duration::from_millis(1));
    let mut sort = thread::scope(|scope| {
        scope.spawn(|| pool.holder("other", 0).grow(100).unwrap());
        barrier.wait();
        assert_eq!([kind(sort.lock()), kind(sort.grow(1))], [Timeout; 2]);
        assert_eq!(kind(futures::executor::block_on(sort.lock_async())), Timeout);
        let mut error = sort.into_inner().map(drop).unwrap_err();
        assert!(error.to_string().contains("its spill was still under way"), "{error}");
        barrier.wait();
        Spillable::<Operator>::from_error(&mut error).unwrap()
    });
    sort.set_deadline(Duration::MAX);
    let mut error = sort.into_inner().map(drop).unwrap_err();
    assert_eq!(error.kind(), SpillFailed);
    let (state, memory) =
        Spillable::<Operator>::from_error(&mut error).unwrap().into_inner().unwrap();
    assert_eq!((state.spills, memory.size()), (1, 900));
}

#[test]
fn the_best_fit_is_found_however_operators_have_changed_since_the_last_search() {
    let pool = pool_with(100_000, unified(0.0));
    let task = pool.task("query");
    let mut sorts: Vec<_> = (0..40).map(|_| sorter(&task, "sort", 0)).collect();
    let mut random = fastrand::Rng::with_seed(5);
    for round in 0..200 {
        for _ in 0..3 {
            let mut guard = sorts[random.usize(..40)].lock().unwrap();
            guard.parts().1.free();
            guard.try_grow(random.u64(1..2000)).unwrap();
        }
        let mut sizes: Vec<_> = sorts.iter().map(|sort| sort.size()).collect();
        let short = random.u64(1..=*sizes.iter().max().unwrap());
        task.reservation("join").grow(pool.usage().free + short).unwrap();
        *sizes.iter_mut().filter(|size| **size >= short).min().unwrap() = 0;
        assert!(sorts.iter().map(|sort| sort.size()).eq(sizes), "round {round}");
    }
}
