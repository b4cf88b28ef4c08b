//! Storage levels, and blocks on their way to and from the disk.

use std::io::ErrorKind;
use std::sync::{Arc, Barrier, Mutex};

use ebbpool_disk::{Disk, Error, Fault};
use ebbpool_eviction::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use ebbpool_eviction::{Cache, CacheError, Lru, RawBytes};

use crate::support::{Budget, Bytes, Calling, Gate, disk, fill, resident};

fn tiered(budget: &Budget, disk: &Disk) -> Bytes {
    Cache::builder(budget, Lru::default()).disk(disk.clone(), RawBytes).build()
}

/// A cache whose codec stops at the gate.
fn gated(budget: &Budget, disk: &Disk) -> (Bytes, Gate) {
    let gate = Gate::new();
    let in_codec = gate.clone();
    let codec = Calling(move || in_codec.pass());
    (Cache::builder(budget, Lru::default()).disk(disk.clone(), codec).build(), gate)
}

/// A disk on which the next read or write suffers whatever the test has put in the cell.
fn faulty(quota: u64) -> (Disk, Arc<Mutex<Option<Fault>>>) {
    let next = Arc::new(Mutex::new(None));
    let in_hook = Arc::clone(&next);
    let builder = Disk::builder(std::env::temp_dir()).quota(quota);
    (builder.faults(move |_| in_hook.lock().unwrap().take()).build().unwrap(), next)
}

fn fetch(cache: &Bytes, key: u32) -> Option<Vec<u8>> {
    cache.fetch(&key).unwrap().map(|block| block.to_vec())
}

#[test]
fn an_evicted_block_comes_back_and_is_written_only_once() {
    let (budget, disk) = (Budget::new(1000), disk());
    let cache = tiered(&budget, &disk);
    fill(&cache, [1], 600);
    for _ in 0..3 {
        budget.squeeze(1000);
        assert!(cache.get(&1).is_none() && cache.contains(&1));
        assert_eq!(fetch(&cache, 1), Some(vec![1; 600]));
        assert_eq!((resident(&cache, [1]), budget.storage()), (vec![1], 600));
    }
    let stats = cache.stats();
    assert_eq!((stats.disk_writes, stats.disk_reads), (1, 3));
    assert_eq!((stats.disk_blocks, stats.disk_bytes), (1, 600));
}

#[test]
fn each_block_has_its_own_level() {
    let (budget, disk) = (Budget::new(1000), disk());
    let cache = tiered(&budget, &disk);
    for (key, level) in [(1, MemoryOnly), (2, MemoryAndDisk), (3, DiskOnly)] {
        fill(&cache.with_level(level), [key], 100);
    }
    assert_eq!((resident(&cache, 1..4), disk.used()), (vec![1, 2], 100));
    budget.squeeze(1000);
    let blocks = [1, 2, 3].map(|key| cache.fetch(&key).unwrap());
    assert_eq!(blocks.each_ref().map(Option::is_some), [false, true, true]);
    assert_eq!(budget.storage(), 200);
    drop(blocks);
    assert_eq!((resident(&cache, 1..4), budget.storage()), (vec![2], 100));
}

#[test]
fn a_level_that_needs_a_disk_is_refused_without_one() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru().with_level(MemoryAndDisk);
    assert!(matches!(cache.insert(1, vec![]).unwrap_err().error, CacheError::NoDisk));
    assert!(cache.fetch(&1).unwrap().is_none());
}

#[test]
fn a_block_without_room_goes_to_disk_and_waits_there_for_room() {
    let (budget, disk) = (Budget::new(1000), disk());
    let cache = tiered(&budget, &disk);
    fill(&cache, [1], 100);
    let mut work = budget.work();
    work.try_grow(800).unwrap();
    fill(&cache, [1], 300);
    assert!(cache.get(&1).is_none() && matches!(cache.fetch(&1), Err(CacheError::Memory(_))));
    drop(work);
    assert_eq!(fetch(&cache, 1), Some(vec![1; 300]));
}

