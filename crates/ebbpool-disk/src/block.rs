//! Bytes that are written and read whole.

use std::fmt;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use twox_hash::XxHash3_64;

use crate::error::Error;
use crate::space::Extent;
use crate::store::Store;

/// Bytes on disk, from [`Disk::write`](crate::Disk::write).
///
/// Dropping it returns its quota. If it was the last in its file, that also closes the file, so
/// drop it outside locks that others need.
#[must_use = "the block is deleted as soon as this is dropped"]
pub struct Block {
    store: Arc<Store>,
    /// Shorter in total than `len` if and only if the block is compressed.
    extents: Box<[Extent]>,
    len: usize,
    /// The hash of the extents. Kept here, it also catches bytes that another block left.
    checksum: u64,
}

impl Block {
    pub(crate) fn write(store: &Arc<Store>, bytes: &[u8]) -> Result<Self, Error> {
        let compressed = store.lz4.then(|| lz4_flex::block::compress(bytes));
        let stored = compressed.as_deref().filter(|lz4| lz4.len() < bytes.len()).unwrap_or(bytes);
        let extents = store.write(stored)?;
        let checksum = XxHash3_64::oneshot(stored);
        Ok(Self { store: Arc::clone(store), extents, len: bytes.len(), checksum })
    }

    /// The number of bytes that were written, and that a read gives back.
    pub fn len(&self) -> u64 {
        self.len as u64
    }

    /// Whether no bytes were written.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes charged to the quota: [`len`](Self::len), or fewer after compression.
    pub fn stored_len(&self) -> u64 {
        self.extents.iter().map(|extent| extent.len).sum()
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
        buffer.clear();
        buffer.reserve_exact(self.len);
        self.decode(buffer).map_err(|cause| {
            buffer.clear();
            Error::from_io(&self.store.folder, cause)
        })
    }

    fn decode(&self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let stored_len = self.stored_len() as usize;
        if stored_len == self.len {
            return self.read_checked(buffer);
        }
        let mut compressed = Vec::with_capacity(stored_len);
        self.read_checked(&mut compressed)?;
        buffer.resize(self.len, 0);
        match lz4_flex::block::decompress_into(&compressed, buffer) {
            Ok(len) if len == self.len => Ok(()),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }

    fn read_checked(&self, buffer: &mut Vec<u8>) -> io::Result<()> {
        self.store.read(&self.extents, buffer)?;
        if XxHash3_64::oneshot(buffer) != self.checksum {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok(())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // The extents, and with them any emptied file, are dropped after the lock is released.
        self.store.space.lock().free(&self.extents);
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("len", &self.len)
            .field("stored_len", &self.stored_len())
            .finish_non_exhaustive()
    }
}
