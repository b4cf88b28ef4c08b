//! Streams of any length, stored as a list of blocks of one buffer each.

use std::fmt;
use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;

use crate::block::Block;
use crate::error::Error;
use crate::store::Store;

/// Writes a [`SpillFile`]. It buffers, so it needs no `BufWriter`.
///
/// A failed write deletes all that was written, and every later call repeats its error: a file
/// with a piece missing cannot be finished.
#[must_use = "what is written is deleted unless `finish` is called"]
pub struct SpillWriter {
    store: Arc<Store>,
    blocks: Result<Vec<Block>, Error>,
    /// Shorter than `block_len`. It has no capacity before the first write or after a failure.
    buffer: Vec<u8>,
    block_len: usize,
}

impl SpillWriter {
    pub(crate) fn new(store: Arc<Store>, block_len: usize) -> Self {
        Self { store, blocks: Ok(Vec::new()), buffer: Vec::new(), block_len }
    }

    /// Writes what is still buffered, and frees the buffer.
    ///
    /// # Errors
    ///
    /// As [`Disk::write`](crate::Disk::write), from this call or an earlier one.
    pub fn finish(mut self) -> Result<SpillFile, Error> {
        if !self.buffer.is_empty() {
            self.write_buffer()?;
        }
        let mut blocks = self.blocks?;
        blocks.shrink_to_fit();
        Ok(SpillFile { blocks })
    }

    #[cold]
    fn write_blocks(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.flush()?;
        self.buffer.try_reserve_exact(self.block_len - self.buffer.len())?;
        while !bytes.is_empty() {
            let room = self.block_len - self.buffer.len();
            let (part, rest) = bytes.split_at(room.min(bytes.len()));
            bytes = rest;
            if part.len() == self.block_len {
                self.write_block(part)?;
                continue;
            }
            self.buffer.extend_from_slice(part);
            if part.len() == room {
                self.write_buffer()?;
            }
        }
        Ok(())
    }

    fn write_buffer(&mut self) -> Result<(), Error> {
        let mut buffer = std::mem::take(&mut self.buffer);
        self.write_block(&buffer)?;
        buffer.clear();
        self.buffer = buffer;
        Ok(())
    }

    fn write_block(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let blocks = self.blocks.as_mut().map_err(|error| error.clone())?;
        let block = Block::write(&self.store, bytes);
        block.map(|block| blocks.push(block)).inspect_err(|error| {
            self.blocks = Err(error.clone());
            self.buffer = Vec::new();
        })
    }
}

impl Write for SpillWriter {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() < self.buffer.capacity() - self.buffer.len() {
            self.buffer.extend_from_slice(bytes);
            return Ok(());
        }
        self.write_blocks(bytes)
    }

    /// Only reports an earlier failure: nothing can be read before [`finish`](Self::finish).
    fn flush(&mut self) -> io::Result<()> {
        self.blocks.as_ref().map(drop).map_err(|error| error.clone().into())
    }
}

/// A finished stream on disk. It holds no buffer and no file descriptor of its own.
///
/// Dropping it returns its quota, as for a [`Block`].
#[must_use = "the file is deleted as soon as this is dropped"]
pub struct SpillFile {
    blocks: Vec<Block>,
}

impl SpillFile {
    /// The number of bytes that were written.
    pub fn len(&self) -> u64 {
        self.blocks.iter().map(Block::len).sum()
    }

    /// Whether no bytes were written.
    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// The bytes charged to the quota: [`len`](Self::len), or fewer after compression.
    pub fn stored_len(&self) -> u64 {
        self.blocks.iter().map(Block::stored_len).sum()
    }

    /// Reads from the start. There may be any number of readers at once.
    pub fn reader(&self) -> SpillReader<'_> {
        SpillReader::new(Unread::Borrowed(self.blocks.iter()))
    }

    /// Reads once, returning the quota as it goes, so that a merge needs no room for a second
    /// copy of its runs.
    pub fn into_reader(mut self) -> SpillReader<'static> {
        SpillReader::new(Unread::Owned(std::mem::take(&mut self.blocks).into_iter()))
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        Block::drop_all(std::mem::take(&mut self.blocks));
    }
}

enum Unread<'a> {
    Borrowed(std::slice::Iter<'a, Block>),
    Owned(std::vec::IntoIter<Block>),
}

impl Unread<'_> {
    fn first(&self) -> Option<&Block> {
        match self {
            Self::Borrowed(blocks) => blocks.as_slice().first(),
            Self::Owned(blocks) => blocks.as_slice().first(),
        }
    }

    fn advance(&mut self) {
        match self {
            Self::Borrowed(blocks) => drop(blocks.next()),
            Self::Owned(blocks) => drop(blocks.next()),
        }
    }
}

/// Reads a [`SpillFile`]. It buffers, so it needs no `BufReader`.
///
/// Each buffer is checked before any of it is handed out. A read that fails skips nothing: the
/// next one tries the same bytes again.
pub struct SpillReader<'a> {
    unread: Unread<'a>,
    buffer: Vec<u8>,
    consumed: usize,
}

impl<'a> SpillReader<'a> {
    fn new(unread: Unread<'a>) -> Self {
        Self { unread, buffer: Vec::new(), consumed: 0 }
    }

    #[cold]
    fn refill(&mut self) -> io::Result<()> {
        if let Some(block) = self.unread.first() {
            self.consumed = 0;
            block.read_into(&mut self.buffer)?;
            self.unread.advance();
        }
        Ok(())
    }
}

impl BufRead for SpillReader<'_> {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.buffer.len() {
            self.refill()?;
        }
        Ok(&self.buffer[self.consumed..])
    }

    #[inline]
    fn consume(&mut self, amount: usize) {
        self.consumed += amount.min(self.buffer.len() - self.consumed);
    }
}

impl Read for SpillReader<'_> {
    #[inline]
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(out)?;
        self.consumed += len;
        Ok(len)
    }
}

impl fmt::Debug for SpillWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillWriter")
            .field("error", &self.blocks.as_ref().err())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for SpillFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillFile").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for SpillReader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillReader").finish_non_exhaustive()
    }
}