#[test]
fn try_grow_takes_blocks_in_their_order_and_writes_none() {
    let (budget, disk) = (Budget::new(900), disk());
    let cache = tiered(&budget, &disk);
    fill(&cache, [1], 300);
    budget.squeeze(900);
    fill(&cache, [2], 300);
    fetch(&cache, 1).unwrap();
    fill(&cache.with_level(MemoryOnly), [3], 300);
    budget.work().try_grow(600).unwrap();
    assert_eq!((resident(&cache, 1..4), cache.stats().disk_writes), (vec![3], 1));
    assert_eq!((fetch(&cache, 1), fetch(&cache, 2)), (Some(vec![1; 300]), None));
}

#[test]
fn after_a_try_grow_has_evicted_new_blocks_are_written_ahead_for_a_while() {
    let (budget, disk) = (Budget::new(1000), disk());
    let cache = tiered(&budget, &disk);
    fill(&cache, [0], 200);
    budget.work().try_grow(1000).unwrap();
    fill(&cache.with_level(MemoryOnly), [1], 200);
    fill(&cache, [2], 200);
    drop(cache.get_or_load_weighted(3, 200, || Ok::<_, ()>(vec![3; 200])).unwrap());
    fill(&cache, [4], 200);
    budget.work().try_grow(1000).unwrap();
    assert!((0..5).filter(|key| cache.contains(key)).eq([2, 3]));
}

#[test]
fn a_block_whose_copy_is_evicted_while_it_is_in_memory_is_written_again() {
    let (budget, (disk, _)) = (Budget::new(1000), faulty(500));
    let cache = tiered(&budget, &disk);
    fill(&cache, [1], 500);
    budget.squeeze(1000);
    fetch(&cache, 1).unwrap();
    drop(disk.write(&[0; 500]).unwrap());
    assert_eq!((cache.stats().disk_blocks, cache.stats().disk_evictions), (0, 1));
    budget.squeeze(1000);
    assert_eq!((fetch(&cache, 1), cache.stats().disk_writes), (Some(vec![1; 500]), 2));
}

#[test]
fn making_room_for_a_block_does_not_evict_the_copy_that_is_to_be_read() {
    let (budget, (disk, _)) = (Budget::new(500), faulty(500));
    let cache = tiered(&budget, &disk);
    fill(&cache, [1, 2], 500);
    assert_eq!((fetch(&cache, 1), fetch(&cache, 2)), (Some(vec![1; 500]), None));
}

#[test]
fn a_spill_does_not_wait_for_a_slow_reader() {
    let (budget, (disk, _)) = (Budget::new(1000), faulty(500));
    let (cache, gate) = gated(&budget, &disk);
    fill(&cache.with_level(DiskOnly), [1], 500);
    let spill = || assert_eq!(disk.write(&[9; 500]).unwrap().len(), 500);
    assert_eq!(gate.hold(|| fetch(&cache, 1), spill), Some(vec![1; 500]));
    assert_eq!((fetch(&cache, 1), cache.stats().disk_failures), (None, 0));
}

#[test]
fn no_way_of_removing_a_key_lets_it_come_back_from_disk() {
    let removals: [fn(&Bytes); 5] = [
        |cache| assert!(cache.remove(&1)),
        |cache| cache.retain(|&key, _| key != 1),
        |cache| cache.remove_dataset(1),
        |cache| fill(&cache.with_level(MemoryOnly), [1], 1),
        Cache::clear,
    ];
    for (remove, also_in_memory) in removals.into_iter().flat_map(|r| [(r, false), (r, true)]) {
        let (budget, disk) = (Budget::new(1000), disk());
        let builder = Cache::builder(&budget, Lru::default()).datasets(|_| Some(1));
        let cache = builder.disk(disk.clone(), RawBytes).build();
        fill(&cache, [1], 200);
        budget.squeeze(1000);
        assert_eq!(also_in_memory.then(|| fetch(&cache, 1).unwrap()).is_some(), also_in_memory);
        remove(&cache);
        budget.squeeze(1000);
        assert_eq!((fetch(&cache, 1), disk.used()), (None, 0));
    }
}

