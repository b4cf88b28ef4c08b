//! What both examples do under their limit.

use ebbpool::stats::ByteSize;
use ebbpool::{KIB, Lru, MIB, MemoryManager};

pub(crate) const LIMIT: u64 = 256 * MIB;
const BLOCK: u64 = 16 * KIB;

/// Fills a cache, takes half of the limit without reporting it, and frees that again.
pub(crate) fn run(manager: &MemoryManager) {
    let (cache, monitor) = (manager.cache(Lru::default()), manager.monitor().unwrap());
    let block = || vec![1_u8; BLOCK as usize];
    let report = |when| {
        monitor.refresh();
        let (process, usage) = (monitor.usage(), manager.usage());
        let [used, budget] = [process.used, usage.budget].map(ByteSize);
        println!("{when}: the process uses {used}, and the budget is {budget}");
        assert!(process.used <= LIMIT);
        usage.budget
    };

    (0..LIMIT / BLOCK).for_each(|key| _ = cache.insert(key, block()));
    let before = report("with a full cache");
    let burst: Vec<_> = (0..LIMIT / 2 / BLOCK).map(|_| block()).collect();
    let during = report("during the burst");
    drop(burst);
    let after = report("after the burst");
    // Without the hook, the budget would stay down: the allocator would keep the burst's pages.
    assert!(during < before / 2 && after > before / 4 * 3);
}
