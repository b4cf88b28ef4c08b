//! An evictor of your own: GreedyDual-Size, which keeps many small blocks rather than one large.
//!
//! Run it with `cargo run -p ebbpool --example own_evictor`.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::ops::ControlFlow;

use ebbpool::{BlockId, BlockInfo, Departure, Evictor, KIB, Lru, MemoryManager};

/// Each use gives a block a lifetime that is shorter the more the block weighs.
#[derive(Default)]
struct GreedyDual {
    /// Each block's expiry and its lifetime.
    blocks: HashMap<BlockId, (u64, u64)>,
    by_expiry: BTreeSet<(u64, BlockId)>,
    /// The expiry of the latest victim.
    now: u64,
}

impl GreedyDual {
    fn track(&mut self, block: BlockId, lifetime: u64) {
        self.blocks.insert(block, (self.now + lifetime, lifetime));
        self.by_expiry.insert((self.now + lifetime, block));
    }

    fn untrack(&mut self, block: BlockId) -> (u64, u64) {
        let (expiry, lifetime) = self.blocks.remove(&block).expect("the block is tracked");
        self.by_expiry.remove(&(expiry, block));
        (expiry, lifetime)
    }
}

impl Evictor for GreedyDual {
    fn insert(&mut self, block: BlockId, info: BlockInfo) {
        // A weight may be 0.
        self.track(block, 1 + (1 << 24) / info.weight.max(1));
    }

    fn touch(&mut self, block: BlockId) {
        let (_, lifetime) = self.untrack(block);
        self.track(block, lifetime);
    }

    fn remove(&mut self, block: BlockId, why: Departure) {
        let (expiry, _) = self.untrack(block);
        if why == Departure::Evicted {
            self.now = self.now.max(expiry);
        }
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        let _ = self.by_expiry.iter().try_for_each(|&(_, block)| offer(block));
    }
}

/// Reads 100 keys in turn, 1,000 times in all. Every tenth block is large.
fn hits(evictor: impl Evictor) -> Result<u64, Box<dyn Error>> {
    let cache = MemoryManager::new(256 * KIB)?.cache::<u32, Vec<u8>>(evictor);
    for key in (0..100).cycle().take(1000) {
        if cache.get(&key).is_none() {
            cache.insert(key, vec![0; if key % 10 == 0 { 64 << 10 } else { 256 }])?;
        }
    }
    Ok(cache.stats().hits)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("LRU:             {} hits", hits(Lru::default())?);
    println!("GreedyDual-Size: {} hits", hits(GreedyDual::default())?);
    Ok(())
}

#[test]
fn it_keeps_the_evictor_contract() {
    ebbpool::conformance::check(GreedyDual::default);
}

#[test]
fn it_keeps_the_small_blocks_that_lru_loses() {
    assert_eq!(hits(Lru::default()).unwrap(), 0);
    assert!(hits(GreedyDual::default()).unwrap() >= 9 * 90);
}
