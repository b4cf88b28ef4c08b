//! Pins against evictions, look-ups against changes, and loads against each other.
//!
//! In a model every hit shares its block, so a second hit sets a hazard pointer, while `peek` always
//! counts its pin in the block's word.

#![cfg(ebbpool_loom)]

use std::cell::Cell;
use std::panic;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use ebbpool_disk::Disk;
use ebbpool_eviction::{Cache, Clock, Handle, RawBytes, StorageLevel};
use ebbpool_loom_tests::{BUDGET, holder, spawn};
use ebbpool_policy::Unified;
use ebbpool_pool::Pool;
use loom::thread::JoinHandle;

/// A number whose creation and drop have to be ordered with every read, or loom reports a race.
struct Value(loom::sync::atomic::AtomicU32);

impl Value {
    fn new(number: u32) -> Self {
        Self(number.into())
    }

    fn read(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        self.0.with_mut(|number| *number = u32::MAX);
    }
}

/// Runs a model, and fails if anything in it has panicked. The cache contains the panics of
/// destructors, listeners and evictors, and loom's report of a race in one of them is a panic.
fn model(preemptions: usize, policy: Unified, body: fn(&Pool)) {
    thread_local!(static PANICKED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            PANICKED.set(true);
            report(panic);
        }));
    });
    ebbpool_loom_tests::model(preemptions, policy, body);
    assert!(!PANICKED.take(), "the cache contained a panic");
}

type Values = Cache<u32, Value>;

fn nothing_protected() -> Unified {
    Unified::new(0.0).unwrap()
}

/// A cache in which each of the first `blocks` keys is its own value.
fn cache_of(pool: &Pool, blocks: u32, weight: u64) -> Values {
    let cache = Cache::new(pool, Clock::default());
    (0..blocks).for_each(|key| cache.insert_weighted(key, Value::new(key), weight).unwrap());
    cache
}

/// Races a look-up of a block that fills the budget against `departure`.
fn race_a_reader(pool: &Pool, cache: Values, look_up: LookUp, departure: fn(&Pool, &Values)) {
    let reader = spawn((pool.clone(), cache.clone()), move |(pool, cache)| {
        if let Some(block) = look_up(cache, &0) {
            assert_eq!((pool.usage().storage, block.read()), (BUDGET, 0));
        }
    });
    departure(pool, &cache);
    reader.join().unwrap();
    assert_eq!(pool.usage().storage, cache.stats().bytes);
}

/// Races the drop of a `block` that fills the budget against a request that needs its room.
fn race_an_unpin(pool: &Pool, block: Option<Handle<u32, Value>>) {
    let reader = spawn(block, |block| drop(block.take().unwrap()));
    holder(pool, 0).grow(BUDGET).unwrap();
    reader.join().unwrap();
}

type LookUp = fn(&Values, &u32) -> Option<Handle<u32, Value>>;

fn evict(pool: &Pool, _: &Values) {
    _ = holder(pool, 0).try_grow(BUDGET);
}

/// A cache with one shared block, which fills the budget.
fn shared(pool: &Pool) -> Values {
    let cache = cache_of(pool, 1, BUDGET);
    drop(cache.get(&0));
    cache
}

#[test]
fn a_block_is_either_pinned_or_evicted() {
    model(3, nothing_protected(), |pool| {
        race_a_reader(pool, cache_of(pool, 1, BUDGET), Cache::peek, evict);
    });
}

#[test]
fn a_block_is_either_protected_by_a_hazard_pointer_or_evicted() {
    model(3, nothing_protected(), |pool| race_a_reader(pool, shared(pool), Cache::get, evict));
}

#[test]
fn two_readers_are_each_found_in_their_own_record() {
    model(2, nothing_protected(), |pool| {
        let cache = shared(pool);
        let read = |cache: &mut Values| cache.get(&0).inspect(|block| assert_eq!(block.read(), 0));
        let readers = [(); 2].map(|()| spawn(cache.clone(), read));
        evict(pool, &cache);
        let blocks = readers.map(|reader| reader.join().unwrap().0);
        assert!(blocks.iter().all(Option::is_none) || cache.len() == 1);
    });
}

