//! Waiting requests, debt and the blocking hook, beside a real cache.

use std::pin::pin;
use std::sync::Mutex;
use std::sync::mpsc::channel;

use ebbpool::{Disk, KIB, Lru, MIB, MemoryManager, RawBytes};
use futures::FutureExt;
use futures::executor::block_on;

#[test]
fn a_holder_loads_its_pages_while_somebody_waits_for_it() {
    let manager = MemoryManager::new(100 * MIB).unwrap();
    let cache = manager.cache::<u64, ()>(Lru::default());
    let [mut join, mut next] = ["join", "next"].map(|name| manager.task(name).reservation(name));
    join.grow(60 * MIB).unwrap();
    let mut waiting = pin!(next.grow_async(49 * MIB));
    assert!(waiting.as_mut().now_or_never().is_none());
    for page in 0..2000 {
        drop(cache.get_or_load_weighted(page, 64 * KIB, || Ok::<_, ()>(())).unwrap());
    }
    drop(join);
    waiting.now_or_never().unwrap().unwrap();
}

#[test]
fn blocks_pay_debt_as_their_handles_are_dropped() {
    let manager = MemoryManager::new(100 * MIB).unwrap();
    let cache = manager.cache::<u64, ()>(Lru::default());
    let load = |key| cache.get_or_load_weighted(key, 10 * MIB, || Ok::<_, ()>(())).unwrap();
    let handles: Vec<_> = (0..10).map(load).collect();
    manager.resize(20 * MIB).unwrap();
    let debts = handles.into_iter().map(|handle| (drop(handle), manager.usage().debt / MIB).1);
    assert!(debts.eq([70, 60, 50, 40, 30, 20, 10, 0, 0, 0]));
    assert_eq!(cache.len(), 2);
}

#[test]
fn only_work_that_may_block_goes_through_the_hook() {
    let (log, jobs) = channel();
    let builder =
        MemoryManager::builder().budget(MIB).disk(Disk::new(std::env::temp_dir()).unwrap());
    let manager =
        builder.blocking_hook(move |job| (log.send(()).unwrap(), job()).1).build().unwrap();
    let load = |cache: &ebbpool::Cache<u64, Vec<u8>>, keys: std::ops::Range<u64>| {
        for key in keys {
            let value = async { Ok::<_, ()>(vec![0; 8]) };
            drop(block_on(cache.get_or_load_weighted_async(key, 64 * KIB, value)).unwrap());
        }
        jobs.try_iter().count()
    };
    let in_memory = manager.cache(Lru::default());
    assert_eq!(load(&in_memory, 0..100), 0);
    block_on(manager.task("query").reservation("sort").grow_async(KIB)).unwrap();
    drop(in_memory);

    let with_disk = manager.cache_with_disk(Lru::default(), RawBytes).unwrap();
    assert_eq!(load(&with_disk, 0..4), 0, "free memory takes no eviction");
    assert!(load(&with_disk, 4..100) > 0);
}

#[test]
fn a_load_ends_although_every_thread_of_the_hook_waits_for_it() {
    let never_run = Mutex::new(Vec::new());
    let builder =
        MemoryManager::builder().budget(MIB).disk(Disk::new(std::env::temp_dir()).unwrap());
    let manager =
        builder.blocking_hook(move |job| never_run.lock().unwrap().push(job)).build().unwrap();
    let cache = manager.cache_with_disk::<u64, Vec<u8>>(Lru::default(), RawBytes).unwrap();
    cache.insert_weighted(1, vec![1], 600 * KIB).unwrap();
    let download = async { Ok::<_, ()>(vec![2]) };
    assert_eq!(*block_on(cache.get_or_load_weighted_async(2, 600 * KIB, download)).unwrap(), [2]);
}
