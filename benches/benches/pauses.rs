//! The longest single call on a cache of five million blocks, as it fills, churns, ebbs and is cleared.

use std::thread;
use std::time::{Duration, Instant};

use ebbpool::{Cache, Clock, Evictor, Lru, MemoryManager};
use ebbpool_lirs::Lirs;

const BLOCKS: u64 = 5_000_000;

fn time(call: impl FnOnce()) -> Duration {
    let start = Instant::now();
    call();
    start.elapsed()
}

fn longest(keys: std::ops::Range<u64>, call: impl Fn(u64)) -> Duration {
    keys.map(|key| time(|| call(key))).max().unwrap_or_default()
}

/// The longest look-up or removal while another thread does `work`.
fn longest_beside(cache: &Cache<u64, u64>, work: impl FnOnce() + Send) -> Duration {
    thread::scope(|scope| {
        let (work, mut longest) = (scope.spawn(work), Duration::ZERO);
        while !work.is_finished() {
            longest = longest.max(time(|| drop(cache.get(&fastrand::u64(..2 * BLOCKS)))));
            longest = longest.max(time(|| _ = cache.remove(&u64::MAX)));
        }
        longest
    })
}

fn row(name: &str, evictor: impl Evictor) {
    let manager = MemoryManager::new(BLOCKS).unwrap();
    let cache = manager.cache(evictor);
    let insert = |key| cache.insert_weighted(key, key, 1).unwrap();
    let mut work = manager.task("query").reservation("sort");
    let pauses = [
        longest(0..BLOCKS, insert),
        longest(0..2 * BLOCKS, |key| drop(cache.get(&(key % BLOCKS)))),
        longest(BLOCKS..BLOCKS + BLOCKS / 4, insert),
        longest_beside(&cache, || work.grow(BLOCKS / 2).unwrap()),
        longest_beside(&cache, || cache.clear()),
    ];
    let cells = pauses.map(|pause| format!("{:.1}", pause.as_secs_f64() * 1e3));
    println!("| `{name}` | {} |", cells.join(" | "));
}

fn main() {
    println!("| ms | Insert, filling | Hit | Insert, evicting | Beside an ebb | Beside `clear` |");
    println!("| --- | --: | --: | --: | --: | --: |");
    row("Clock", Clock::default());
    row("Lru", Lru::default());
    row("Lirs", Lirs::default());
}
