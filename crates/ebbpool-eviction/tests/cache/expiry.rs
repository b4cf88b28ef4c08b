//! Time to live and time to idle, on a clock that the tests move.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use ebbpool_disk::Disk;
use ebbpool_eviction::Departure::{Evicted, Expired};
use ebbpool_eviction::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use ebbpool_eviction::{Cache, CacheBuilder, CacheStats, Expiry, Lru, RawBytes};

use crate::support::{Budget, Bytes, Calling, Heard, disk, fill, resident};

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[derive(Clone, Default)]
struct Time {
    seconds: Arc<AtomicU64>,
    reads: Arc<AtomicU64>,
}

impl Time {
    fn builder(&self, budget: &Budget) -> CacheBuilder<u32, Vec<u8>> {
        let (start, time) = (Instant::now(), self.clone());
        Cache::builder(budget, Lru::default()).time_source(move || {
            time.reads.fetch_add(1, SeqCst);
            start + seconds(time.seconds.load(SeqCst))
        })
    }

    fn set(&self, now: u64) {
        self.seconds.store(now, SeqCst);
    }
}

#[test]
fn no_call_finds_an_expired_block_wherever_it_is() {
    let finds: [fn(&Bytes) -> bool; 8] = [
        |cache| cache.fetch(&1).unwrap().is_some(),
        |cache| cache.fetch_parts(&1).is_some(),
        |cache| cache.contains(&1),
        |cache| cache.remove(&1),
        |cache| !cache.insert_if_absent(1, vec![9], 1).unwrap(),
        |cache| cache.get_or_load(1, || Ok::<_, ()>(vec![9])).unwrap()[0] == 1,
        |cache| {
            cache.get(&1).or(cache.peek(&1)).or(cache.iter().next()).is_some() || cache.contains(&1)
        },
        |cache| {
            let mut is_judged = false;
            cache.retain(|_, _| (is_judged = true, true).1);
            is_judged
        },
    ];
    for (index, find) in finds.into_iter().enumerate() {
        for (level, is_squeezed) in [(MemoryOnly, false), (MemoryAndDisk, true), (DiskOnly, false)]
        {
            for now in [9, 10] {
                let (budget, time) = (Budget::new(1000), Time::default());
                let cache =
                    time.builder(&budget).time_to_live(seconds(10)).disk(disk(), RawBytes).build();
                fill(&cache.with_level(level), [1], 100);
                budget.squeeze(if is_squeezed { 1000 } else { 0 });
                time.set(now);
                assert_eq!(find(&cache), now < 10, "call {index}, {level:?}, at {now} s");
            }
        }
    }
}

#[test]
fn a_use_extends_the_idle_time_but_not_the_life() {
    let (budget, time) = (Budget::new(1000), Time::default());
    let cache = time.builder(&budget).time_to_idle(seconds(5)).time_to_live(seconds(12)).build();
    fill(&cache, [1, 2], 100);
    for (now, expected) in [(4, &[1, 2][..]), (8, &[1]), (11, &[1]), (12, &[])] {
        time.set(now);
        drop(cache.get(&1));
        assert_eq!(cache.iter().count(), expected.len());
        assert_eq!(resident(&cache, 0..3), expected, "at {now} s");
    }
}

#[test]
fn idle_time_follows_a_block_to_disk_and_back() {
    let (budget, time) = (Budget::new(1000), Time::default());
    let cache = time.builder(&budget).time_to_idle(seconds(5)).disk(disk(), RawBytes).build();
    fill(&cache, [1], 100);
    for now in [4, 12, 20] {
        budget.squeeze(1000);
        time.set(now);
        assert!(cache.fetch(&1).unwrap().is_some(), "at {now} s");
        time.set(now + 4);
        assert!(cache.get(&1).is_some());
    }
    time.set(29);
    cache.remove_expired();
    assert_eq!((cache.len(), cache.stats().disk_blocks), (0, 0));
}

#[test]
fn a_copy_that_expires_while_it_is_read_does_not_outlive_the_value_loaded_in_its_place() {
    for may_write in [false, true] {
        let (budget, time) = (Budget::new(1000), Time::default());
        let in_codec = time.clone();
        let slow = Calling(move || _ = in_codec.seconds.fetch_add(6, SeqCst));
        let cache = time.builder(&budget).time_to_live(seconds(10)).disk(disk(), slow).build();
        fill(&cache.with_level(DiskOnly), [1], 100);
        assert_eq!(cache.get_or_load(1, || Ok::<_, ()>(vec![2])).unwrap()[0], 2);
        assert_eq!(cache.stats().disk_blocks, 0);
        if may_write { budget.work().grow(1000) } else { budget.work().try_grow(1000) }.unwrap();
        assert_ne!(cache.fetch(&1).unwrap().map(|block| block[0]), Some(1));
    }
}

#[test]
fn each_way_of_writing_takes_its_own_expiry_and_starts_it_anew() {
    let (budget, time) = (Budget::new(10_000), Time::default());
    let cache = time.builder(&budget).time_to_live(seconds(100)).build();
    let brief = cache.with_expiry(Expiry::NEVER.time_to_live(seconds(10)));
    fill(&cache, [0, 1], 1);
    fill(&cache.with_expiry(Expiry::NEVER), [5], 1);
    time.set(5);
    brief.insert(1, vec![]).unwrap();
    brief.unroll(2, [2]).unwrap();
    brief.reserve(3).commit(vec![], 1).unwrap();
    time.set(0);
    drop(brief.get_or_load(4, || Ok::<_, ()>((time.set(5), vec![]).1)).unwrap());
    for (now, expected) in [(14, &[0, 1, 2, 3, 4, 5][..]), (15, &[0, 5]), (1 << 32, &[5])] {
        time.set(now);
        assert_eq!(resident(&cache, 0..6), expected);
    }
}

