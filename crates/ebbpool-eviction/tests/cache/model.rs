//! Seeded random operations against plain models.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Mutex;

use ebbpool_disk::{Disk, Fault};
use ebbpool_eviction::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use ebbpool_eviction::{Cache, Clock, Departure, Evictor, Handle, Lru, RawBytes};
use fastrand::Rng;

use crate::support::{Budget, Bytes, Heard};

const BUDGET: u64 = 1000;

fn dataset(key: &u32) -> Option<u64> {
    (key % 8 != 7).then_some(u64::from(key % 8 == 6))
}

/// Spark's store: a list of keys and weights, least recently used first.
#[derive(Default)]
struct PlainLru {
    blocks: Vec<(u32, u64)>,
    pinned: Vec<u32>,
}

impl PlainLru {
    fn take(&mut self, key: u32) -> Option<(u32, u64)> {
        Some(self.blocks.remove(self.blocks.iter().position(|block| block.0 == key)?))
    }

    /// The keys evicted to make room for `bytes`, or `None` if there is no room.
    fn make_room(&mut self, bytes: u64, spared: Option<u64>) -> Option<Vec<u32>> {
        let mut free = BUDGET - self.blocks.iter().map(|block| block.1).sum::<u64>();
        let mut victims = Vec::new();
        for &(key, weight) in &self.blocks {
            if free < bytes
                && !self.pinned.contains(&key)
                && (spared.is_none() || dataset(&key) != spared)
            {
                free += weight;
                victims.push(key);
            }
        }
        (free >= bytes).then(|| {
            self.blocks.retain(|block| !victims.contains(&block.0));
            victims
        })
    }
}

#[test]
fn lru_is_exact_whatever_is_pinned_or_spared() {
    for seed in 0..20 {
        let (mut rng, budget, heard) =
            (Rng::with_seed(seed), Budget::new(BUDGET), Heard::default());
        let builder = Cache::builder(&budget, Lru::default()).datasets(dataset);
        let cache: Cache<u32, ()> = builder.listener(heard.listener()).build();
        let (mut plain, mut pins) = (PlainLru::default(), Vec::new());
        for step in 0..3000 {
            let key = rng.u32(..300);
            let weight = if rng.u8(..30) == 0 { rng.u64(..=BUDGET) } else { rng.u64(..20) };
            let mut expected = Vec::new();
            match rng.u8(..20) {
                0..8 if !cache.contains(&key) => {
                    let victims = plain.make_room(weight, dataset(&key));
                    assert_eq!(cache.insert_weighted(key, (), weight).is_ok(), victims.is_some());
                    plain.blocks.extend(victims.is_some().then_some((key, weight)));
                    expected = victims.unwrap_or_default();
                }
                8 => {
                    let victims = plain.make_room(weight, None);
                    assert_eq!(budget.work().try_grow(weight).is_ok(), victims.is_some());
                    expected = victims.unwrap_or_default();
                }
                9 if !plain.pinned.contains(&key) => {
                    assert_eq!(cache.remove(&key), plain.take(key).is_some());
                }
                10..14 if pins.len() < 5 * seed as usize => {
                    pins.extend(cache.peek(&key).inspect(|_| plain.pinned.push(key)));
                }
                14 if !pins.is_empty() => {
                    let index = rng.usize(..pins.len());
                    drop((pins.swap_remove(index), plain.pinned.swap_remove(index)));
                }
                _ => {
                    let block = plain.take(key);
                    assert_eq!(cache.get(&key).is_some(), block.is_some());
                    plain.blocks.extend(block);
                }
            }
            let evicted = heard.take().into_iter().filter(|&(_, why)| why == Departure::Evicted);
            let evicted: Vec<_> = evicted.map(|(key, _)| key).collect();
            assert_eq!(evicted, expected, "seed {seed}, step {step}");
        }
    }
}

