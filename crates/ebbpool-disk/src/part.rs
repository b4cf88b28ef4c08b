//! The parts of a cached block that is still being written.

use std::sync::Arc;
use std::{fmt, mem};

use crate::allocator::{Allocator, Priority};
use crate::error::Error;
use crate::record::Record;
use crate::store::Store;

/// Bytes from [`CacheArea::write_part`](crate::CacheArea::write_part), which may have no other copy.
///
/// They are never evicted, and never make a spill fail on the quota either. A spill that needs their
/// room passes the quota by up to their size, and caches can write nothing until that is undone.
#[must_use = "the part is deleted as soon as this is dropped"]
pub struct BlockPart {
    store: Arc<Store>,
    record: Record,
}

impl BlockPart {
    pub(crate) fn write(store: &Arc<Store>, bytes: &[u8]) -> Result<Self, Error> {
        let record = store.write(bytes, Priority::Cache, |allocator, record| {
            allocator.part_bytes += record.stored_len();
            record
        })?;
        Ok(Self { store: Arc::clone(store), record })
    }

    /// Reads the bytes back.
    ///
    /// # Errors
    ///
    /// As [`Block::read`](crate::Block::read).
    pub fn read(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.store.read(&self.record, &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn is_in(&self, store: &Arc<Store>) -> bool {
        Arc::ptr_eq(&self.store, store)
    }

    /// Hands the duty to free the part's space over to the caller.
    pub(crate) fn take_record(&mut self, allocator: &mut Allocator) -> Record {
        allocator.part_bytes -= self.record.stored_len();
        mem::take(&mut self.record)
    }
}

impl Drop for BlockPart {
    fn drop(&mut self) {
        if !self.record.extents.is_empty() {
            let store = Arc::clone(&self.store);
            let mut allocator = store.allocator.lock();
            let record = self.take_record(&mut allocator);
            allocator.space.free(&record.extents);
            store.trim(allocator);
        }
    }
}

impl fmt::Debug for BlockPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockPart").field("len", &self.record.len).finish_non_exhaustive()
    }
}
