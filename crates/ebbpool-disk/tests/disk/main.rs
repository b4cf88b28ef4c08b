//! The disk through its public interface.

mod blocks;
mod cached;
mod device;
mod faults;
mod folder;
mod spill_files;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use ebbpool_disk::{CacheArea, CachedBlock, Disk, DiskBuilder, EvictionListener};

fn builder() -> DiskBuilder {
    Disk::builder(std::env::temp_dir())
}

/// Bytes that do not compress.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[derive(Default)]
struct Log(Mutex<Vec<u32>>);

impl EvictionListener for Log {
    fn evicted(&self, tag: u32) {
        self.0.lock().unwrap().push(tag);
    }
}

/// A cache that only notes which of its blocks are evicted.
struct Client {
    area: CacheArea,
    log: Arc<Log>,
}

impl Client {
    fn new(disk: &Disk) -> Self {
        let log = Arc::new(Log::default());
        Self { area: disk.cache_area(Arc::<Log>::downgrade(&log)), log }
    }

    /// Writes a block for each tag, of noise that has the tag as its seed.
    fn fill(&self, tags: Range<u32>, len: usize) -> Vec<CachedBlock> {
        tags.map(|tag| self.area.write(&noise(tag.into(), len), tag).unwrap()).collect()
    }

    /// The tags evicted since the last call.
    fn evicted(&self) -> Vec<u32> {
        std::mem::take(&mut self.log.0.lock().unwrap())
    }
}
