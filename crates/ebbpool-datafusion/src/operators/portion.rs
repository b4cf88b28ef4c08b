//! A memory pool for one of DataFusion's operators that runs inside one of ours.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::common::resources_err;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use ebbpool_sync::Mutex;

use super::work::Work;
use crate::context::with_pool;

#[derive(Debug)]
pub(super) struct Portion {
    /// What we have reserved for the operator. It gets any more from the query's pool.
    reserved: usize,
    most: usize,
    used: Mutex<usize>,
    /// The next request is then for a table that has been emptied. Relaxed: `used` is locked.
    has_refused: AtomicBool,
    more: MemoryReservation,
}

impl Portion {
    pub(super) fn new(work: &Work, operator: &str) -> Self {
        let consumer = MemoryConsumer::new(format!("{operator}[{}]", work.partition));
        let more = consumer.with_can_spill(true).register(work.context.memory_pool());
        Self { reserved: 0, most: usize::MAX, used: Mutex::new(0), has_refused: false.into(), more }
    }

    pub(super) fn reserved(self, bytes: u64) -> Self {
        Self { reserved: bytes as usize, ..self }
    }

    pub(super) fn at_most(self, bytes: u64) -> Self {
        Self { most: bytes as usize, ..self }
    }

    pub(super) fn context(self, work: &Work) -> Arc<TaskContext> {
        with_pool(&work.context, Arc::new(self))
    }

    fn change(&self, size: impl FnOnce(usize) -> usize) {
        let mut used = self.used.lock();
        *used = size(*used);
        self.more.resize(used.saturating_sub(self.reserved));
    }
}

impl MemoryPool for Portion {
    fn name(&self) -> &str {
        "ebbpool"
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.change(|used| used.saturating_add(bytes));
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.change(|used| used.saturating_sub(bytes));
    }

    fn try_grow(&self, asker: &MemoryReservation, bytes: usize) -> Result<()> {
        let mut used = self.used.lock();
        let size = used.saturating_add(bytes);
        if !self.has_refused.swap(false, Relaxed) && size > self.most && *used > 0 {
            self.has_refused.store(true, Relaxed);
            return resources_err!("{} may hold only {} bytes", asker.consumer().name(), self.most);
        }
        self.more.try_resize(size.saturating_sub(self.reserved))?;
        *used = size;
        Ok(())
    }

    fn reserved(&self) -> usize {
        *self.used.lock()
    }
}

impl fmt::Display for Portion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
