use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use ebbpool::{BoxError, ErrorKind, MIB, Mode, Reservation, Spill, Static};
use futures::executor::block_on;

use crate::support::{Allocation, Heap, Process, STEP, TARGET, eventually};

#[track_caller]
fn assert_near(bytes: u64, fits: u64) {
    assert!((fits - 3 * STEP..=fits).contains(&bytes), "{} MiB for {}", bytes / MIB, fits / MIB);
}

#[test]
fn the_budget_follows_unreported_memory_both_ways_with_no_call_at_all() {
    let process = Process::new();
    let cache = process.full_cache();
    let leak = process.heap.allocate(150 * MIB);
    eventually(|| process.heap.resident() <= TARGET);
    assert!(process.budget() <= TARGET - 150 * MIB && cache.len() > 60, "{}", cache.len());
    drop(leak);
    eventually(|| process.budget() >= TARGET - 3 * STEP);
}

#[test]
fn the_allocators_free_pages_go_before_any_block() {
    let process = Process::new();
    let cache = process.full_cache();
    // In pieces, so that the monitor never sees much in use.
    for _ in 0..100 {
        drop(process.heap.allocate(MIB));
        eventually(|| process.heap.resident() <= TARGET - 4 * STEP);
    }
    assert_eq!(cache.len(), 200);
}

#[test]
fn evicted_blocks_are_not_taken_for_more_unreported_memory() {
    let process = Process::new();
    let _cache = process.full_cache();
    let _leak = process.leak(100 * MIB);
    assert_near(process.manager.usage().storage, TARGET - 100 * MIB);
    assert_near(process.heap.resident(), TARGET);
}

struct Rows(Option<Allocation>);

impl Spill for Rows {
    fn spill(&mut self, memory: &mut Reservation, _: u64) -> Result<(), BoxError> {
        self.0 = None;
        memory.free();
        Ok(())
    }
}

#[test]
fn an_idle_operator_is_spilled_once_the_cache_has_gone() {
    let process = Process::new();
    let cache = process.full_cache();
    let task = process.manager.task("query");
    let mut sort = task.spillable("sort", Rows(None));
    let mut rows = sort.grow(100 * MIB).unwrap();
    process.refresh();
    rows.0 = Some(process.heap.allocate(100 * MIB));
    drop(rows);

    let _first = process.leak(100 * MIB);
    assert!(task.held() == 100 * MIB && cache.len() < 25);
    let _second = process.leak(30 * MIB);
    eventually(|| task.held() == 0 && process.heap.resident() < 140 * MIB);
    assert!(cache.is_empty() && task.check().is_ok());
}

#[test]
fn caches_yield_to_the_debt_of_another_pool_or_region() {
    for mode in [Mode::OffHeap, Mode::Heap] {
        let heap = Heap::default();
        let builder = match mode {
            Mode::OffHeap => heap.builder().off_heap(100 * MIB),
            Mode::Heap => heap.builder().policy(Static::new(1, 1, 0)),
        };
        let process = Process { manager: builder.build().unwrap(), heap };
        let _cache = process.full_cache();
        let task = process.manager.pool(mode).task("honest");
        let mut join = task.reservation("join");
        join.grow(95 * MIB).unwrap();
        let _memory = [process.leak(95 * MIB), process.leak(115 * MIB)];
        assert_near(process.heap.resident(), TARGET);
        task.check().unwrap();
    }
}

#[test]
fn new_work_waits_for_a_burst_to_pass_even_if_it_is_larger_than_the_budget_meanwhile() {
    let process = Process::new();
    let leak = process.leak(180 * MIB);
    let mut join = process.manager.task("query").reservation("join");
    let refusal = join.try_grow(100 * MIB).unwrap_err().to_string();
    assert!(refusal.contains("limit of 256.0 MiB, unreported memory takes 180.0 MiB"), "{refusal}");

    let mut grow = pin!(join.grow_async(100 * MIB));
    assert!(grow.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    drop(leak);
    block_on(grow).unwrap();
}

#[test]
fn such_a_wait_ends_at_the_deadline_or_a_cancellation_and_a_hopeless_one_never_starts() {
    let heap = Heap::default();
    let manager = heap.builder().deadline(Duration::from_millis(1)).build().unwrap();
    let process = Process { heap, manager };
    let _leak = process.leak(180 * MIB);
    let mut join = process.manager.task("query").reservation("join");
    assert_eq!(join.grow(100 * MIB).unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(join.grow(TARGET + 1).unwrap_err().kind(), ErrorKind::OverBudget);

    let process = Process::new();
    let _leak = process.leak(180 * MIB);
    let task = process.manager.task("query");
    let mut join = task.reservation("join");
    let mut grow = pin!(join.grow_async(100 * MIB));
    assert!(grow.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    task.cancel();
    assert_eq!(block_on(grow).unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn a_reservation_that_is_untouched_does_not_raise_the_budget() {
    let process = Process::new();
    let _leak = process.leak(100 * MIB);
    let mut join = process.manager.task("query").reservation("join");
    join.grow(110 * MIB).unwrap();
    process.refresh();
    assert_near(process.budget(), TARGET - 100 * MIB);
}

#[test]
fn extra_headroom_comes_out_of_the_cache_and_never_out_of_what_tasks_hold() {
    let process = Process::new();
    let _cache = process.full_cache();
    let (task, monitor) = (process.manager.task("query"), process.manager.monitor().unwrap());
    let mut headroom = monitor.extra_headroom(&task);
    headroom.try_resize(120 * MIB).unwrap();
    eventually(|| !monitor.should_pause());
    assert!(process.heap.resident() + 120 * MIB <= TARGET + 16 * MIB);

    process.refresh();
    let mut join = task.reservation("join");
    join.grow(80 * MIB).unwrap();
    let error = headroom.try_resize(150 * MIB).unwrap_err();
    assert_eq!((error.kind(), headroom.size()), (ErrorKind::OverProcessLimit, 120 * MIB));
    assert!(error.to_string().contains("might have taken another 150.0 MiB"), "{error}");

    drop((headroom, join));
    process.refresh();
    assert_near(process.budget(), TARGET);
}

#[test]
fn the_limit_holds_while_only_a_cache_is_left_of_the_manager() {
    let process = Process::new();
    let (cache, heap) = (process.full_cache(), process.heap.clone());
    drop(process);
    let _leak = heap.allocate(150 * MIB);
    eventually(|| cache.len() < 75);
}

#[test]
fn a_hook_that_panics_does_not_end_the_monitor() {
    let heap = Heap::default();
    let manager = heap.builder().purge_hook(|| panic!("no purge")).build().unwrap();
    let _leak = heap.allocate(150 * MIB);
    eventually(|| manager.usage().budget <= TARGET - 150 * MIB);
}