#[test]
fn expired_blocks_are_evicted_first_and_never_written() {
    let (budget, time, heard) = (Budget::new(400), Time::default(), Heard::default());
    let cache = time.builder(&budget).listener(heard.listener()).disk(disk(), RawBytes).build();
    fill(&cache, [0, 1], 100);
    fill(&cache.with_expiry(Expiry::NEVER.time_to_idle(seconds(10))), [2, 3], 100);
    time.set(9);
    drop(cache.get(&2));
    time.set(10);
    budget.squeeze(200);
    assert_eq!(heard.take(), [(3, Expired), (0, Evicted)]);
    assert_eq!((cache.stats().expirations, cache.stats().disk_writes), (1, 1));
}

#[test]
fn expired_blocks_go_before_the_older_blocks_of_another_cache() {
    let (budget, time) = (Budget::new(1000), Time::default());
    let (lasting, brief): (Bytes, _) =
        (budget.lru(), time.builder(&budget).time_to_live(seconds(1)).build());
    fill(&lasting, 0..6, 100);
    fill(&brief, 0..5, 100);
    time.set(1);
    budget.squeeze(600);
    assert_eq!((lasting.len(), brief.len()), (4, 0));
}

#[test]
fn among_many_caches_every_expired_block_goes_before_any_other() {
    for is_insert in [false, true] {
        let (budget, time) = (Budget::new(5000), Time::default());
        let caches: Vec<_> = (0..50).map(|_| time.builder(&budget).build()).collect();
        for (index, cache) in caches.iter().enumerate() {
            // The blocks that expire first have been removed, so the pool's first deadlines are too early.
            for (keys, life) in
                [(0..1, 1), (1..100, 1000), (100..101, if index % 7 == 6 { 2 } else { 1000 })]
            {
                fill(&cache.with_expiry(Expiry::NEVER.time_to_live(seconds(life))), keys, 1);
                cache.remove(&0);
            }
        }
        time.set(2);
        if is_insert {
            fill(&caches[0], [200], 7)
        } else {
            budget.squeeze(7)
        }
        let count =
            |of: fn(CacheStats) -> u64| caches.iter().map(Cache::stats).map(of).sum::<u64>();
        assert_eq!((count(|stats| stats.expirations), count(|stats| stats.evictions)), (7, 0));
    }
}

#[test]
fn an_expired_block_goes_first_although_another_cache_has_a_slower_clock() {
    let (budget, stopped, time) = (Budget::new(1000), Time::default(), Time::default());
    let lasting = stopped.builder(&budget).time_to_live(seconds(1)).build();
    let brief = time.builder(&budget).time_to_live(seconds(100)).build();
    fill(&lasting, 0..6, 100);
    fill(&brief, 0..5, 100);
    time.set(100);
    budget.squeeze(500);
    assert_eq!((lasting.len(), brief.len()), (5, 0));
}

#[test]
fn the_disk_evicts_expired_blocks_first_whichever_cache_has_them_and_whoever_writes() {
    for writer in [None, Some(0), Some(9)] {
        let (budget, time) = (Budget::new(1 << 20), Time::default());
        let disk = Disk::builder(std::env::temp_dir()).quota(6000).build().unwrap();
        let new =
            |_| time.builder(&budget).disk(disk.clone(), RawBytes).build().with_level(DiskOnly);
        let caches: Vec<_> = (0..10).map(new).collect();
        for (keys, idle) in [(0..3, 100), (3..6, 10)] {
            let expiry = Expiry::NEVER.time_to_idle(seconds(idle));
            caches.iter().for_each(|cache| fill(&cache.with_expiry(expiry), keys.clone(), 100));
        }
        time.set(9);
        caches.iter().for_each(|cache| drop(cache.fetch(&3).unwrap().unwrap()));
        time.set(10);
        match writer {
            Some(cache) => fill(&caches[cache], 10..30, 100),
            None => drop(disk.write(&[0; 2000]).unwrap()),
        }
        assert!(caches.iter().all(|cache| (0..4).all(|key| cache.contains(&key))), "{writer:?}");
    }
}

#[test]
fn a_request_for_the_memory_of_the_index_takes_expired_blocks_first() {
    let (budget, time) = (Budget::new(1 << 20), Time::default());
    let cache = time.builder(&budget).disk(disk(), RawBytes).build().with_level(DiskOnly);
    fill(&cache, 0..400, 1);
    fill(&cache.with_expiry(Expiry::NEVER.time_to_live(seconds(1))), 400..800, 1);
    time.set(1);
    budget.work().try_grow(budget.usage().budget - budget.storage() / 2).unwrap();
    assert!(cache.stats().expirations > 0 && (0..400).all(|key| cache.contains(&key)));
}

#[test]
fn inserts_keep_expired_blocks_from_piling_up_and_a_handle_outlasts_its_block() {
    let (budget, time) = (Budget::new(1 << 20), Time::default());
    let cache = time.builder(&budget).time_to_live(seconds(10)).build();
    fill(&cache, [1000], 7);
    let pinned = cache.get(&1000).unwrap();
    for key in 0..1000 {
        time.set(key.into());
        fill(&cache, [key], 1);
    }
    assert_eq!((cache.len(), budget.storage(), pinned.len()), (10, 17, 7));
}

#[test]
fn a_cache_without_expiry_never_reads_its_clock_again() {
    let (budget, time) = (Budget::new(1000), Time::default());
    let cache = time.builder(&budget).build();
    fill(&cache, 0..20, 100);
    assert!(cache.get(&19).is_some() && cache.remove(&18) && cache.iter().count() == 9);
    budget.squeeze(1000);
    assert_eq!(time.reads.load(SeqCst), 1);
}
