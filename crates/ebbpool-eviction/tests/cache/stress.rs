//! Real threads, at sizes and for lengths that loom cannot reach.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use ebbpool_eviction::{Cache, Clock, Codec, Evictor, Lru};
use ebbpool_pool::BoxError;
use fastrand::Rng;

use crate::support::{Budget, disk};

const THREADS: u64 = 4;
const KEYS: usize = 64;
const STEPS: u64 = 20_000;

/// A key and a version of its value, boxed so that a use after free has something to read.
type Versioned = Box<[u64; 2]>;

struct Words;

impl Codec<Versioned> for Words {
    fn encode<'a>(&self, value: &'a Versioned) -> Result<Cow<'a, [u8]>, BoxError> {
        Ok(value.map(u64::to_le_bytes).concat().into())
    }

    fn decode(&self, bytes: Vec<u8>) -> Result<Versioned, BoxError> {
        Ok(Box::new([0, 1].map(|word| u64::from_le_bytes(bytes.as_chunks().0[word]))))
    }
}

/// Each key has one writer, which raises the key's floor after it writes or removes. No read that
/// starts after that may return an older version.
fn hammer(evictor: impl Evictor, with_disk: bool) {
    let budget = Budget::new(1000);
    let builder = Cache::builder(&budget, evictor);
    let cache = if with_disk { builder.disk(disk(), Words) } else { builder }.build();
    let floors = [const { AtomicU64::new(0) }; KEYS];
    let run = |thread| {
        let (mut rng, mut pins, mut work) = (Rng::with_seed(thread), Vec::new(), budget.work());
        for version in 1..=STEPS {
            let key = rng.u64(..KEYS as u64);
            let floor = &floors[key as usize];
            match rng.u8(..10) {
                0..6 if key % THREADS == thread => {
                    if cache.insert_weighted(key, Box::new([key, version]), rng.u64(..80)).is_err()
                    {
                        cache.remove(&key);
                    }
                    floor.store(version, SeqCst);
                }
                6 if key % THREADS == thread => {
                    cache.remove(&key);
                    floor.store(version, SeqCst);
                }
                7 => {
                    _ = work.try_grow(rng.u64(..200));
                    work.free();
                    pins.clear();
                }
                _ => {
                    let oldest = floor.load(SeqCst);
                    if let Ok(Some(block)) = cache.fetch(&key) {
                        assert!(block[0] == key && block[1] >= oldest, "{block:?} after {oldest}");
                        pins.extend(rng.bool().then_some(block));
                    }
                }
            }
        }
    };
    thread::scope(|scope| (0..THREADS).for_each(|thread| drop(scope.spawn(move || run(thread)))));
    assert_eq!(budget.storage(), cache.stats().bytes);
    assert_eq!(cache.stats().evictor_faults, 0);
    budget.squeeze(1000);
}

#[test]
fn reads_are_never_stale_in_memory() {
    hammer(Lru::default(), false);
    hammer(Clock::default(), false);
}

#[test]
fn reads_are_never_stale_across_the_disk() {
    hammer(Clock::default(), true);
}

#[test]
fn a_key_that_is_only_ever_replaced_is_never_missed() {
    let budget = Budget::new(1000);
    let cache = budget.lru();
    cache.insert_weighted(1, Box::new(0), 10).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            for version in 1..=STEPS {
                cache.insert_weighted(1, Box::new(version), 10).unwrap();
            }
        });
        let mut seen = 0;
        while seen < STEPS {
            let version = **cache.get(&1).expect("the key always has a value");
            assert!(version >= std::mem::replace(&mut seen, version));
        }
    });
}

#[test]
fn keys_stay_visible_while_the_index_grows() {
    let budget = Budget::new(STEPS);
    let cache = Cache::new(&budget, Clock::default());
    let stored = AtomicU64::new(0);
    thread::scope(|scope| {
        scope.spawn(|| {
            for key in 0..STEPS {
                cache.insert_weighted(key, key, 1).unwrap();
                stored.store(key + 1, SeqCst);
            }
        });
        let mut rng = Rng::with_seed(1);
        while let known @ ..STEPS = stored.load(SeqCst) {
            let key = rng.u64(..=known);
            assert!(cache.get(&key).map_or(key == known, |value| *value == key));
        }
    });
    assert!((0..STEPS).all(|key| cache.remove(&key) && !cache.contains(&key)));
}
