//! The stored form of some bytes: compressed if that helps, and checked when it is read.

use std::borrow::Cow;
use std::io::{self, ErrorKind};

use twox_hash::XxHash3_64;

use crate::segment::{Extent, Extents};

/// Bytes that are ready to be written.
pub(crate) struct Encoded<'a> {
    pub(crate) bytes: Cow<'a, [u8]>,
    len: usize,
    checksum: u64,
}

impl<'a> Encoded<'a> {
    pub(crate) fn new(original: &'a [u8], lz4: bool) -> Self {
        let compressed = lz4.then(|| lz4_flex::block::compress(original));
        let smaller = compressed.filter(|compressed| compressed.len() < original.len());
        let bytes = smaller.map_or(Cow::Borrowed(original), Cow::Owned);
        Self { len: original.len(), checksum: XxHash3_64::oneshot(&bytes), bytes }
    }

    pub(crate) fn written_to(&self, extents: Extents) -> Record {
        Record { extents, len: self.len, checksum: self.checksum }
    }
}

/// Where some bytes were written, and how to get them back. It does not free its extents.
#[derive(Debug, Default)]
pub(crate) struct Record {
    /// Shorter in total than `len` if and only if the bytes are compressed.
    pub(crate) extents: Extents,
    pub(crate) len: usize,
    /// The hash of the extents. Kept here, it also catches bytes that another record left.
    checksum: u64,
}

impl Record {
    pub(crate) fn stored_len(&self) -> u64 {
        self.extents.iter().map(|extent| extent.len).sum()
    }

    /// The memory that it owns.
    pub(crate) fn heap_bytes(&self) -> usize {
        if self.extents.spilled() { self.extents.capacity() * size_of::<Extent>() } else { 0 }
    }

    /// Fills an empty `buffer` with the original bytes. `read` appends the extents to a buffer.
    pub(crate) fn decode(
        &self,
        buffer: &mut Vec<u8>,
        read: impl FnOnce(&mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        let read_checked = |buffer: &mut Vec<u8>| {
            read(buffer)?;
            let intact = XxHash3_64::oneshot(buffer) == self.checksum;
            if intact { Ok(()) } else { Err(ErrorKind::InvalidData.into()) }
        };
        buffer.reserve_exact(self.len);
        let stored_len = self.stored_len() as usize;
        if stored_len == self.len {
            return read_checked(buffer);
        }
        let mut compressed = Vec::with_capacity(stored_len);
        read_checked(&mut compressed)?;
        buffer.resize(self.len, 0);
        match lz4_flex::block::decompress_into(&compressed, buffer) {
            Ok(len) if len == self.len => Ok(()),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }
}
