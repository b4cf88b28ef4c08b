//! Hit ratios of memory and disk together, while a sort spills to the same disk, beside foyer's
//! hybrid cache.
//!
//! `cargo bench -p ebbpool-benches --no-default-features --features hybrid --bench hybrid [-- FOLDER]`
//!
//! The folder holds traces, as for `hit_ratio`. Without one, working sets that move are generated.

mod ours;
mod peer;
#[expect(dead_code, reason = "`hit_ratio` uses the rest")]
#[path = "../hit_ratio/traces.rs"]
mod traces;

use std::path::Path;

use ebbpool::{Clock, KIB, Lru, MIB};
use ebbpool_lirs::Lirs;

use self::traces::{Pattern, Trace, zipf};

const MEMORY: u64 = 16 * MIB;
const DISK: u64 = 4 * MEMORY;
/// A little under 16 KiB, so that foyer's header does not cost it another page on disk.
const BLOCK: u64 = 16 * KIB - 64;
/// What each sort sorts.
const SORT: u64 = MEMORY;
/// The memory that a fixed split sets aside for the sort.
const SORT_MEMORY: u64 = MEMORY / 8;
/// How many requests of each trace are made.
const REQUESTS: usize = 60_000;

/// Sizes are in blocks. Memory holds 1,028 of them, and the disk 4,112.
fn moving_working_sets() -> Vec<Trace> {
    let patterns: [(&str, Pattern); 8] = [
        ("2,000 blocks that jump", |rng, step| (step / 15_000, rng.u64(..2000))),
        ("4,000 blocks that jump", |rng, step| (step / 20_000, rng.u64(..4000))),
        ("3,000 blocks that slide", |rng, step| (0, step / 8 + rng.u64(..3000))),
        ("6,000 blocks that slide", |rng, step| (0, step / 8 + rng.u64(..6000))),
        ("A loop of 3,000 that jumps", |_, step| (step / 15_000, step % 3000)),
        ("Zipf that jumps", |rng, step| (step / 15_000, zipf(rng, 20_000))),
        ("Newest first", |rng, step| (0, 20_000 + step / 8 - zipf(rng, 20_000))),
        ("Zipf that jumps, with scans", |rng, step| match step / 2500 % 4 {
            3 => (u64::MAX, step),
            _ => (step / 20_000, zipf(rng, 10_000)),
        }),
    ];
    patterns.map(|(name, pattern)| Trace::generate(name, REQUESTS as u64, pattern)).into()
}

fn main() -> anyhow::Result<()> {
    let traces = match std::env::args().skip(1).find(|argument| argument != "--bench") {
        Some(folder) => traces::read_folder(Path::new(&folder))?,
        None => moving_working_sets(),
    };
    println!("Hit ratio in %. Each figure of foyer's is that of its best evictor and policy.\n");
    println!("| Trace | `Lru` | `Clock` | `Lirs` | foyer, fixed split | foyer, with no sort |");
    println!("| --- |{}", " --: |".repeat(5));
    let (mut sums, count) = ([0.0; 5], traces.len() as f64);
    let print_row = |name: &str, ratios: [f64; 5]| {
        println!("| {name} | {} |", ratios.map(|ratio| format!("{ratio:.1}")).join(" | "));
    };
    for Trace { name, keys, .. } in &traces {
        let keys = &keys[..REQUESTS.min(keys.len())];
        let hits = [
            ours::hits(keys, Lru::default())?,
            ours::hits(keys, Clock::default())?,
            ours::hits(keys, Lirs::default())?,
            peer::best_hits(keys, MEMORY - SORT_MEMORY, DISK - SORT)?,
            peer::best_hits(keys, MEMORY, DISK)?,
        ];
        let ratios = hits.map(|hits| 100.0 * hits as f64 / keys.len() as f64);
        print_row(name, ratios);
        sums = std::array::from_fn(|cache| sums[cache] + ratios[cache]);
    }
    print_row("**Mean**", sums.map(|sum| sum / count));
    Ok(())
}
