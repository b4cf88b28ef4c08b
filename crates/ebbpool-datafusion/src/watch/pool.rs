//! Headroom for the operators that copy what they have reserved.

use std::fmt;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};

use super::steps::{Step, Watch};
use crate::version;

/// Parts of the names of such consumers. An aggregation doubles its tables, a join concatenates
/// one input and a top-k compacts its rows, each without asking. Sorts reserve for their copies.
const COPYING: [&str; 4] = ["Aggregate", "Join", "TopK", "RecursiveQuery"];

/// Grants what its inner pool grants, if there is also headroom for the consumer's next step.
#[derive(Debug)]
pub(crate) struct WatchedPool {
    pub(crate) inner: Arc<dyn MemoryPool>,
    pub(crate) watch: Arc<Watch>,
}

/// The step that `consumer` may take, if it is one that copies.
fn step(consumer: &MemoryConsumer) -> Option<Step> {
    let copies = COPYING.iter().any(|part| consumer.name().contains(part));
    copies.then(|| Step::Consumer(consumer.id()))
}

impl MemoryPool for WatchedPool {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.inner.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.inner.unregister(consumer);
    }

    fn grow(&self, asker: &MemoryReservation, bytes: usize) {
        self.inner.grow(asker, bytes);
        if let Some(step) = step(asker.consumer()) {
            self.watch.record(step, |size| size.saturating_add(bytes as u64));
        }
    }

    fn shrink(&self, asker: &MemoryReservation, bytes: usize) {
        self.inner.shrink(asker, bytes);
        if let Some(step) = step(asker.consumer()) {
            self.watch.reduce(step, bytes as u64);
        }
    }

    fn try_grow(&self, asker: &MemoryReservation, bytes: usize) -> Result<()> {
        self.inner.try_grow(asker, bytes).inspect_err(|_| self.watch.note_refusal())?;
        let Some(step) = step(asker.consumer()) else { return Ok(()) };
        self.watch.resize(step, |size| size.saturating_add(bytes as u64)).map_err(|error| {
            self.inner.shrink(asker, bytes);
            version::refusal_for(asker.consumer(), error)
        })
    }

    fn reserved(&self) -> usize {
        self.inner.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.inner.memory_limit()
    }
}

impl fmt::Display for WatchedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
    }
}