#[test]
fn a_removed_block_is_freed_by_its_last_reader() {
    model(3, nothing_protected(), |pool| {
        race_a_reader(pool, shared(pool), Cache::get, |_, cache| assert!(cache.remove(&0)));
    });
}

#[test]
fn an_unpin_wakes_the_request_that_wanted_the_block() {
    model(3, nothing_protected(), |pool| {
        let cache = cache_of(pool, 1, BUDGET);
        race_an_unpin(pool, cache.peek(&0));
    });
}

#[test]
fn clearing_a_hazard_pointer_wakes_the_request_that_wanted_the_block() {
    model(3, nothing_protected(), |pool| {
        let cache = shared(pool);
        race_an_unpin(pool, cache.get(&0));
    });
}

#[test]
fn an_insert_wakes_the_request_that_found_nothing_to_evict() {
    model(2, nothing_protected(), |pool| {
        let insert = spawn(cache_of(pool, 0, 0), |cache| {
            _ = cache.insert_weighted(0, Value::new(0), BUDGET);
        });
        holder(pool, 0).grow(BUDGET).unwrap();
        insert.join().unwrap();
    });
}

#[test]
fn a_key_is_never_missed_or_stale_while_it_is_replaced() {
    model(3, nothing_protected(), |pool| {
        let cache = cache_of(pool, 1, 100);
        let reader = spawn(cache.clone(), |cache| {
            assert!([(); 2].map(|()| cache.peek(&0).unwrap().read()).is_sorted());
        });
        // The second value takes the slot that the reader may have found the first in.
        (1..=2).for_each(|number| cache.insert_weighted(0, Value::new(number), 100).unwrap());
        reader.join().unwrap();
    });
}

#[test]
fn an_eviction_that_falls_short_hides_nothing() {
    model(3, nothing_protected(), |pool| {
        let cache = cache_of(pool, 2, BUDGET / 2);
        let _pinned = cache.peek(&1);
        let reader = spawn(cache.clone(), |cache| cache.peek(&0).unwrap().read());
        assert!(holder(pool, 0).try_grow(BUDGET).is_err());
        assert_eq!(reader.join().unwrap().0, 0);
    });
}

#[test]
fn overlapping_evictions_leave_the_protected_region() {
    model(2, Unified::default(), |pool| {
        let cache = cache_of(pool, 4, BUDGET / 4);
        let other = spawn(holder(pool, 0), |memory| memory.try_grow(BUDGET / 2).is_ok());
        let mut memory = holder(pool, 0);
        _ = memory.try_grow(BUDGET / 2);
        drop(other.join().unwrap());
        assert!(cache.len() >= 2);
    });
}

#[test]
fn a_key_is_never_missed_while_the_index_doubles() {
    model(2, nothing_protected(), |pool| {
        let cache = cache_of(pool, 4, 100);
        let reader = spawn(cache.clone(), |cache| (0..4).all(|key| cache.contains(&key)));
        cache.insert_weighted(4, Value::new(4), 100).unwrap();
        assert!(reader.join().unwrap().0);
    });
}

#[test]
fn a_cache_is_freed_by_whichever_goes_last_of_itself_and_a_handle() {
    model(3, nothing_protected(), |pool| {
        let cache = shared(pool);
        let reader = spawn(cache.get(&0), |block| block.take().unwrap().read());
        drop(cache);
        assert_eq!(reader.join().unwrap().0, 0);
        assert!(pool.snapshot().caches.is_empty());
    });
}

