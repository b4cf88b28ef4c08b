//! The memory that each cache takes for a block with an 8-byte key and an 8-byte value.
//!
//! It is a benchmark of its own because counting allocations would slow the timed ones.

#[expect(dead_code, reason = "the timed benchmarks use the rest")]
#[path = "cache/peers.rs"]
mod peers;

use std::alloc::System;

use cap::Cap;
use ebbpool::{Clock, Evictor, Lru};
use ebbpool_benches::Table;
use ebbpool_lirs::Lirs;
use foyer_memory::LruConfig;

use self::peers::{Contender, Foyer, Moka, Quick, ebbpool};

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

/// Bytes a block once every block has been replaced twice. Tables grow by doubling, so this is the
/// mean over sizes that span one doubling.
fn bytes_a_block<C: Contender>(new: impl Fn(u64) -> C) -> f64 {
    let sizes = [125_000, 150_000, 180_000, 210_000];
    let measure = |blocks| {
        let before = ALLOCATOR.allocated();
        let _cache = new(blocks).filled(3 * blocks);
        (ALLOCATOR.allocated() - before) as f64 / blocks as f64
    };
    sizes.into_iter().map(measure).sum::<f64>() / sizes.len() as f64
}

fn ours<E: Evictor + Default>() -> f64 {
    bytes_a_block(|blocks| ebbpool::<u64>(blocks, E::default()))
}

fn main() {
    let mut table = Table::new("cache_bytes");
    let foyer = ("foyer LRU", bytes_a_block(|n| Foyer::<u64>::new(n, LruConfig::default())));
    let moka = ("moka", bytes_a_block(Moka::<u64>::new));
    let clock = ("Clock", ours::<Clock>());
    for ours in [clock, ("Lru", ours::<Lru>()), ("Lirs", ours::<Lirs>())] {
        let row = table.row(format!("Bytes a block, {}", ours.0));
        row.figures("B", [ours, foyer, moka]);
    }
    let quick = ("quick_cache", bytes_a_block(Quick::<u64>::new));
    table.row("Bytes a block, beside the smallest").figures("B", [clock, quick]);
    table.finish();
}
