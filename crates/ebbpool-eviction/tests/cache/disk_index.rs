//! The memory that the index of blocks on disk takes.

use ebbpool_eviction::StorageLevel::{DiskOnly, MemoryAndDisk};
use ebbpool_eviction::{Cache, Key, Lru, RawBytes};

use crate::support::{Budget, Bytes, disk, fill};

const MIB: u64 = 1 << 20;

/// Runs `work`, keeps what it returns, and checks the heap at its peak against the budget.
#[track_caller]
fn assert_heap_within<R>(budget: &Budget, work: impl FnOnce() -> R) -> R {
    let mut kept = None;
    let peak = allocation_counter::measure(|| kept = Some(work())).bytes_max;
    let budget = budget.usage().budget;
    assert!(peak <= budget * 11 / 10, "{peak} B of heap in a budget of {budget} B");
    kept.unwrap()
}

fn tiered<K: Key>(budget: &Budget, disk: &ebbpool_disk::Disk) -> Cache<K, Vec<u8>> {
    Cache::builder(budget, Lru::default()).disk(disk.clone(), RawBytes).build()
}

#[test]
fn the_index_stays_within_the_budget_whatever_the_level_and_the_size_of_blocks() {
    let half = MIB..2 * MIB + 1000;
    let cases =
        [(MemoryAndDisk, 16, 0..1), (MemoryAndDisk, 256, half.clone()), (DiskOnly, 16, half)];
    for (level, bytes, index) in cases {
        let budget = Budget::new(4 * MIB);
        let cache = assert_heap_within(&budget, || {
            let cache = tiered::<u32>(&budget, &disk()).with_level(level);
            (0..40_000).for_each(|key| cache.insert(key, vec![1; bytes]).unwrap());
            cache
        });
        let stats = cache.stats();
        assert!(index.contains(&stats.disk_index_bytes), "{stats:?}");
        assert_eq!(stats.charged_bytes, stats.bytes + stats.disk_index_bytes);
        let kept = (stats.blocks + stats.disk_blocks) as u32;
        assert!((40_000 - kept..40_000).all(|key| cache.contains(&key)), "the newest are kept");
    }
}

#[test]
fn long_keys_and_holes_are_counted() {
    let budget = Budget::new(4 * MIB);
    assert_heap_within(&budget, || {
        let (cache, mut random) = (tiered(&budget, &disk()), fastrand::Rng::with_seed(1));
        for _ in 0..40_000 {
            let key = format!("{:0>width$}", random.u32(..200), width = random.usize(..300));
            cache.insert(key, vec![1; random.usize(..1000)]).unwrap();
        }
    });
}

#[test]
fn many_caches_share_one_exemption() {
    let (budget, disk) = (Budget::new(4 * MIB), disk());
    let caches: Vec<Bytes> = (0..20).map(|_| tiered(&budget, &disk).with_level(DiskOnly)).collect();
    caches.iter().for_each(|cache| fill(cache, 0..400, 1));
    let stats = caches.iter().map(Cache::stats);
    assert!(stats.clone().all(|stats| stats.disk_blocks == 400));
    assert!(stats.skip(2).all(|stats| stats.disk_index_bytes > 400 * 200));
}

#[test]
fn work_takes_the_blocks_in_memory_first_and_then_the_index() {
    let (budget, disk) = (Budget::new(4 * MIB), disk());
    let cache = tiered(&budget, &disk);
    fill(&cache, 0..4000, 4096);
    let mut work = budget.work();
    assert!(work.try_grow(4 * MIB + 1).is_err());
    work.grow(2 * MIB).unwrap();
    assert_eq!(cache.stats().disk_evictions, 0);
    work.try_grow(2 * MIB).unwrap();
    let stats = cache.stats();
    assert_eq!((stats.charged_bytes, stats.disk_bytes), (0, disk.used()));
    assert!((300..600).contains(&stats.disk_blocks), "the exempt part is left: {stats:?}");
}

#[test]
fn every_way_of_leaving_the_disk_returns_the_charge() {
    const QUOTA: u64 = 200_000;
    let removals: [fn(&Bytes, &ebbpool_disk::Disk); 4] = [
        |cache, _| cache.clear(),
        |cache, _| cache.retain(|_, _| false),
        |cache, _| (0..2000).for_each(|key| assert!(cache.remove(&key))),
        |_, disk| drop(disk.write(&[0; QUOTA as usize]).unwrap()),
    ];
    for remove in removals {
        let budget = Budget::new(2 * MIB);
        let disk = ebbpool_disk::Disk::builder(std::env::temp_dir()).quota(QUOTA).build().unwrap();
        let cache = tiered(&budget, &disk).with_level(DiskOnly);
        let left = allocation_counter::measure(|| {
            fill(&cache, 0..2000, 100);
            assert!(budget.storage() > 300_000);
            remove(&cache, &disk);
        });
        assert_eq!((budget.storage(), disk.used(), cache.stats().disk_blocks), (0, 0, 0));
        assert!(left.bytes_current < 20_000, "{left:?}");
    }
}

#[test]
fn a_dataset_that_fills_memory_keeps_the_rest_of_itself_on_disk() {
    let budget = Budget::new(4 * MIB);
    let builder = Cache::builder(&budget, Lru::default()).datasets(|_| Some(1));
    let cache = builder.disk(disk(), RawBytes).build();
    fill(&cache, 0..4000, 4096);
    assert!((0..4000).all(|key| cache.contains(&key)));
}

/// Reads 3.5 MiB over and over, and returns the misses of the last pass.
fn loop_over(cache: &Bytes, passes: usize, mut between: impl FnMut()) -> usize {
    let mut pass = || {
        between();
        (0..896).filter(|key| cache.get(key).is_none()).map(|key| fill(cache, [key], 4096)).count()
    };
    (0..passes).map(|_| pass()).last().unwrap()
}

#[test]
fn an_idle_index_yields_its_memory_to_a_busy_cache() {
    let budget = Budget::new(4 * MIB);
    let (idle, busy) = (tiered(&budget, &disk()), budget.lru());
    fill(&idle, 0..10_000, 1024);
    assert!(idle.stats().disk_index_bytes > MIB);
    assert_eq!(loop_over(&busy, 12, || ()), 0);
}

#[test]
fn an_index_that_is_seldom_used_outlasts_the_blocks_of_a_scan() {
    let budget = Budget::new(4 * MIB);
    let (on_disk, scan) = (tiered(&budget, &disk()).with_level(DiskOnly), budget.lru());
    (0..6000).for_each(|key| on_disk.insert_weighted(key, vec![1], 64 << 10).unwrap());
    let misses = loop_over(&scan, 12, || drop(on_disk.fetch(&0_u32).unwrap()));
    assert_eq!((misses, on_disk.stats().disk_blocks), (896, 6000));
}
