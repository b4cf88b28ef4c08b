//! A cache and operators that share a budget and a disk.

use std::io::{Read, Write};
use std::ops::Range;

use ebbpool::{
    BoxError, Cache, Disk, KIB, Lru, MIB, MemoryManager, RawBytes, Reservation, Spill, SpillFile,
    UnrollError,
};
use ebbpool_lirs::Lirs;

const BLOCK: u64 = 16 * KIB;
/// The blocks that fit in memory. Four times as many fit on disk.
const IN_MEMORY: u64 = 128;
const BUDGET: u64 = IN_MEMORY * BLOCK;
const QUOTA: u64 = 4 * BUDGET;

type Pages = Cache<u64, Vec<u8>>;

fn manager() -> MemoryManager {
    let disk = Disk::builder(std::env::temp_dir()).quota(QUOTA).build().unwrap();
    MemoryManager::builder().budget(BUDGET).disk(disk).build().unwrap()
}

fn pages(manager: &MemoryManager) -> Pages {
    manager.cache_with_disk(Lru::default(), RawBytes).unwrap()
}

/// Reads each key, and returns how many had to be loaded.
fn scan(cache: &Pages, keys: Range<u64>) -> usize {
    let is_loaded = |&key: &u64| {
        let mut loaded = false;
        let load = || Ok::<_, ()>((loaded = true, vec![key as u8; BLOCK as usize]).1);
        assert_eq!(cache.get_or_load_weighted(key, BLOCK, load).unwrap()[0], key as u8);
        loaded
    };
    keys.filter(is_loaded).count()
}

/// A cache that has filled memory and disk with blocks that nobody will read again.
fn after_a_scan(manager: &MemoryManager) -> Pages {
    let cache = pages(manager);
    scan(&cache, 10_000..10_000 + 8 * IN_MEMORY);
    assert_eq!(manager.disk().unwrap().cached(), QUOTA);
    cache
}

struct Sorter {
    disk: Disk,
    rows: Vec<u8>,
    runs: Vec<SpillFile>,
}

impl Spill for Sorter {
    fn spill(&mut self, memory: &mut Reservation, _: u64) -> Result<(), BoxError> {
        let mut run = self.disk.spill();
        run.write_all(&std::mem::take(&mut self.rows))?;
        self.runs.push(run.finish()?);
        memory.free();
        Ok(())
    }
}

#[test]
fn a_sort_can_spill_the_whole_quota_while_the_cache_is_in_use() {
    let manager = manager();
    let (cache, disk) = (after_a_scan(&manager), manager.disk().unwrap().clone());
    let sorter = Sorter { disk, rows: Vec::new(), runs: Vec::new() };
    let mut sorter = manager.task("query").spillable("sort", sorter);
    for key in 0..QUOTA / BLOCK {
        sorter.grow(BLOCK).unwrap().rows.extend([7; BLOCK as usize]);
        scan(&cache, key..key + 1);
    }
    let (Sorter { mut rows, runs, .. }, _memory) = sorter.into_inner().unwrap();
    runs.into_iter().for_each(|run| _ = run.into_reader().read_to_end(&mut rows).unwrap());
    assert!(rows == vec![7; QUOTA as usize]);
}

#[test]
fn a_new_working_set_gets_in_up_to_the_size_of_memory_and_disk_together() {
    for blocks in [2 * IN_MEMORY, 5 * IN_MEMORY - 8] {
        let manager = manager();
        let cache = after_a_scan(&manager);
        assert_eq!([(); 3].map(|()| scan(&cache, 0..blocks)), [blocks as usize, 0, 0]);
    }
}

#[test]
fn a_working_set_that_fits_on_disk_is_not_written_for_ever() {
    let manager = manager();
    let cache = after_a_scan(&manager);
    (0..25).for_each(|_| _ = scan(&cache, 0..2 * IN_MEMORY));
    let writes = cache.stats().disk_writes;
    assert_eq!((scan(&cache, 0..2 * IN_MEMORY), cache.stats().disk_writes), (0, writes));
}

#[test]
fn an_idle_cache_yields_the_disk_to_a_busy_one() {
    let manager = manager();
    let (idle, busy) = (after_a_scan(&manager), pages(&manager));
    (0..3).for_each(|_| _ = scan(&busy, 0..4 * IN_MEMORY));
    assert_eq!(scan(&busy, 0..4 * IN_MEMORY), 0);
    assert!(idle.stats().disk_bytes <= QUOTA / 4);
}

#[test]
fn an_unroll_evicts_for_its_block_or_else_hands_back_every_row() {
    let manager = manager();
    let (_other, cache) = (after_a_scan(&manager), pages(&manager));
    let rows = |count| (0..count).map(|row: u64| (row % 251) as u8);
    cache.unroll(1, rows(BUDGET + MIB)).unwrap();
    let _run = manager.disk().unwrap().write(&vec![0; (QUOTA - MIB) as usize]).unwrap();
    let Err(UnrollError::TooLarge(leftover)) = cache.unroll(2, rows(BUDGET + MIB)) else {
        panic!()
    };
    assert!(leftover.eq(rows(BUDGET + MIB)));
}

#[test]
fn calls_that_may_not_write_take_memory_from_a_cache_with_a_disk() {
    let manager = manager();
    let cache = after_a_scan(&manager);
    let (writes, mut memory) =
        (cache.stats().disk_writes, manager.task("query").reservation("rows"));
    assert!((0..1000).all(|_| memory.try_grow(1).is_ok()));
    memory.try_grow(BUDGET / 2 - 1000).unwrap();
    memory.force_grow(BUDGET / 2).unwrap();
    assert_eq!((manager.usage().debt, cache.stats().disk_writes), (0, writes));
}

#[test]
fn a_working_set_survives_try_grows_that_keep_taking_half_of_memory() {
    let manager = manager();
    let (cache, mut memory) = (after_a_scan(&manager), manager.task("query").reservation("rows"));
    let mut pass = || {
        let loads = scan(&cache, 0..2 * IN_MEMORY);
        memory.try_grow(BUDGET / 2).unwrap();
        memory.free();
        loads
    };
    (0..4).for_each(|_| _ = pass());
    assert_eq!([(); 10].map(|()| pass()), [0; 10]);
}

#[test]
fn try_grows_do_not_make_lirs_forget_a_loop() {
    let hits = |beside_work: bool| {
        let manager = manager();
        let cache: Pages = manager.cache_with_disk(Lirs::default(), RawBytes).unwrap();
        let mut memory = manager.task("query").reservation("rows");
        for _ in 0..30 {
            for key in (0..1200).filter(|key| cache.get(key).is_none()) {
                cache.insert_weighted(key, vec![0], BUDGET / 1000).unwrap();
            }
            memory.try_grow(if beside_work { BUDGET / 1000 } else { 0 }).unwrap();
            memory.free();
        }
        cache.stats().hits
    };
    let (alone, beside_work) = (hits(false), hits(true));
    assert!(alone > 25_000 && beside_work > alone * 98 / 100, "{alone} fell to {beside_work}");
}
