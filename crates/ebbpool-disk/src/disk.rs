//! The handle to a folder and its quota.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use ebbpool_sync::Mutex;

use crate::allocator::Allocator;
use crate::block::Block;
use crate::cached::CacheArea;
use crate::device::{Device, Gauge};
use crate::error::Error;
use crate::queue::EvictionListener;
use crate::spill::SpillWriter;
use crate::store::Store;

/// Temporary space in a folder, under a quota. Clones share both.
///
/// Reads and writes block their own thread. Blocks and spill files stay readable after the `Disk`
/// is dropped. Cached blocks fill the space that they leave, and are evicted for them.
#[derive(Clone)]
pub struct Disk {
    store: Arc<Store>,
}

impl Disk {
    /// The bytes that a spill file's writer, and each of its readers, buffers by default.
    pub const SPILL_BUFFER: usize = 64 << 10;

    /// A disk in `folder` with no quota and no compression.
    ///
    /// # Errors
    ///
    /// As [`DiskBuilder::build`].
    pub fn new(folder: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::builder(folder).build()
    }

    /// The system's temporary folder. Unlike [`std::env::temp_dir`], it takes an empty `TMPDIR` for
    /// one that is not set.
    pub fn temp_dir() -> PathBuf {
        Some(std::env::temp_dir()).filter(is_named).unwrap_or_else(|| "/tmp".into())
    }

    /// Starts to configure a disk in `folder`, which other disks and processes may share. An empty
    /// path stands for [`temp_dir`](Self::temp_dir).
    pub fn builder(folder: impl Into<PathBuf>) -> DiskBuilder {
        DiskBuilder {
            folder: Some(folder.into()).filter(is_named).unwrap_or_else(Self::temp_dir),
            quota: u64::MAX,
            margin: None,
            gauge: None,
            lz4: false,
            #[cfg(feature = "faults")]
            faults: crate::fault::Faults::default(),
        }
    }

    /// Writes `bytes` as one block, which is never evicted. It evicts cached blocks if it must.
    ///
    /// # Errors
    ///
    /// [`Error::Quota`], [`Error::Full`] or [`Error::Io`]. Nothing stays charged.
    pub fn write(&self, bytes: &[u8]) -> Result<Block, Error> {
        Block::write(&self.store, bytes)
    }

    /// Starts a spill file with a buffer of [`SPILL_BUFFER`](Self::SPILL_BUFFER) bytes.
    pub fn spill(&self) -> SpillWriter {
        self.spill_with_buffer(Self::SPILL_BUFFER)
    }

    /// Starts a spill file whose writer and readers each buffer `bytes`, or one byte if that is 0.
    ///
    /// Larger buffers mean fewer system calls; smaller ones let a merge read more runs at once.
    pub fn spill_with_buffer(&self, bytes: usize) -> SpillWriter {
        SpillWriter::new(Arc::clone(&self.store), bytes.max(1))
    }

    /// Opens an area for one cache's blocks. `listener` hears of those that the disk evicts.
    pub fn cache_area(&self, listener: Weak<dyn EvictionListener>) -> CacheArea {
        CacheArea::new(Arc::clone(&self.store), listener)
    }

    /// The bytes charged to the quota: what is stored or being written, after compression.
    pub fn used(&self) -> u64 {
        self.store.allocator.lock().space.used()
    }

    /// The part of [`used`](Self::used) that is cached blocks, and so is available to a spill.
    pub fn cached(&self) -> u64 {
        self.store.allocator.lock().queue.bytes()
    }

    /// The most that [`used`](Self::used) can reach, unless a spill needs the room of a
    /// [`BlockPart`](crate::BlockPart).
    pub fn quota(&self) -> u64 {
        self.store.quota
    }

    /// The folder, as an absolute path.
    pub fn folder(&self) -> &Path {
        &self.store.folder
    }
}

