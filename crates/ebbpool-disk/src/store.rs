//! What the handles of one disk share, and the I/O that they do.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use ebbpool_sync::{Mutex, MutexGuard, Round, contain};

use crate::allocator::{Allocator, Eviction, Priority, Request, Step};
use crate::device::Device;
use crate::error::Error;
use crate::record::{Encoded, Record};
use crate::segment::{self, Extent, Extents};
use crate::space::Surplus;

#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) folder: Arc<Path>,
    pub(crate) quota: u64,
    pub(crate) lz4: bool,
    pub(crate) device: Device,
    /// Held for bookkeeping only: files are created, read, written and closed outside it, and
    /// listeners are called outside it.
    pub(crate) allocator: Mutex<Allocator>,
    #[cfg(feature = "faults")]
    pub(crate) faults: crate::fault::Faults,
}

/// Space that is being written. It goes back unless it is committed.
struct Pending<'a> {
    store: &'a Store,
    request: &'a Request,
    extents: Option<Extents>,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if let Some(extents) = &self.extents {
            let punched = extents.iter().all(|extent| extent.punch_hole().is_ok());
            let mut allocator = self.store.allocator.lock();
            let waiters = allocator.abandon(self.request, extents, punched);
            self.store.trim(allocator);
            waiters.iter().for_each(|waiter| waiter.notify());
        }
    }
}

impl Store {
    /// Charges and writes `bytes`. `keep` takes the record under the lock that ends the write, so
    /// a cached block is evictable by the time that a spill stops waiting for it.
    pub(crate) fn write<R>(
        &self,
        bytes: &[u8],
        priority: Priority,
        keep: impl FnOnce(&mut Allocator, Record) -> R,
    ) -> Result<R, Error> {
        let encoded = Encoded::new(bytes, self.lz4);
        let mut request = Request::new(encoded.bytes.len() as u64, priority);
        let extents = loop {
            let extents = self.allocate(&mut request)?;
            match self.write_extents(&request, extents, &encoded.bytes) {
                Ok(extents) => break extents,
                Err(Error::Full { .. }) if self.allocator.lock().retry_when_full(&mut request) => {}
                Err(error) => return Err(error),
            }
        };
        let mut allocator = self.allocator.lock();
        let waiters = allocator.commit(&request, &extents);
        let kept = keep(&mut allocator, encoded.written_to(extents));
        drop(allocator);
        waiters.iter().for_each(|waiter| waiter.notify());
        Ok(kept)
    }

    /// Replaces the contents of `buffer` with the record's bytes, or with nothing on an error.
    pub(crate) fn read(&self, record: &Record, buffer: &mut Vec<u8>) -> Result<(), Error> {
        buffer.clear();
        record.decode(buffer, |buffer| self.read_extents(&record.extents, buffer)).map_err(
            |cause| {
                buffer.clear();
                Error::from_io(&self.folder, cause)
            },
        )
    }

    /// Releases the lock, and returns to the file system the space that is no longer needed.
    pub(crate) fn trim<'a>(&'a self, mut allocator: MutexGuard<'a, Allocator>) {
        while let Some(surplus) = allocator.take_surplus() {
            drop(allocator);
            allocator = match surplus {
                Surplus::File(file) => {
                    file.truncate();
                    drop(file);
                    self.allocator.lock()
                }
                Surplus::Hole(extent) => {
                    let outcome = extent.punch_hole().map_err(|error| error.kind());
                    let mut allocator = self.allocator.lock();
                    allocator.space.can_punch &= outcome != Err(ErrorKind::Unsupported);
                    allocator.space.finish_punch(&extent, outcome.is_ok());
                    allocator
                }
            };
        }
    }

    fn allocate(&self, request: &mut Request) -> Result<Extents, Error> {
        let mut evictions = Vec::new();
        loop {
            let mut allocator = self.allocator.lock();
            let step = allocator.admit(request, &mut evictions);
            // After `admit`, so that a write reuses the space of its victims.
            self.trim(allocator);
            for Eviction { listener, tag } in evictions.drain(..) {
                contain(|| listener.upgrade().map(|listener| listener.evicted(tag)));
            }
            match step {
                Step::Write(extents) => return Ok(extents),
                Step::Repeat => {}
                Step::Expire(listener) => {
                    if contain(|| listener.upgrade().is_some_and(|it| it.expire())) == Some(true) {
                        request.expiry_round = Round::default();
                    }
                }
                Step::Measure => {
                    let headroom = self.device.headroom();
                    self.allocator.lock().set_headroom(headroom);
                }
                Step::Wait(signal) => signal.wait(),
                Step::OverQuota { used } => {
                    return Err(Error::Quota { needed: request.bytes, used, quota: self.quota });
                }
                Step::DeviceFull => return Err(Error::Full { folder: Arc::clone(&self.folder) }),
            }
        }
    }

    fn write_extents(
        &self,
        request: &Request,
        extents: Extents,
        mut bytes: &[u8],
    ) -> Result<Extents, Error> {
        let mut pending = Pending { store: self, request, extents: Some(extents) };
        let mut write = |extents: &[Extent]| {
            for extent in extents {
                let (part, rest) = bytes.split_at(extent.len as usize);
                segment::write_all(extent.segment.open(&self.folder)?, part, extent.offset)?;
                bytes = rest;
            }
            #[cfg(feature = "faults")]
            self.faults.strike(crate::Operation::Write, extents, &self.folder)?;
            Ok(())
        };
        write(pending.extents.as_deref().unwrap_or_default())
            .map_err(|cause| Error::from_io(&self.folder, cause))?;
        Ok(pending.extents.take().unwrap_or_default())
    }

    /// Appends the bytes in `extents` to `buffer`.
    fn read_extents(&self, extents: &[Extent], buffer: &mut Vec<u8>) -> io::Result<()> {
        #[cfg(feature = "faults")]
        self.faults.strike(crate::Operation::Read, extents, &self.folder)?;
        extents.iter().try_for_each(|extent| {
            let file = extent.segment.open(&self.folder)?;
            segment::read_exact(file, buffer, extent.offset, extent.len as usize)
        })
    }
}