#[test]
fn a_key_removed_while_it_is_written_does_not_come_back() {
    model(2, nothing_protected(), |pool| {
        let disk = Disk::new(std::env::temp_dir()).unwrap();
        let cache = Cache::builder(pool, Clock::default()).disk(disk.clone(), RawBytes).build();
        cache.insert_weighted(0, vec![0_u8], BUDGET).unwrap();
        let removal = spawn(cache.clone(), |cache| assert!(cache.remove(&0)));
        holder(pool, 0).grow(BUDGET).unwrap();
        removal.join().unwrap();
        assert_eq!((cache.contains(&0), disk.used()), (false, 0));
    });
}

/// A disk with room for one byte, and a cache that stores straight to it.
fn one_byte_on_disk(pool: &Pool) -> (Disk, Cache<u32, Vec<u8>>) {
    // Loom cannot see the file, so this stands for it: a read may come before a write or after.
    let file = loom::sync::Mutex::new(());
    let access = move |_| (drop(file.lock()), None).1;
    let disk = Disk::builder(std::env::temp_dir()).quota(1).faults(access).build().unwrap();
    let cache = Cache::builder(pool, Clock::default()).disk(disk.clone(), RawBytes).build();
    (disk, cache.with_level(StorageLevel::DiskOnly))
}

#[test]
fn a_reader_gets_its_block_or_a_miss_when_a_spill_evicts_it_from_disk() {
    model(3, nothing_protected(), |pool| {
        let (disk, cache) = one_byte_on_disk(pool);
        cache.insert_weighted(0, vec![7], 100).unwrap();
        let reader = spawn(cache.clone(), |cache| cache.fetch(&0).unwrap().map(|block| block[0]));
        let run = disk.write(&[9]).unwrap();
        assert!(matches!(reader.join().unwrap().0, None | Some(7)));
        assert_eq!((run.read().unwrap(), cache.contains(&0)), (vec![9], false));
    });
}

#[test]
fn a_spill_evicts_a_block_that_is_on_its_way_to_disk() {
    model(3, nothing_protected(), |pool| {
        let (disk, cache) = one_byte_on_disk(pool);
        let writer = spawn(cache.clone(), |cache| drop(cache.insert_weighted(0, vec![7], 100)));
        let _run = disk.write(&[9]).unwrap();
        writer.join().unwrap();
        assert_eq!((cache.contains(&0), disk.cached()), (false, 0));
    });
}

#[test]
fn two_callers_share_one_load() {
    model(2, nothing_protected(), |pool| {
        let loads = Arc::new(AtomicU32::new(0));
        let load = |(cache, loads): &mut (Values, Arc<AtomicU32>)| {
            let loader = || Ok::<_, ()>(Value::new(loads.fetch_add(1, Relaxed)));
            cache.get_or_load_weighted(0, 100, loader).unwrap().read()
        };
        let mut caller = (cache_of(pool, 0, 0), loads);
        let other = spawn(caller.clone(), load);
        assert_eq!((load(&mut caller), other.join().unwrap().0), (0, 0));
    });
}

#[test]
fn a_waiter_takes_over_the_room_of_a_loader_that_fails() {
    model(2, nothing_protected(), |pool| {
        let cache = cache_of(pool, 0, 0);
        let failing =
            spawn(cache.clone(), |cache| drop(cache.get_or_load_weighted(0, BUDGET, || Err(()))));
        let block = cache.get_or_load_weighted(0, BUDGET, || Ok::<_, ()>(Value::new(7)));
        assert_eq!(block.unwrap().read(), 7);
        failing.join().unwrap();
    });
}

#[test]
fn a_load_never_hides_an_insert() {
    model(2, nothing_protected(), |pool| {
        let cache = cache_of(pool, 0, 0);
        let load = spawn(cache.clone(), |cache| {
            drop(cache.get_or_load_weighted(0, 100, || Ok::<_, ()>(Value::new(1))));
        });
        cache.insert_weighted(0, Value::new(2), 100).unwrap();
        load.join().unwrap();
        assert_eq!((cache.peek(&0).unwrap().read(), cache.len()), (2, 1));
    });
}