#[test]
fn a_slow_write_holds_up_nobody_and_stays_charged() {
    let (budget, disk) = (Budget::new(1000), disk());
    let (cache, gate) = gated(&budget, &disk);
    let mut c = budget.work();
    c.try_grow(100).unwrap();
    fill(&cache, 0..3, 300);
    let meanwhile = || {
        c.shrink(50);
        assert_eq!((cache.stats().charged_bytes, budget.storage()), (900, 900));
        assert!(cache.get(&2).is_some());
        assert!(cache.contains(&0) && cache.get(&0).is_some(), "a block in transit is still there");
    };
    gate.hold(|| budget.squeeze(200), meanwhile);
    assert_eq!(resident(&cache, 0..3), [1, 2]);
}

#[test]
fn a_victim_that_is_pinned_during_its_write_stays_and_another_goes() {
    let (budget, disk) = (Budget::new(1000), disk());
    let (cache, gate) = gated(&budget, &disk);
    fill(&cache, [1, 2], 500);
    let mut reader = None;
    gate.hold(|| fill(&cache.with_level(MemoryOnly), [3], 500), || reader = cache.get(&1));
    assert_eq!((resident(&cache, 1..4), budget.storage()), (vec![1, 3], 1000));
    assert_eq!(*reader.take().unwrap(), [1; 500]);
    budget.work().try_grow(1000).expect("it needs no second write");
    assert_eq!((fetch(&cache, 1), cache.stats().disk_writes), (Some(vec![1; 500]), 2));
}

#[test]
fn a_slow_read_does_not_overwrite_a_newer_value() {
    let (budget, disk) = (Budget::new(1000), disk());
    let (cache, gate) = gated(&budget, &disk);
    fill(&cache, [1], 200);
    budget.squeeze(1000);
    let meanwhile = || {
        assert_eq!(budget.storage(), 200, "a block that is being read is charged");
        cache.insert_weighted(1, vec![2], 200).unwrap();
    };
    gate.hold(|| fetch(&cache, 1), meanwhile);
    assert_eq!((cache.get(&1).unwrap().to_vec(), budget.storage(), disk.used()), (vec![2], 200, 0));
}

#[test]
fn a_key_removed_during_its_write_leaves_nothing() {
    let (budget, disk) = (Budget::new(1000), disk());
    let (cache, gate) = gated(&budget, &disk);
    fill(&cache, [1], 200);
    gate.hold(|| budget.squeeze(1000), || assert!(cache.remove(&1)));
    assert_eq!((fetch(&cache, 1), disk.used(), budget.storage()), (None, 0, 0));
}

#[test]
fn many_readers_share_one_read() {
    let (budget, disk) = (Budget::new(1000), disk());
    let cache = tiered(&budget, &disk);
    fill(&cache, [1], 900);
    budget.squeeze(1000);
    let start = Barrier::new(8);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!((start.wait(), fetch(&cache, 1)).1, Some(vec![1; 900])));
        }
    });
    assert_eq!(cache.stats().disk_reads, 1);
}