fn is_named(folder: &impl AsRef<Path>) -> bool {
    !folder.as_ref().as_os_str().is_empty()
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk")
            .field("folder", &self.folder())
            .field("used", &self.used())
            .field("quota", &self.quota())
            .field("lz4", &self.store.lz4)
            .finish()
    }
}

/// The settings of a [`Disk`].
#[derive(Debug)]
#[must_use = "there is no disk until `build` is called"]
pub struct DiskBuilder {
    folder: PathBuf,
    quota: u64,
    margin: Option<u64>,
    gauge: Option<Gauge>,
    lz4: bool,
    #[cfg(feature = "faults")]
    faults: crate::fault::Faults,
}

impl DiskBuilder {
    /// Limits the bytes stored, after compression. There is no limit by default.
    ///
    /// The files also hold gaps that await reuse, and may be up to an eighth larger.
    pub fn quota(mut self, bytes: u64) -> Self {
        self.quota = bytes;
        self
    }

    /// How much of the device cached blocks leave free. Spills may use it.
    ///
    /// With a quota the default is 0. Without one it is a tenth of the device, or half of what is
    /// free when the disk is built if that is less.
    pub fn margin(mut self, bytes: u64) -> Self {
        self.margin = Some(bytes);
        self
    }

    /// Compresses whatever LZ4 makes smaller. Off by default.
    ///
    /// While a block is written or read, its compressed copy is in memory too.
    pub fn lz4(mut self, enabled: bool) -> Self {
        self.lz4 = enabled;
        self
    }

    /// Asks `hook` what goes wrong in each read and write. For tests; needs the `faults` feature.
    ///
    /// It runs on the caller's thread with no lock held, so it may also wait at a barrier to play
    /// a slow disk.
    ///
    /// ```
    /// use ebbpool_disk::{Disk, Error, Fault, Operation};
    ///
    /// let disk = Disk::builder(std::env::temp_dir())
    ///     .faults(|operation| (operation == Operation::Read).then_some(Fault::FlipByte))
    ///     .build()?;
    /// assert!(matches!(disk.write(b"bytes")?.read(), Err(Error::Damaged { .. })));
    /// # Ok::<(), Error>(())
    /// ```
    #[cfg(feature = "faults")]
    pub fn faults(
        mut self,
        hook: impl Fn(crate::Operation) -> Option<crate::Fault> + Send + Sync + 'static,
    ) -> Self {
        self.faults.0 = Some(Box::new(hook));
        self
    }

    /// Pretends that the device has `size` bytes, and asks `free` how many of them are free. For
    /// tests of the [margin](Self::margin); needs the `faults` feature.
    #[cfg(feature = "faults")]
    pub fn device(mut self, size: u64, free: impl Fn() -> u64 + Send + Sync + 'static) -> Self {
        self.gauge = Some(Gauge(Box::new(move || Some((size, free())))));
        self
    }

    /// Creates the folder if it is missing, and opens the first file in it.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] or [`Error::Full`] if the folder cannot be created or written to.
    pub fn build(self) -> Result<Disk, Error> {
        let (allocator, first_file) = Allocator::new(self.quota);
        let open = || {
            // Later files must land in the same place if the process changes directory.
            let folder = std::path::absolute(&self.folder)?;
            std::fs::create_dir_all(&folder)?;
            first_file.open(&folder)?;
            Ok(folder)
        };
        let folder = open().map_err(|cause| Error::from_io(&self.folder.into(), cause))?;
        let margin = self.margin.or((self.quota < u64::MAX).then_some(0));
        let device = Device::new(self.gauge.unwrap_or_else(|| Gauge::of(folder.clone())), margin);
        let store = Store {
            folder: folder.into(),
            quota: self.quota,
            lz4: self.lz4,
            device,
            allocator: Mutex::new(allocator),
            #[cfg(feature = "faults")]
            faults: self.faults,
        };
        Ok(Disk { store: Arc::new(store) })
    }
}
