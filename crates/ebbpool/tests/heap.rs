//! The heap that tiny blocks really take, with each evictor, as a cache fills and ebbs.

use std::time::Duration;

use allocation_counter::measure;
use ebbpool::{Cache, Clock, Evictor, Expiry, Lru, MIB, MemoryManager};
use ebbpool_lirs::Lirs;
use fastrand::Rng;

const BUDGET: u64 = 3 * MIB;
const KEYS: u64 = 36_000;

fn check(evictor: impl Evictor, expiry: Expiry) {
    let manager = MemoryManager::builder().budget(BUDGET).storage_fraction(0.0).build().unwrap();
    let _neighbour: Cache<u64, ()> = manager.cache(Lru::default());
    let cache =
        manager.cache_builder(evictor).datasets(|key| Some(key % 3)).build().with_expiry(expiry);
    let (mut rng, mut heap) = (Rng::with_seed(1), 0);
    let mut step = |name: &str, work: &mut dyn FnMut()| {
        heap += measure(work).bytes_current;
        let ratio = (heap as u64 + manager.usage().execution) as f64 / BUDGET as f64;
        assert!(ratio <= 1.1, "{name}: {ratio:.2} times the budget");
    };

    for _ in 0..2 {
        step("traffic", &mut || {
            for key in (0..KEYS).map(|_| rng.u64(..KEYS)) {
                drop(cache.get_or_load(key, || Ok::<_, ()>(vec![1_u8; 16])).unwrap());
            }
        });
    }
    let _pins: Vec<_> = (0..KEYS).step_by(KEYS as usize / 20).map(|key| cache.peek(&key)).collect();
    let mut work = manager.task("query").reservation("sort");
    for _ in 0..7 {
        step("an ebb", &mut || work.grow(BUDGET / 8).unwrap());
    }
    step("a clear", &mut || {
        cache.clear();
        work.grow(BUDGET / 9).unwrap();
    });
}

#[test]
fn the_heap_stays_within_a_tenth_of_the_budget() {
    for expiry in [Expiry::NEVER, Expiry::NEVER.time_to_idle(Duration::from_secs(1 << 20))] {
        check(Lru::default(), expiry);
        check(Clock::default(), expiry);
        check(Lirs::default(), expiry);
    }
}

fn check_many<E: Evictor + Default>(blocks: u64) {
    let manager = MemoryManager::builder().budget(BUDGET).storage_fraction(0.0).build().unwrap();
    let mut caches: Vec<Cache<u64, Vec<u8>>> = Vec::new();
    let mut work = manager.task("query").reservation("sort");
    let check = |heap: i64| {
        let ratio = (heap as u64 + manager.usage().execution) as f64 / BUDGET as f64;
        assert!(ratio <= 1.1, "{blocks} blocks in each: {ratio:.2} times the budget");
    };
    let full = measure(|| {
        caches.extend((0..180).map(|_| manager.cache(E::default())));
        for (key, cache) in caches.iter().flat_map(|cache| (0..blocks).map(move |key| (key, cache)))
        {
            match blocks % 2 {
                0 => cache.insert(key, vec![1; 16]).unwrap(),
                _ => drop(cache.get_or_load(key, || Ok::<_, ()>(vec![1; 16])).unwrap()),
            }
        }
    });
    check(full.bytes_current);
    let ebb = measure(|| while work.try_grow(100).is_ok() {});
    check(full.bytes_current + ebb.bytes_current);
    assert!(work.size() > BUDGET / 2, "work gets only {} B", work.size());
    caches.clear();
    assert_eq!(manager.usage().storage, 0);
}

#[test]
fn many_small_caches_stay_within_a_tenth_of_the_budget_and_yield_to_work() {
    for blocks in [1, 30, 200] {
        check_many::<Lru>(blocks);
        check_many::<Clock>(blocks);
        check_many::<Lirs>(blocks);
    }
}
