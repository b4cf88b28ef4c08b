//! Two caches in one budget, against one cache that has all of it.

use ebbpool::{Cache, Clock, Evictor, Lru, MemoryManager};
use ebbpool_lirs::Lirs;
use fastrand::Rng;

const BLOCKS: u64 = 300;
const REQUESTS: u64 = 5000;

/// The key of a user's next request, given how many requests there have been.
type Load = fn(&mut Rng, u64) -> u64;

/// Two users, of whom one makes `share` of the requests. They swap after each `REQUESTS`.
fn hit_ratio<E: Evictor + Default>(caches: usize, share: f64, loads: [Load; 2]) -> f64 {
    let manager = MemoryManager::new(BLOCKS).unwrap();
    let caches: Vec<_> = (0..caches).map(|_| manager.cache(E::default())).collect();
    let (mut rng, mut counts) = (Rng::with_seed(1), [0; 2]);
    let mut is_hit = |request: &u64| {
        let is_minor = rng.f64() >= share;
        let user = usize::from(is_minor != (request / REQUESTS % 2 == 1));
        counts[user] += 1;
        let (cache, key) =
            (&caches[user % caches.len()], (user, loads[user](&mut rng, counts[user])));
        cache.get(&key).is_some() || cache.insert_weighted(key, (), 1).is_err()
    };
    (0..4 * REQUESTS).filter(&mut is_hit).count() as f64 / (4 * REQUESTS) as f64
}

fn check<E: Evictor + Default>() {
    // About Zipf's law, with an exponent of 1.
    let skewed: Load = |rng, _| (10.0 * BLOCKS as f64).powf(rng.f64()) as u64;
    let uniform: Load = |rng, _| rng.u64(..BLOCKS * 4 / 5);
    let looping: Load = |_, count| count % (BLOCKS * 4 / 5);
    let mixes = [[skewed; 2], [uniform; 2], [looping; 2], [uniform, skewed]];
    for (index, loads) in mixes.into_iter().enumerate() {
        for share in [1.0, 0.9] {
            let [one, two] = [1, 2].map(|caches| hit_ratio::<E>(caches, share, loads));
            assert!(two >= 0.95 * one, "mix {index}, share {share}: {two:.3} against {one:.3}");
        }
    }
}

#[test]
fn two_caches_whose_loads_swap_hit_nearly_as_often_as_one() {
    check::<Lru>();
    check::<Clock>();
    check::<Lirs>();
}

#[test]
fn with_lirs_a_scan_takes_little_from_another_cache() {
    let loads: [Load; 2] = [|rng, _| rng.u64(..BLOCKS / 2), |_, count| count];
    let (lru, lirs) = (hit_ratio::<Lru>(2, 0.5, loads), hit_ratio::<Lirs>(2, 0.5, loads));
    assert!(lirs > 0.45 && lru < 0.4, "{lirs:.3} and {lru:.3}, of at most 0.5");
}

#[test]
fn an_idle_lirs_cache_gives_way_to_any_busy_one() {
    let loads: [Load; 4] = [
        |_, count| count,
        |_, count| count / 2 + count % 2 * BLOCKS / 3,
        |_, count| count % (BLOCKS * 3 / 2),
        |rng, _| rng.u64(..30 * BLOCKS),
    ];
    for (index, load) in loads.into_iter().enumerate() {
        for passes in [1, 3] {
            let manager = MemoryManager::new(BLOCKS).unwrap();
            let [idle, busy] = [(); 2].map(|()| manager.cache(Lirs::default()));
            let read = |cache: &Cache<u64, ()>, key| {
                drop(cache.get_or_load_weighted(key, 1, || Ok::<_, ()>(())).unwrap());
            };
            // The busy cache's oldest hot blocks are older still than the idle one's.
            (0..30).for_each(|key| read(&busy, u64::MAX - key % 10));
            (0..passes * BLOCKS).for_each(|key| read(&idle, key % BLOCKS));
            let mut rng = Rng::with_seed(1);
            (0..50 * BLOCKS).for_each(|count| read(&busy, load(&mut rng, count)));
            assert!(idle.len() as u64 <= BLOCKS / 10, "load {index}: {} blocks stay", idle.len());
        }
    }
}
