//! DataFusion's own calls through the adapter, beside its stock pools.

use std::fmt;
use std::hint::black_box;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use datafusion_execution::memory_pool::{
    GreedyMemoryPool, MemoryConsumer, MemoryPool, MemoryReservation, TrackConsumersPool,
};
use ebbpool_benches::{Table, on_threads, thread_counts};
use ebbpool_datafusion::Budget;

const BUDGET: usize = 16 << 30;
const REQUEST: usize = 4 << 10;

/// Counts nothing, which leaves only what DataFusion's `MemoryReservation` does around any pool.
#[derive(Debug)]
struct NoPool;

impl MemoryPool for NoPool {
    fn name(&self) -> &str {
        "none"
    }

    fn grow(&self, _: &MemoryReservation, _: usize) {}

    fn shrink(&self, _: &MemoryReservation, _: usize) {}

    fn try_grow(&self, _: &MemoryReservation, _: usize) -> datafusion_common::Result<()> {
        Ok(())
    }

    fn reserved(&self) -> usize {
        0
    }
}

impl fmt::Display for NoPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Each thread is one operator of the same query.
fn pairs(pool: &Arc<dyn MemoryPool>, threads: usize, ops: u64) -> Duration {
    on_threads(threads, ops, |_| {
        let memory = MemoryConsumer::new("sort").with_can_spill(true).register(pool);
        move |_| {
            memory.try_grow(black_box(REQUEST)).unwrap();
            memory.shrink(black_box(REQUEST));
        }
    })
}

fn main() {
    let mut table = Table::new("adapter");
    for (threads, label) in thread_counts(&[1, 2, 8]) {
        let ours = Budget::new(BUDGET as u64).unwrap().memory_pool("query");
        let named = NonZero::new(5).unwrap();
        let greedy = Arc::new(GreedyMemoryPool::new(BUDGET)) as _;
        let theirs = Arc::new(TrackConsumersPool::new(GreedyMemoryPool::new(BUDGET), named)) as _;
        table
            .row(format!("Pair through the DataFusion adapter, {label}"))
            .contender("ebbpool", |ops| pairs(&ours, threads, ops))
            .contender("GreedyMemoryPool", |ops| pairs(&greedy, threads, ops))
            .contender("TrackConsumersPool", |ops| pairs(&theirs, threads, ops))
            .headline()
            .time();
    }
    let none = Arc::new(NoPool) as _;
    table.row("Pair with no pool, 1 thread").contender("none", |ops| pairs(&none, 1, ops)).time();
    table.finish();
}
