//! The manager hands its settings on to both pools, and its short names reach the heap.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ebbpool::{
    BoxError, CacheError, Clock, Disk, ErrorKind, Lru, MAX_BUDGET, MIB, MemoryManager, Mode,
    RawBytes, Reservation, Settings, Static,
};
use futures::executor::block_on;

#[test]
fn work_and_a_cache_share_one_budget() -> Result<(), BoxError> {
    fn shareable<T: Clone + Send + Sync>(_: &T) {}

    let manager = MemoryManager::new(512 * MIB)?;
    let cache = manager.cache::<u64, Vec<u8>>(Lru::default());
    cache.insert(1, vec![0; 4096])?;
    let first = manager.usage().storage;
    cache.insert_weighted(2, Vec::new(), 4096)?;
    assert!(first > 4096 && manager.usage().storage == first + 4096);
    assert_eq!(cache.get(&1).map(|block| block.len()), Some(4096));
    cache.remove(&2);

    let task = manager.task("query 7");
    shareable(&(manager.clone(), cache.clone(), task.clone()));
    let mut sort: Reservation = task.reservation("sort");
    drop(task);
    assert_eq!(sort.acquire(64 * MIB)?, 64 * MIB);
    sort.try_grow(MIB)?;
    sort.grow(MIB)?;
    block_on(sort.grow_async(MIB))?;
    sort.shrink(MIB);
    let usage = manager.clone().usage();
    assert_eq!((usage.execution, usage.storage), (66 * MIB, first));
    assert_eq!(manager.snapshot().tasks[0].name, "query 7");
    Ok(())
}

#[test]
fn new_takes_any_budget_exactly_and_protects_half() {
    for budget in [0, 1, 1000, 64 << 40, MAX_BUDGET] {
        let manager = MemoryManager::new(budget).unwrap();
        // Fractions are taken in `f64`, as Spark's are, which rounds the largest budgets.
        assert_eq!(manager.heap().layout().protected, (budget as f64 / 2.0) as u64);
        let mut all = manager.task("task").reservation("all");
        assert!(all.try_grow(budget).is_ok() && all.try_grow(1).is_err());
    }
    assert_eq!(MemoryManager::new(MAX_BUDGET - 1).unwrap().usage().budget, MAX_BUDGET - 1);
    assert!(MemoryManager::new(u64::MAX).unwrap_err().to_string().contains("MAX_BUDGET"));
}

#[test]
fn each_pool_has_its_own_budget() {
    let manager = MemoryManager::builder().budget(1000).off_heap(300).build().unwrap();
    let mut pages = manager.off_heap().task("task").reservation("pages");
    assert_eq!((pages.acquire(1000).unwrap(), pages.mode()), (300, Mode::OffHeap));
    assert_eq!(manager.usage().free, 1000);

    manager.resize(2000).unwrap();
    let budgets = [Mode::Heap, Mode::OffHeap].map(|mode| manager.pool(mode).usage().budget);
    assert_eq!(budgets, [2000, 300]);
}

#[test]
fn the_policy_the_deadline_and_the_hook_reach_both_pools() {
    let jobs = Arc::new(AtomicUsize::new(0));
    let counted = jobs.clone();
    let manager = MemoryManager::builder()
        .budget(1000)
        .off_heap(1000)
        .policy(Static::new(4, 6, 0))
        .deadline(Duration::ZERO)
        .blocking_hook(move |job| {
            counted.fetch_add(1, Relaxed);
            job();
        })
        .build()
        .unwrap();

    for pool in [manager.heap(), manager.off_heap()] {
        let mut first = pool.task("first").reservation("all");
        assert_eq!(first.acquire(1000).unwrap(), 400);
        let late = pool.task("second").reservation("some").grow(100).unwrap_err();
        assert_eq!(late.kind(), ErrorKind::Timeout);
        block_on(pool.run_blocking(|| ()));
    }
    assert_eq!(jobs.load(Relaxed), 2);
}

#[test]
fn an_exact_budget_in_legacy_mode_keeps_the_legacy_proportions() {
    let settings = Settings::from_iter([("spark.memory.useLegacyMode", "true")]);
    let manager = MemoryManager::builder().budget(7000).settings(settings).build().unwrap();
    let layout = manager.heap().layout();
    assert_eq!((layout.execution, layout.storage, layout.unroll), (1600, 5400, 1080));
    assert_eq!(manager.plan().heap.execution.bytes, 1600);
}

#[test]
fn a_cache_can_keep_evicted_blocks_on_the_managers_disk() -> Result<(), BoxError> {
    let builder = MemoryManager::builder().budget(1000);
    let diskless = builder.clone().build()?;
    let refused = diskless.cache_with_disk::<u8, Vec<u8>>(Clock::default(), RawBytes);
    assert!(matches!(refused, Err(CacheError::NoDisk)));

    let folder = tempfile::tempdir()?;
    let manager = builder.disk(Disk::new(folder.path())?).build()?;
    let cache = manager.cache_with_disk::<u8, Vec<u8>>(Lru::default(), RawBytes)?;
    cache.insert_weighted(1, vec![1; 600], 600)?;
    cache.insert_weighted(2, vec![2; 600], 600)?;
    assert!(cache.get(&1).is_none() && manager.disk().unwrap().used() >= 600);
    assert_eq!(*cache.fetch(&1)?.unwrap(), [1; 600]);
    Ok(())
}
