//! Caches that are large enough to work in batches, and whose tables grow and shrink.

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use ebbpool_eviction::{BlockId, BlockInfo, Cache, Clock, Departure, Evictor, Lru};
use fastrand::Rng;
use futures::FutureExt;

use crate::support::{Budget, Bytes, Heard, fill};

/// `Lru`, as an evictor that does not implement `rename`.
#[derive(Default)]
struct FixedIds(Lru);

impl Evictor for FixedIds {
    fn insert(&mut self, block: BlockId, info: BlockInfo) {
        self.0.insert(block, info);
    }

    fn touch(&mut self, block: BlockId) {
        self.0.touch(block);
    }

    fn remove(&mut self, block: BlockId, why: Departure) {
        self.0.remove(block, why);
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        self.0.propose(offer);
    }
}

#[test]
fn the_order_stays_exact_across_shards_and_while_blocks_are_moved() {
    for evictor in [Box::new(Lru::default()) as Box<dyn Evictor>, Box::new(FixedIds::default())] {
        let (budget, heard) = (Budget::new(70_000), Heard::default());
        let cache: Bytes = Cache::builder(&budget, evictor).listener(heard.listener()).build();
        let mut order: Vec<_> = (0..70_000).collect();
        fill(&cache, 0..70_000, 1);
        Rng::with_seed(1).shuffle(&mut order);
        order.iter().for_each(|key| drop(cache.get(key)));
        for bytes in [1, 30_000, 31_000, 69_000, 70_000] {
            budget.squeeze(bytes);
            assert!(
                order[bytes as usize..].iter().all(|key| cache.peek(key).unwrap()[0] == *key as u8)
            );
        }
        assert_eq!((heard.take_keys(), cache.stats().evictor_faults), (order, 0));
    }
}

#[test]
fn lru_matches_a_list_whatever_its_ids_and_however_long_its_hits_are_put_off() {
    for (seed, stride) in [(1, 1), (2, 1000)] {
        let (mut rng, mut lru, mut list) = (Rng::with_seed(seed), Lru::default(), Vec::new());
        for _ in 0..3000 {
            let block = BlockId::new(rng.u32(..150) * stride);
            match (list.contains(&block), rng.u8(..10)) {
                (false, 0..3) if !list.is_empty() => {
                    let at = rng.usize(..list.len());
                    assert!(lru.rename(std::mem::replace(&mut list[at], block), block));
                }
                (false, _) => {
                    lru.insert(block, BlockInfo::new(1, 0));
                    list.push(block);
                }
                (true, 0..4) => {
                    lru.remove(block, Departure::Removed);
                    list.retain(|&other| other != block);
                }
                (true, kind @ 4..8) => {
                    for _ in 0..if kind == 4 { 700 } else { 3 } {
                        let hit = list.remove(rng.usize(list.len() / 4..list.len()));
                        lru.touch(hit);
                        list.push(hit);
                    }
                }
                (true, _) => {
                    let (wanted, mut offered) = (rng.usize(1..=list.len()), Vec::new());
                    lru.propose(&mut |block| {
                        offered.push(block);
                        if offered.len() < wanted {
                            ControlFlow::Continue(())
                        } else {
                            ControlFlow::Break(())
                        }
                    });
                    assert_eq!(offered, list[..wanted]);
                }
            }
        }
    }
}

#[test]
fn an_eviction_of_many_batches_is_all_or_nothing_and_waits_for_an_unpin() {
    let budget = Budget::new(10_000);
    let cache: Bytes = Cache::new(&budget, Clock::default());
    fill(&cache, 0..10_000, 1);
    (0..10_000).for_each(|key| drop(cache.get(&key)));
    let pinned = cache.get(&9000).unwrap();
    let mut work = budget.work();
    assert!(work.try_grow(10_000).is_err());
    let mut grow = pin!(work.grow_async(10_000));
    assert!(grow.as_mut().now_or_never().is_none());
    assert_eq!(cache.len(), 10_000);
    drop(pinned);
    futures::executor::block_on(grow).unwrap();
}

#[test]
fn a_large_replacement_keeps_its_old_value_as_room_while_blocks_are_moved() {
    let budget = Budget::new(10_000);
    let (cache, other): (Bytes, Bytes) = (budget.lru(), budget.lru());
    fill(&cache, 1..5000, 1);
    fill(&cache, [0], 5000);
    fill(&other, [0], 1);
    fill(&cache, [0], 10_000);
    assert_eq!((cache.len(), cache.stats().evictions), (1, 4999));
}

#[test]
fn readers_never_miss_a_block_while_the_tables_grow_and_shrink_around_it() {
    let budget = Budget::new(1 << 20);
    let cache: Cache<u32, u32> = Cache::new(&budget, Clock::default());
    let (is_done, kept) = (AtomicBool::new(false), 1_000_000..1_000_200);
    let put = |key| cache.insert_weighted(key, key, 1).unwrap();
    kept.clone().for_each(put);
    thread::scope(|scope| {
        for seed in 0..3 {
            let (mut rng, cache, kept, is_done) = (Rng::with_seed(seed), &cache, &kept, &is_done);
            scope.spawn(move || {
                let mut pins = [const { None }; 4];
                while !is_done.load(Relaxed) {
                    let (key, other) = (rng.u32(kept.clone()), rng.u32(..5000));
                    assert!(cache.get(&other).is_none_or(|block| *block == other));
                    pins[rng.usize(..4)] =
                        Some(cache.get(&key).filter(|block| **block == key).unwrap());
                }
            });
        }
        for _ in 0..20 {
            // The kept keys are replaced last, so they take the highest ids and have to move.
            (0..5000).chain(kept.clone()).for_each(put);
            (0..5000).for_each(|key| _ = cache.remove(&key));
        }
        is_done.store(true, Relaxed);
    });
    assert_eq!(cache.len(), kept.len());
}