fn unreliable_disk(seed: u64) -> Disk {
    let rng = Mutex::new(Rng::with_seed(seed));
    let fault = move |_| match rng.lock().unwrap().u8(..60) {
        0 => Some(Fault::Fail(ErrorKind::StorageFull)),
        1 => Some(Fault::Fail(ErrorKind::NotFound)),
        2 => Some(Fault::FlipByte),
        3 => Some(Fault::Truncate),
        _ => None,
    };
    let builder = Disk::builder(std::env::temp_dir()).quota(2 * BUDGET).lz4(seed % 8 > 3);
    builder.faults(fault).build().unwrap()
}

/// With `lossless`, the disk is sound and every block may use it, so nothing may be missed but
/// what a `try_grow` has dropped from memory.
fn run_against_a_map(seed: u64, lossless: bool) {
    let (mut rng, budget) = (Rng::with_seed(seed), Budget::new(BUDGET));
    let disk = if lossless { crate::support::disk() } else { unreliable_disk(seed) };
    let evictor: Box<dyn Evictor> =
        if seed.is_multiple_of(2) { Box::new(Lru::default()) } else { Box::new(Clock::default()) };
    let cache: Bytes =
        Cache::builder(&budget, evictor).datasets(dataset).disk(disk.clone(), RawBytes).build();
    let levels = [MemoryAndDisk, MemoryAndDisk, DiskOnly, MemoryOnly];
    let mut map: HashMap<u32, Vec<u8>> = HashMap::new();
    let mut pins: Vec<(Handle<_, _>, Vec<u8>)> = Vec::new();
    let mut work = budget.work();

    for step in 0..2000_u32 {
        let context = format!("seed {seed}, step {step}");
        let key = rng.u32(..40);
        let value = step.to_le_bytes().repeat(rng.usize(1..40));
        let weight = value.len() as u64;
        let at_level = cache.with_level(levels[rng.usize(..4 - usize::from(lossless))]);
        let mut read = None;
        match rng.u8(..100) {
            0..25 => {
                if at_level.insert_weighted(key, value.clone(), weight).is_ok() {
                    map.insert(key, value);
                }
            }
            25..35 => {
                let mut loaded = false;
                let loader = || Ok::<_, ()>((loaded = true, value.clone()).1);
                read = at_level.get_or_load_weighted(key, weight, loader).ok();
                if loaded {
                    assert!(map.insert(key, value).is_none() || !lossless, "{context}");
                }
            }
            35..50 => read = cache.get(&key),
            50..75 => {
                if let Ok(block) = cache.fetch(&key) {
                    assert!(block.is_some() || !map.contains_key(&key) || !lossless, "{context}");
                    read = block;
                }
            }
            75..80 => drop((cache.remove(&key), map.remove(&key))),
            80 => {
                cache.retain(|other, _| other % 5 != key % 5);
                map.retain(|other, _| other % 5 != key % 5);
            }
            81..85 => {
                let in_memory = crate::support::resident(&cache, 0..40);
                _ = work.try_grow(weight * 2);
                map.retain(|key, _| !in_memory.contains(key) || cache.contains(key));
            }
            85..89 => drop(futures::FutureExt::now_or_never(work.grow_async(weight * 2))),
            89..94 => _ = work.free(),
            _ => pins.truncate(rng.usize(..3)),
        }
        if let Some(block) = read {
            assert_eq!(Some(&*block), map.get(&key), "{context}");
            pins.extend((rng.u8(..4) == 0).then(|| (block, map[&key].clone())));
        }

        let (usage, stats) = (budget.usage(), cache.stats());
        assert!(usage.execution + usage.storage <= BUDGET, "{context}");
        assert!(pins.iter().all(|(block, value)| **block == *value), "{context}");
        assert!(usage.storage == stats.bytes || !pins.is_empty(), "{context}");
        assert_eq!(stats.disk_bytes, disk.used(), "{context}");
    }
    let stats = cache.stats();
    assert!(stats.disk_reads > 50 && (stats.disk_failures == 0) == lossless, "{stats:?}");
    drop(cache);
    assert_eq!(disk.used(), 0);
}

#[test]
fn a_faulty_disk_never_gives_a_wrong_value() {
    (0..24).for_each(|seed| run_against_a_map(seed, false));
}

#[test]
fn a_sound_disk_never_loses_a_value() {
    (0..8).for_each(|seed| run_against_a_map(seed, true));
}
