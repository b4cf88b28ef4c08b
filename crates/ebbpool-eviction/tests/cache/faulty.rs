//! Users' code that panics or breaks its contract.

use std::hash::{Hash, Hasher};
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use ebbpool_eviction::{BlockId, BlockInfo, Cache, CacheError, Departure, Evictor, Lru, RawBytes};

use crate::support::{Budget, Bytes, Calling, OnDrop, disk, fill, resident};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Flaw {
    PanicsInInsert,
    PanicsInTouch,
    PanicsInRemove,
    PanicsAfterOneOffer,
    OffersUnknownBlocks,
    RepeatsForEver,
    OffersNothing,
}

struct Flawed(Lru, Flaw);

impl Evictor for Flawed {
    fn insert(&mut self, block: BlockId, info: BlockInfo) {
        assert!(self.1 != Flaw::PanicsInInsert || block.index() < 5);
        self.0.insert(block, info);
    }

    fn touch(&mut self, block: BlockId) {
        assert_ne!(self.1, Flaw::PanicsInTouch);
        self.0.touch(block);
    }

    fn remove(&mut self, block: BlockId, why: Departure) {
        assert_ne!(self.1, Flaw::PanicsInRemove);
        self.0.remove(block, why);
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        match self.1 {
            Flaw::PanicsAfterOneOffer => panic!("after {:?}", offer(BlockId::new(0))),
            Flaw::OffersUnknownBlocks => _ = [0, 77, u32::MAX].map(BlockId::new).map(offer),
            Flaw::RepeatsForEver => while offer(BlockId::new(0)).is_continue() {},
            Flaw::OffersNothing => {}
            _ => self.0.propose(offer),
        }
    }
}

#[test]
fn a_faulty_evictor_is_replaced_and_the_request_still_gets_its_bytes() {
    use Flaw::*;
    let panics = [PanicsInInsert, PanicsInTouch, PanicsInRemove, PanicsAfterOneOffer];
    for flaw in panics.into_iter().chain([OffersUnknownBlocks, RepeatsForEver, OffersNothing]) {
        let budget = Budget::new(1000);
        let cache: Bytes = Cache::new(&budget, Flawed(Lru::default(), flaw));
        fill(&cache, 0..10, 100);
        let pinned = cache.get(&3).unwrap();
        budget.work().try_grow(300).unwrap();
        assert_eq!((resident(&cache, 0..10).len(), budget.storage()), (7, 700), "{flaw:?}");
        assert_eq!((cache.stats().evictor_faults, pinned[0]), (1, 3), "{flaw:?}");
        drop(pinned);
        budget.work().try_grow(1000).unwrap();
    }
}

#[test]
fn a_panicking_listener_or_destructor_loses_no_bytes_and_fails_no_request() {
    let budget = Budget::new(1000);
    let cache = Cache::builder(&budget, Lru::default()).listener(|_| panic!("listener")).build();
    let insert =
        |key| cache.insert_weighted(key, OnDrop::new(|| panic!("destructor")), 100).unwrap();
    (0..10).chain([9]).for_each(insert);
    budget.work().try_grow(300).unwrap();
    let orphan = cache.get(&8).unwrap();
    assert!(cache.remove(&8) && cache.remove(&9));
    drop(orphan);
    assert_eq!(budget.storage(), 500);
}

#[test]
fn a_panicking_codec_is_a_miss_or_an_error() {
    let (budget, disk) = (Budget::new(1000), disk());
    let calls = AtomicI32::new(0);
    let codec = Calling(move || assert_eq!(calls.fetch_add(1, Relaxed), 0));
    let cache: Bytes = Cache::builder(&budget, Lru::default()).disk(disk.clone(), codec).build();
    fill(&cache, [1, 2], 500);
    budget.squeeze(1000);
    assert!(matches!(cache.fetch(&1), Err(CacheError::Codec(_))));
    assert!(cache.fetch(&1).unwrap().is_none() && cache.fetch(&2).unwrap().is_none());
    assert_eq!(cache.insert_weighted(3, vec![3], 2000).unwrap_err().value, [3]);
    assert_eq!((disk.used(), cache.stats().disk_failures), (0, 3));
}

/// A key whose `Hash`, `Eq` and `Clone` burn a shared fuse, and panic when it reaches zero.
struct Fused(u32, Arc<AtomicI32>);

impl Fused {
    fn burn(&self) -> u32 {
        assert_ne!(self.1.fetch_sub(1, Relaxed), 0);
        self.0
    }
}

impl Hash for Fused {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.burn().hash(state);
    }
}

impl PartialEq for Fused {
    fn eq(&self, other: &Self) -> bool {
        self.burn() == other.0
    }
}

impl Eq for Fused {}

impl Clone for Fused {
    fn clone(&self) -> Self {
        Self(self.burn(), Arc::clone(&self.1))
    }
}

#[test]
fn a_key_that_panics_at_any_point_leaves_the_cache_whole() {
    for length in 0.. {
        let (budget, disk, fuse) = (Budget::new(1000), disk(), Arc::new(AtomicI32::new(length)));
        let cache = Cache::builder(&budget, Lru::default()).disk(disk.clone(), RawBytes).build();
        let key = |key| Fused(key, Arc::clone(&fuse));
        _ = catch_unwind(AssertUnwindSafe(|| {
            for id in [1, 2, 2, 3] {
                _ = cache.insert_weighted(key(id), vec![id as u8], 500);
            }
            _ = (cache.get(&key(3)), cache.fetch(&key(1)));
            _ = cache.insert_weighted(key(1), vec![1], 2000);
            _ = cache.get_or_load_weighted(key(4), 500, || Ok::<_, ()>(vec![4]));
            cache.retain(|key, _| key.0 != 2);
        }));
        let burnt_out = fuse.swap(-1, Relaxed) < 0;

        assert_eq!(budget.storage(), cache.stats().bytes);
        for id in 2..5 {
            let block = cache.get_or_load_weighted(key(id), 500, || Ok::<_, ()>(vec![id as u8]));
            assert_eq!(*block.unwrap(), [id as u8]);
        }
        budget.squeeze(1000);
        drop(cache);
        assert_eq!(disk.used(), 0);
        if !burnt_out {
            assert!(length > 20);
            break;
        }
    }
}
