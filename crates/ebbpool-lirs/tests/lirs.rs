//! What `Lirs` keeps and what it lets go, seen through a real cache.

use std::ops::Range;

use ebbpool::{Cache, Evictor, Lru, MemoryManager, conformance};
use ebbpool_lirs::Lirs;
use fastrand::Rng;

const BLOCKS: u64 = 1000;
const WEIGHT: u64 = 100;

struct Rig {
    manager: MemoryManager,
    cache: Cache<u64, ()>,
    weigh: fn(u64) -> u64,
}

impl Rig {
    fn new(evictor: impl Evictor) -> Self {
        let manager = MemoryManager::new(BLOCKS * WEIGHT).unwrap();
        Self { cache: manager.cache(evictor), manager, weigh: |_| WEIGHT }
    }

    /// Reads each key, inserts it if it is missing, and returns the hit ratio.
    fn read(&self, keys: impl IntoIterator<Item = u64>) -> f64 {
        let (mut hits, mut requests) = (0.0, 0.0);
        for key in keys {
            requests += 1.0;
            match self.cache.get(&key) {
                Some(_) => hits += 1.0,
                None => self.cache.insert_weighted(key, (), (self.weigh)(key)).unwrap(),
            }
        }
        hits / requests
    }

    /// History is a hash table that may forget a key early, so a few can always be missing.
    #[track_caller]
    fn assert_holds(&self, keys: Range<u64>, at_least: usize) {
        let held = keys.filter(|key| self.cache.contains(key)).count();
        assert!(held >= at_least, "holds {held}");
    }
}

fn passes(count: usize, keys: Range<u64>) -> impl Iterator<Item = u64> {
    std::iter::repeat_n(keys, count).flatten()
}

/// Keys that are popular for a short while and then never again, which suits LRU.
fn fads(first: u64) -> impl Iterator<Item = u64> {
    let mut rng = Rng::with_seed(first);
    (0..40_000).map(move |step| first + step / 4 + rng.u64(..BLOCKS * 3 / 4))
}

#[test]
fn it_keeps_the_evictor_contract() {
    conformance::check(Lirs::default);
}

#[test]
fn a_scan_displaces_no_hot_block() {
    let rig = Rig::new(Lirs::default());
    rig.read(10_000..12_000);
    rig.read(passes(4, 0..600));
    // Reading a block straight after its insert does not make it hot.
    rig.read((20_000..40_000).flat_map(|key| [key, key]));
    rig.assert_holds(0..600, 590);
}

#[test]
fn a_scan_of_uneven_blocks_displaces_no_more_than_its_largest_needs() {
    let weigh = |key| if key < 10_000 || key % 50 != 0 { WEIGHT } else { 50 * WEIGHT };
    let rig = Rig { weigh, ..Rig::new(Lirs::default()) };
    rig.read(passes(3, 0..BLOCKS));
    rig.read(10_000..40_000);
    rig.assert_holds(0..BLOCKS, 930);
}

#[test]
fn a_loop_hits_the_part_that_fits() {
    for length in [BLOCKS + 1, 2 * BLOCKS, 10 * BLOCKS] {
        let rig = Rig::new(Lirs::default());
        rig.read(0..length);
        let hits = rig.read(passes(4, 0..length)) * length as f64;
        assert!(hits > 0.97 * BLOCKS as f64, "{hits} hits in a pass over {length}");
    }
}

#[test]
fn a_loop_refills_the_cache_after_an_ebb() {
    let rig = Rig::new(Lirs::default());
    rig.read(passes(3, 0..2 * BLOCKS));
    let mut sort = rig.manager.task("query").reservation("sort");
    sort.try_grow(BLOCKS * WEIGHT / 2).unwrap();
    assert!(rig.read(passes(3, 0..2 * BLOCKS)) > 0.24);
    drop(sort);
    rig.read(0..2 * BLOCKS);
    assert!(rig.read(passes(3, 0..2 * BLOCKS)) > 0.47);
}

#[test]
fn a_new_working_set_takes_over() {
    let rig = Rig::new(Lirs::default());
    rig.read(passes(20, 0..BLOCKS));
    rig.read(passes(4, 10_000..10_900));
    rig.assert_holds(10_000..10_900, 880);
}

#[test]
fn probation_grows_for_fads_and_shrinks_again_for_hot_blocks() {
    let (lirs, lru) = (Rig::new(Lirs::default()), Rig::new(Lru::default()));
    let (ours, best) = (lirs.read(fads(100_000)), lru.read(fads(100_000)));
    assert!(ours > best - 0.05, "{ours} against {best}");

    // Every other key is never seen again. LRU hits about a quarter of these, and half is the most.
    let mut rng = Rng::with_seed(1);
    let mut mixed =
        (1_000_000..).map(|step| if step % 2 == 0 { step } else { rng.u64(..BLOCKS * 9 / 10) });
    lirs.read(mixed.by_ref().take(60_000));
    let ratio = lirs.read(mixed.take(10_000));
    assert!(ratio > 0.47, "{ratio}");
}

#[test]
fn a_hot_key_stays_hot_when_its_value_is_replaced() {
    let rig = Rig::new(Lirs::default());
    rig.read(passes(3, 0..BLOCKS + 100));
    (100..600).for_each(|key| rig.cache.insert_weighted(key, (), WEIGHT).unwrap());
    rig.read(10_000..20_000);
    rig.assert_holds(100..600, 495);
}
