use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::mem;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use bytes::Bytes;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SpillFile, SpillWriter};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tempfile::{NamedTempFile, TempPath};

use super::quota::Quota;
use crate::sharing::Share;

/// At least this is written for each time that the file is opened.
const CHUNK_BYTES: usize = 128 << 10;

/// A spill file that is open only during a read or a write.
pub(super) struct ClosedFile(Arc<Contents>);

struct Contents {
    path: TempPath,
    /// Release after a write, and Acquire before a read: a repartition does both at once.
    length: AtomicU64,
    quota: Arc<Quota>,
    share: Arc<Share>,
}

impl ClosedFile {
    pub(super) fn create(folder: &Path, quota: Arc<Quota>, share: Arc<Share>) -> io::Result<Self> {
        let path = NamedTempFile::new_in(folder)?.into_temp_path();
        Ok(Self(Arc::new(Contents { path, length: AtomicU64::new(0), quota, share })))
    }
}

impl Contents {
    fn append(&self, parts: [&[u8]; 2]) -> io::Result<()> {
        let bytes = parts.iter().map(|part| part.len() as u64).sum();
        self.quota.charge(bytes)?;
        let file = File::options().append(true).open(&self.path);
        if let Err(error) = file.and_then(|mut f| parts.iter().try_for_each(|p| f.write_all(p))) {
            self.quota.release(bytes);
            return Err(self.explain("write", &error));
        }
        self.length.fetch_add(bytes, Release);
        self.share.record_spill(bytes);
        Ok(())
    }

    fn read(&self, offset: u64, bytes: usize) -> io::Result<Bytes> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(offset))?;
        let mut chunk = vec![0; bytes];
        file.read_exact(&mut chunk)?;
        Ok(chunk.into())
    }

    fn explain(&self, verb: &str, error: &io::Error) -> io::Error {
        let path = self.path.display();
        io::Error::new(error.kind(), format!("cannot {verb} the spill file {path}: {error}"))
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        self.quota.release(*self.length.get_mut());
    }
}

impl SpillFile for ClosedFile {
    fn path(&self) -> Option<&Path> {
        Some(&self.0.path)
    }

    fn size(&self) -> Option<u64> {
        Some(self.0.length.load(Acquire))
    }

    fn read_stream(&self) -> Result<BoxStream<'static, Result<Bytes>>> {
        let next = async |(file, offset): (Arc<Contents>, u64)| {
            let bytes = (file.length.load(Acquire) - offset).min(file.share.read_bytes());
            if bytes == 0 {
                return io::Result::Ok(None);
            }
            let read = move || match file.read(offset, bytes as usize) {
                Ok(chunk) => Ok(Some((chunk, (file, offset + bytes)))),
                Err(error) => Err(file.explain("read", &error)),
            };
            tokio::task::spawn_blocking(read).await?
        };
        let chunks = stream::try_unfold((Arc::clone(&self.0), 0), next);
        Ok(chunks.map_err(DataFusionError::IoError).boxed())
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        Ok(Box::new(Writer { file: Arc::clone(&self.0), buffer: Vec::new() }))
    }
}

/// Unlike a `BufWriter` it holds no memory once flushed, as a repartition's many writers are.
struct Writer {
    file: Arc<Contents>,
    buffer: Vec<u8>,
}

impl Write for Writer {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.buffer.len() + data.len() < CHUNK_BYTES {
            self.buffer.extend_from_slice(data);
        } else {
            self.file.append([&self.buffer, data])?;
            self.buffer.clear();
        }
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let buffer = mem::take(&mut self.buffer);
        if buffer.is_empty() { Ok(()) } else { self.file.append([&buffer, &[]]) }
    }
}

impl SpillWriter for Writer {
    fn finish(&mut self) -> Result<()> {
        Ok(self.flush()?)
    }
}