/// A cache with one block that expires when it has been idle for 10 s, and its clock, which is at 9.
fn nearly_expired(pool: &Pool) -> (Values, Arc<AtomicU32>) {
    let (start, seconds) = (Instant::now(), Arc::new(AtomicU32::new(0)));
    let clock = Arc::clone(&seconds);
    let cache = Cache::builder(pool, Clock::default())
        .time_to_idle(Duration::from_secs(10))
        .time_source(move || start + Duration::from_secs(clock.load(Relaxed).into()))
        .build();
    cache.insert_weighted(0, Value::new(0), BUDGET).unwrap();
    seconds.store(9, Relaxed);
    (cache, seconds)
}

/// Reads the block on another thread, which may read the clock before the caller moves it to 10.
fn read_as_it_expires(cache: &Values, seconds: &AtomicU32) -> JoinHandle<(bool, Values)> {
    let reader = spawn(cache.clone(), |cache| cache.get(&0).is_some_and(|block| block.read() == 0));
    // Loom cannot see the clock, so this lets the reader get ahead of it.
    loom::thread::yield_now();
    seconds.store(10, Relaxed);
    reader
}

#[test]
fn a_reader_cannot_revive_a_block_that_has_been_seen_to_expire() {
    model(3, nothing_protected(), |pool| {
        let (cache, seconds) = nearly_expired(pool);
        let reader = read_as_it_expires(&cache, &seconds);
        let was_there = cache.peek(&0).is_some();
        let was_used = reader.join().unwrap().0;
        assert_eq!([was_there, cache.peek(&0).is_some()], [was_used; 2]);
    });
}

#[test]
fn an_expired_block_is_freed_by_its_last_reader_and_a_used_one_stays() {
    model(3, nothing_protected(), |pool| {
        let (cache, seconds) = nearly_expired(pool);
        let reader = read_as_it_expires(&cache, &seconds);
        cache.remove_expired();
        let was_used = reader.join().unwrap().0;
        assert_eq!(pool.usage().storage, if was_used { BUDGET } else { 0 });
    });
}

#[test]
fn a_chunk_is_not_freed_under_a_reader() {
    model(2, nothing_protected(), |pool| {
        let cache = cache_of(pool, 4, 100);
        (0..2).for_each(|key| assert!(cache.remove(&key)));
        let reader = spawn(cache.clone(), |cache| {
            (cache.peek(&3).unwrap().read(), cache.peek(&2).is_some())
        });
        // This moves the last block to the first chunk, and frees the second.
        cache.remove(&2);
        assert_eq!(reader.join().unwrap().0.0, 3);
    });
}

#[test]
fn a_commit_never_outlasts_a_removal() {
    model(2, nothing_protected(), |pool| {
        let cache = cache_of(pool, 0, 0);
        let commit = spawn(cache.reserve(0), |room| room.commit(Value::new(1), 100).unwrap());
        cache.remove(&0);
        drop(commit.join().unwrap());
        assert!(cache.is_empty());
    });
}

#[test]
fn an_unpin_in_one_of_two_caches_is_never_overlooked() {
    model(2, nothing_protected(), |pool| {
        let (cache, _other) = (cache_of(pool, 1, BUDGET), cache_of(pool, 0, 0));
        race_an_unpin(pool, cache.peek(&0));
    });
}

#[test]
fn a_reader_never_sees_the_block_that_takes_the_slot_of_its_own() {
    model(3, nothing_protected(), |pool| {
        let cache = cache_of(pool, 1, BUDGET);
        let read = |cache: &mut Values| [0, 1].map(|key| cache.peek(&key).map(|it| it.read()));
        let reader = spawn(cache.clone(), read);
        let is_stored = cache.insert_weighted(1, Value::new(1), BUDGET).is_ok();
        let ([old, new], _) = reader.join().unwrap();
        assert!(matches!((old, new), (None | Some(0), None | Some(1))));
        assert_eq!((cache.contains(&0), cache.contains(&1)), (!is_stored, is_stored));
    });
}
