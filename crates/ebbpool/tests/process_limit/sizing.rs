use ebbpool::{GIB, MIB, ManagerBuilder, MemoryManager, SettingsErrorKind};

use crate::support::{Heap, LIMIT, Process, STEP, TARGET};

/// The most that the heap pool may have, and the process's limit.
fn sizes(builder: ManagerBuilder) -> (u64, Option<u64>) {
    let plan = builder.plan().unwrap();
    (plan.heap.budget.bytes, plan.process_limit.map(|limit| limit.bytes))
}

#[test]
fn the_budget_follows_from_the_limit_unless_something_else_bounds_it() {
    let limited = || MemoryManager::builder().process_limit(GIB);
    assert_eq!(sizes(limited()), (896 * MIB, Some(GIB)));
    assert_eq!(sizes(limited().headroom(24 * MIB).off_heap(100 * MIB)).0, 900 * MIB);
    assert_eq!(sizes(limited().budget(MIB)), (MIB, Some(GIB)));
    assert_eq!(sizes(limited().reserved_memory(0).memory_fraction(0.5)), (GIB / 2, Some(GIB)));
    assert_eq!(sizes(MemoryManager::builder().process_limit(60 * MIB)).0, 50 * MIB);
}

#[test]
#[cfg(feature = "system-memory")]
fn a_size_from_the_machine_is_a_limit_and_a_size_that_is_given_is_not() {
    let plan = MemoryManager::builder().plan().unwrap();
    assert_eq!(plan.process_limit, Some(plan.system));
    assert!(MemoryManager::builder().build().unwrap().monitor().is_some());
    assert_eq!(sizes(MemoryManager::builder().system_memory(GIB)).1, None);
    assert!(MemoryManager::new(GIB).unwrap().snapshot().process.is_none());
}

#[test]
fn a_limit_that_leaves_no_budget_is_refused_with_the_figures() {
    let heap = Heap::default();
    let held = heap.allocate(TARGET);
    let error = heap.builder().build().unwrap_err();
    assert_eq!(error.kind(), SettingsErrorKind::SystemMemory);
    assert!(error.to_string().contains("uses 224.0 MiB already"), "{error}");
    drop(held);
    heap.builder().build().unwrap();

    for builder in [heap.builder().headroom(LIMIT), heap.builder().process_limit(0)] {
        assert!(builder.build().unwrap_err().to_string().contains("raise the limit"));
    }
    heap.builder().process_limit(u64::MAX).build().unwrap();
}

#[test]
fn a_resize_sets_an_upper_bound_that_the_monitor_keeps_to() {
    let process = Process::new();
    process.manager.resize(50 * MIB).unwrap();
    let _leak = process.leak(100 * MIB);
    assert_eq!(process.budget(), 50 * MIB);
    process.manager.resize(GIB).unwrap();
    assert_eq!(process.budget(), TARGET - 100 * MIB - STEP);
}

#[test]
fn the_off_heap_pool_keeps_its_size_until_the_heap_has_no_more() {
    let heap = Heap::default();
    let manager = heap.builder().off_heap(40 * MIB).build().unwrap();
    let process = Process { heap, manager };
    let budgets =
        || [process.budget(), process.manager.off_heap().usage().budget].map(|it| it / MIB);
    let _first = process.leak(100 * MIB);
    assert_eq!(budgets(), [82, 40]);
    let _second = process.leak(62 * MIB);
    assert_eq!(budgets(), [30, 30]);
}
