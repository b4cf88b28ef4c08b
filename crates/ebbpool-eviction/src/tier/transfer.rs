//! Encoding values to the disk, and decoding them again.

use std::hash::Hash;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use ebbpool_disk::{BlockPart, CacheArea, CachedBlock, Disk, EvictionListener};
use ebbpool_pool::Pool;
use ebbpool_sync::contain;

use super::copy::{CopyExpiry, DiskCopy, StorageLevel, Streamed};
use super::deadlines::QUEUE_BYTES;
use crate::expiry::{Lifetime, NEVER, NextExpiry};
use crate::table::KeyHash;
use crate::weigh::key_heap_bytes;
use crate::{CacheError, Codec};

/// What a copy takes besides its own size: its counts, its allocator's header and its place in the
/// index.
const BOOKKEEPING_BYTES: usize = 48;
/// The index of a disk's first blocks is not charged, up to this part of the pool's storage...
const EXEMPT_SHARE: u64 = 32;
/// ...or this many bytes, if that is more. So work can take the whole budget and leave some.
const EXEMPT_BYTES: u64 = 64 << 10;

/// A run of the items of a block that is being streamed. The disk does not evict it.
pub(crate) struct Part {
    block: BlockPart,
    /// What the items are charged when they are in memory.
    pub(crate) weight: u64,
}

/// A cache's area of a disk, and its codec. Nothing here may be called under a lock.
pub(crate) struct Tier<V> {
    pub(crate) area: CacheArea,
    codec: Box<dyn Codec<V>>,
    pool: Pool,
    /// The pool's time when a block was last written or read. Relaxed: it only ranks the cache.
    pub(crate) last_use: AtomicU64,
    /// Of the blocks on disk.
    pub(crate) next_expiry: NextExpiry,
    pub(crate) writes: AtomicU64,
    pub(crate) reads: AtomicU64,
    pub(crate) failures: AtomicU64,
}

impl<V: 'static> Tier<V> {
    pub(crate) fn new(
        (disk, codec): (Disk, Box<dyn Codec<V>>),
        pool: Pool,
        listener: Weak<dyn EvictionListener>,
    ) -> Self {
        let area = disk.cache_area(listener);
        Self {
            area,
            codec,
            pool,
            last_use: 0.into(),
            next_expiry: NextExpiry::new(),
            writes: 0.into(),
            reads: 0.into(),
            failures: 0.into(),
        }
    }

    /// Writes a value whole.
    pub(crate) fn write<K: Hash>(
        &self,
        (key, hash): (K, KeyHash),
        value: &V,
        metadata: (u64, StorageLevel, Option<Lifetime>),
    ) -> Result<Arc<DiskCopy<K, V>>, CacheError> {
        let block = self.encode(value, |bytes| self.area.write(bytes, hash.into()))?;
        Ok(self.describe((key, hash), metadata, block, None))
    }

    pub(crate) fn write_part(&self, items: &V, weight: u64) -> Result<Part, CacheError> {
        Ok(Part { block: self.encode(items, |bytes| self.area.write_part(bytes))?, weight })
    }

    /// Takes `parts` and makes one block of them, or else leaves them. `join` appends a later part's
    /// value to the earlier ones.
    pub(crate) fn join_parts<K: Hash>(
        &self,
        (key, hash): (K, KeyHash),
        (level, lifetime): (StorageLevel, Option<Lifetime>),
        parts: &mut Vec<Part>,
        join: fn(&mut V, V),
    ) -> Result<Arc<DiskCopy<K, V>>, CacheError> {
        let (mut blocks, weights): (Vec<_>, Vec<_>) =
            parts.drain(..).map(|part| (part.block, part.weight)).unzip();
        let joined = self.area.join(&mut blocks, hash.into());
        parts.extend(
            blocks.into_iter().zip(&weights).map(|(block, &weight)| Part { block, weight }),
        );
        let weight = weights.iter().copied().fold(0, u64::saturating_add);
        let streamed = Streamed { weights: weights.into(), join };
        Ok(self.describe((key, hash), (weight, level, lifetime), joined?, Some(streamed)))
    }

    /// Reads one part of a copy.
    pub(crate) fn read<K>(&self, copy: &DiskCopy<K, V>, part: usize) -> Result<V, CacheError> {
        self.decode(|| copy.block.read(part)?.ok_or(CacheError::Evicted))
    }

    pub(crate) fn read_whole<K>(&self, copy: &DiskCopy<K, V>) -> Result<V, CacheError> {
        let mut value = self.read(copy, 0)?;
        if let Some(Streamed { weights, join }) = copy.streamed.as_deref() {
            for part in 1..weights.len() {
                join(&mut value, self.read(copy, part)?);
            }
        }
        Ok(value)
    }

    pub(crate) fn read_part(&self, part: &Part) -> Result<V, CacheError> {
        self.decode(|| Ok(part.block.read()?))
    }

    fn describe<K: Hash>(
        &self,
        (key, hash): (K, KeyHash),
        (weight, level, lifetime): (u64, StorageLevel, Option<Lifetime>),
        block: CachedBlock,
        streamed: Option<Streamed<V>>,
    ) -> Arc<DiskCopy<K, V>> {
        let parts = streamed.as_ref().map_or(0, |it| size_of_val(it) + size_of_val(&*it.weights));
        let expiry = lifetime
            .map(|it| Box::new(CopyExpiry { lifetime: it.into(), queued_at: NEVER.into() }));
        let fixed = size_of::<DiskCopy<K, V>>()
            + BOOKKEEPING_BYTES
            + parts
            + expiry.as_deref().map_or(0, |expiry| size_of_val(expiry) + QUEUE_BYTES);
        let index_bytes = fixed as u64 + key_heap_bytes(&key) + block.heap_bytes();
        let exemption = EXEMPT_BYTES.max(self.pool.layout().storage / EXEMPT_SHARE);
        let is_exempt = self.area.blocks_on_disk() <= exemption / index_bytes;
        let streamed = streamed.map(Box::new);
        Arc::new(DiskCopy {
            key,
            hash,
            level,
            expiry,
            block,
            weight,
            index_bytes,
            is_exempt,
            streamed,
        })
    }

    fn encode<R>(
        &self,
        value: &V,
        write: impl FnOnce(&[u8]) -> Result<R, ebbpool_disk::Error>,
    ) -> Result<R, CacheError> {
        self.attempt(&self.writes, || {
            Ok(write(&self.codec.encode(value).map_err(CacheError::Codec)?)?)
        })
    }

    fn decode(&self, read: impl FnOnce() -> Result<Vec<u8>, CacheError>) -> Result<V, CacheError> {
        self.attempt(&self.reads, || self.codec.decode(read()?).map_err(CacheError::Codec))
    }

    fn attempt<R>(
        &self,
        successes: &AtomicU64,
        transfer: impl FnOnce() -> Result<R, CacheError>,
    ) -> Result<R, CacheError> {
        let result =
            contain(transfer).unwrap_or_else(|| Err(CacheError::Codec("it panicked".into())));
        match result {
            Ok(_) => _ = successes.fetch_add(1, Relaxed),
            Err(CacheError::Evicted) => {}
            Err(_) => _ = self.failures.fetch_add(1, Relaxed),
        }
        result
    }
}
