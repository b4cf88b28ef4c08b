//! DataFusion's own calls through the adapter, beside the stock pool that also names its consumers.

use std::hint::black_box;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use datafusion_execution::memory_pool::{
    GreedyMemoryPool, MemoryConsumer, MemoryPool, TrackConsumersPool,
};
use ebbpool_benches::{Table, on_threads, thread_counts};
use ebbpool_datafusion::Budget;

const BUDGET: usize = 16 << 30;
const REQUEST: usize = 4 << 10;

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
        let theirs = Arc::new(TrackConsumersPool::new(GreedyMemoryPool::new(BUDGET), named)) as _;
        table
            .row(format!("Pair through the DataFusion adapter, {label}"))
            .contender("ebbpool", |ops| pairs(&ours, threads, ops))
            .contender("TrackConsumersPool", |ops| pairs(&theirs, threads, ops))
            .goal(1.5, 3.0)
            .time();
    }
    table.finish();
}
