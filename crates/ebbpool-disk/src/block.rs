//! Bytes that are written and read whole.

use std::sync::Arc;
use std::{fmt, mem};

use crate::allocator::Priority;
use crate::error::Error;
use crate::record::Record;
use crate::store::Store;

/// Bytes on disk, from [`Disk::write`](crate::Disk::write). They are never evicted.
///
/// Dropping it returns its quota. That may also return space to the file system, so drop it
/// outside locks that others need.
#[must_use = "the block is deleted as soon as this is dropped"]
pub struct Block {
    store: Arc<Store>,
    record: Record,
}

impl Block {
    pub(crate) fn write(store: &Arc<Store>, bytes: &[u8]) -> Result<Self, Error> {
        let record = store.write(bytes, Priority::Work, |_, record| record)?;
        Ok(Self { store: Arc::clone(store), record })
    }

    /// The number of bytes that were written, and that a read gives back.
    pub fn len(&self) -> u64 {
        self.record.len as u64
    }

    /// Whether no bytes were written.
    pub fn is_empty(&self) -> bool {
        self.record.len == 0
    }

    /// The bytes charged to the quota: [`len`](Self::len), or fewer after compression.
    pub fn stored_len(&self) -> u64 {
        self.record.stored_len()
    }

    /// Reads the bytes back. Any number of threads may read at once.
    ///
    /// # Errors
    ///
    /// [`Error::Damaged`] if they are not the bytes that were written, or [`Error::Io`].
    pub fn read(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.read_into(&mut bytes)?;
        Ok(bytes)
    }

    /// Replaces the contents of `buffer` with the block's bytes, or with nothing on an error.
    pub(crate) fn read_into(&self, buffer: &mut Vec<u8>) -> Result<(), Error> {
        self.store.read(&self.record, buffer)
    }

    /// Drops blocks of one disk together, so that no hole is punched in a file that then closes.
    pub(crate) fn drop_all(blocks: Vec<Self>) {
        let Some(store) = blocks.first().map(|block| Arc::clone(&block.store)) else { return };
        for mut block in blocks {
            let record = mem::take(&mut block.record);
            store.allocator.lock().space.free(&record.extents);
        }
        store.trim(store.allocator.lock());
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if !self.record.extents.is_empty() {
            let mut allocator = self.store.allocator.lock();
            allocator.space.free(&self.record.extents);
            self.store.trim(allocator);
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("len", &self.len())
            .field("stored_len", &self.stored_len())
            .finish_non_exhaustive()
    }
}
