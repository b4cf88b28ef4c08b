//! What the handles of one disk share: the quota, the space, and the I/O on its extents.

use std::io;
use std::path::Path;
use std::sync::Arc;

use ebbpool_sync::Mutex;

use crate::error::Error;
use crate::segment;
use crate::space::{Extent, Space};

#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) folder: Arc<Path>,
    pub(crate) quota: u64,
    pub(crate) lz4: bool,
    /// Held for bookkeeping only: files are created, read, written and closed outside it.
    pub(crate) space: Mutex<Space>,
    #[cfg(feature = "faults")]
    pub(crate) faults: crate::fault::Faults,
}

/// Space that is being written. It goes back unless its extents are taken.
struct Pending<'a> {
    store: &'a Store,
    extents: Box<[Extent]>,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if !self.extents.is_empty() {
            self.store.space.lock().abandon(&self.extents);
        }
    }
}

impl Store {
    /// Charges and writes `bytes`. The caller frees the extents.
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<Box<[Extent]>, Error> {
        let mut pending = self.allocate(bytes.len() as u64)?;
        self.write_extents(&pending.extents, bytes)
            .map_err(|cause| Error::from_io(&self.folder, cause))?;
        self.space.lock().commit(&pending.extents);
        Ok(std::mem::take(&mut pending.extents))
    }

    /// Appends the bytes in `extents` to `buffer`.
    pub(crate) fn read(&self, extents: &[Extent], buffer: &mut Vec<u8>) -> io::Result<()> {
        #[cfg(feature = "faults")]
        self.faults.strike(crate::Operation::Read, extents, &self.folder)?;
        extents.iter().try_for_each(|extent| {
            let file = extent.segment.open(&self.folder)?;
            segment::read_exact(file, buffer, extent.offset, extent.len as usize)
        })
    }

    fn allocate(&self, needed: u64) -> Result<Pending<'_>, Error> {
        let mut space = self.space.lock();
        let used = space.used();
        if needed > self.quota - used {
            return Err(Error::Quota { needed, used, quota: self.quota });
        }
        Ok(Pending { store: self, extents: space.allocate(needed) })
    }

    fn write_extents(&self, extents: &[Extent], mut bytes: &[u8]) -> io::Result<()> {
        for extent in extents {
            let (part, rest) = bytes.split_at(extent.len as usize);
            segment::write_all(extent.segment.open(&self.folder)?, part, extent.offset)?;
            bytes = rest;
        }
        #[cfg(feature = "faults")]
        self.faults.strike(crate::Operation::Write, extents, &self.folder)?;
        Ok(())
    }
}
