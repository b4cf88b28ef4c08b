//! The process limit on real memory. There is one test, since its parts would measure each other.

#![cfg(target_os = "linux")]

use std::alloc::System;
use std::fs;
use std::hint::black_box;

use ebbpool::process::CountingAllocator;
use ebbpool::{Cache, KIB, Lru, MIB, MemoryManager};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new(System);

const LIMIT: u64 = 256 * MIB;

#[test]
fn a_real_process_stays_under_its_limit() {
    let exact = MemoryManager::new(LIMIT).unwrap();
    let threads = status("Threads:");
    exact.task("query").reservation("sort").grow(MIB).unwrap();
    assert_eq!(status("Threads:"), threads);

    let manager = MemoryManager::builder().process_limit(LIMIT).build().unwrap();
    assert_eq!(status("Threads:"), threads + 1);
    let cache = manager.cache(Lru::default());
    the_cache_ebbs_and_comes_back(&manager, &cache);
    assert!(status("VmHWM:") * KIB <= LIMIT);
    the_cache_yields_before_a_large_allocation_returns(&manager, &cache);

    drop((manager, cache));
    while status("Threads:") > threads {
        std::thread::yield_now();
    }
}

fn the_cache_ebbs_and_comes_back(manager: &MemoryManager, cache: &Cache<u64, Vec<u8>>) {
    for piece in [4 * KIB, MIB, 4 * KIB] {
        fill(manager, cache, 32 * KIB);
        assert!(manager.usage().storage > LIMIT / 10 * 7);
        let mut burst = Vec::new();
        for _ in 0..LIMIT / 10 * 6 / (8 * MIB) {
            burst.extend((0..8 * MIB / piece).map(|_| vec![1_u8; piece as usize]));
            // So that the result does not depend on when the monitor's thread gets to run.
            manager.monitor().unwrap().refresh();
        }
        assert!((LIMIT / 8..LIMIT / 3).contains(&manager.usage().storage));
    }
}

/// Its pages are never touched, so only the wrapper can have seen it. That gives up waiting if the
/// monitor's thread does not get to run, so it has many tries.
fn the_cache_yields_before_a_large_allocation_returns(
    manager: &MemoryManager,
    cache: &Cache<u64, Vec<u8>>,
) {
    cache.clear();
    let has_yielded = |_| {
        fill(manager, cache, MIB);
        let _block = black_box(Vec::<u8>::with_capacity(LIMIT as usize / 2));
        manager.usage().storage < LIMIT / 2
    };
    assert!((0..20).any(has_yielded));
}

fn fill(manager: &MemoryManager, cache: &Cache<u64, Vec<u8>>, block: u64) {
    manager.monitor().unwrap().refresh();
    for key in 0..LIMIT / block {
        cache.insert(key, vec![1; block as usize]).unwrap();
    }
}

fn status(key: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    value.trim_end_matches("kB").trim().parse().unwrap()
}