#[test]
fn a_missing_or_damaged_block_fails_once_and_is_then_a_miss() {
    let (budget, (disk, next_fault)) = (Budget::new(1000), faulty(800));
    let cache = tiered(&budget, &disk);
    fill(&cache, 0..4, 200);
    budget.squeeze(1000);
    // Cutting the file short takes whatever follows, so that goes to the last block written.
    for (key, fault) in
        [(1, Fault::Fail(ErrorKind::NotFound)), (2, Fault::FlipByte), (3, Fault::Truncate)]
    {
        *next_fault.lock().unwrap() = Some(fault);
        assert!(matches!(cache.fetch(&key), Err(CacheError::Disk(_))));
        assert_eq!(fetch(&cache, key), None);
    }
    assert_eq!((disk.used(), budget.storage()), (200, 0));
    fill(&cache.with_level(DiskOnly), 1..4, 200);
    assert!((0..4).all(|key| fetch(&cache, key) == Some(vec![key as u8; 200])));
}

#[test]
fn a_block_whose_copy_is_lost_during_its_read_is_written_again() {
    let (budget, (disk, next_fault)) = (Budget::new(1000), faulty(1000));
    let (cache, gate) = gated(&budget, &disk);
    fill(&cache, [1], 200);
    budget.squeeze(1000);
    let meanwhile = || {
        *next_fault.lock().unwrap() = Some(Fault::FlipByte);
        assert!(cache.fetch_parts(&1).unwrap().all(|part| part.is_err()));
    };
    assert_eq!(gate.hold(|| fetch(&cache, 1), meanwhile), Some(vec![1; 200]));
    budget.squeeze(1000);
    assert_eq!(fetch(&cache, 1), Some(vec![1; 200]));
}

#[test]
fn a_loader_makes_up_for_a_damaged_block() {
    let (budget, (disk, next_fault)) = (Budget::new(1000), faulty(1000));
    let cache = tiered(&budget, &disk);
    fill(&cache, [1, 2], 200);
    budget.squeeze(1000);
    let load = |key| cache.get_or_load_weighted(key, 10, || Ok::<_, ()>(vec![9])).unwrap()[0];
    assert_eq!(load(1), 1);
    *next_fault.lock().unwrap() = Some(Fault::FlipByte);
    assert_eq!((load(2), budget.storage()), (9, 210));
}

#[test]
fn a_failed_write_returns_its_quota_and_keeps_the_old_value() {
    let (budget, (disk, next_fault)) = (Budget::new(1000), faulty(1000));
    let cache = tiered(&budget, &disk).with_level(DiskOnly);
    fill(&cache, [1], 400);
    for kind in [ErrorKind::StorageFull, ErrorKind::Other] {
        *next_fault.lock().unwrap() = Some(Fault::Fail(kind));
        assert_eq!(cache.insert(1, vec![2; 600]).unwrap_err().value, [2; 600]);
        assert_eq!((disk.used(), fetch(&cache, 1)), (400, Some(vec![1; 400])));
    }
    let _run = disk.write(&[0; 500]).unwrap();
    let refused = cache.insert(1, vec![3; 101]).unwrap_err();
    assert!(matches!(refused.error, CacheError::Disk(Error::Quota { used: 900, .. })));

    fill(&cache.with_level(MemoryAndDisk), [4], 501);
    budget.squeeze(1000);
    assert_eq!(fetch(&cache, 4), None, "a victim that the disk cannot take is dropped");
    assert_eq!(fetch(&cache, 1), Some(vec![1; 400]));
    drop(cache);
    assert_eq!(disk.used(), 500);
}

#[test]
fn two_managers_keep_one_key_apart_in_one_folder() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("keep.txt"), "mine").unwrap();
    let budgets = [Budget::new(1000), Budget::new(1000)];
    let [first, second] = [0, 1].map(|index| {
        let cache = tiered(&budgets[index], &Disk::new(folder.path()).unwrap());
        cache.with_level(DiskOnly).insert(7, vec![index as u8; 200]).unwrap();
        cache
    });
    drop(first);
    assert_eq!(fetch(&second, 7), Some(vec![1; 200]));
    drop(second);
    let left: Vec<_> =
        folder.path().read_dir().unwrap().map(|file| file.unwrap().file_name()).collect();
    assert_eq!(left, ["keep.txt"]);
}
