//! Blocks on disk.

use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ebbpool_disk::Disk;
use hashbrown::HashTable;

use crate::table::KeyHash;
use crate::{CacheError, Codec};
use ebbpool_sync::contain;

/// Where a block may be kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StorageLevel {
    /// In memory, and gone once evicted.
    MemoryOnly,
    /// In memory, and on disk when it is evicted or does not fit.
    MemoryAndDisk,
    /// On disk, and in memory only while a handle to it exists.
    DiskOnly,
}

/// One encoded value: a whole block, or a run of the items of a streamed one.
pub(crate) struct Part {
    bytes: ebbpool_disk::Block,
    /// What the value is charged when it is in memory.
    pub(crate) weight: u64,
}

/// The latest value of a key, on disk.
pub(crate) struct DiskCopy<K, V> {
    pub(crate) key: K,
    pub(crate) hash: KeyHash,
    pub(crate) level: StorageLevel,
    /// At least one.
    pub(crate) parts: Vec<Part>,
    /// Appends a later part to the earlier ones.
    pub(crate) join: fn(&mut V, V),
}

impl<K, V> DiskCopy<K, V> {
    pub(crate) fn whole(key: K, hash: KeyHash, level: StorageLevel, part: Part) -> Self {
        Self { key, hash, level, parts: vec![part], join: |_, _| unreachable!("one part") }
    }

    pub(crate) fn weight(&self) -> u64 {
        self.parts.iter().map(|part| part.weight).fold(0, u64::saturating_add)
    }

    fn stored_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes.stored_len()).sum()
    }
}

/// A disk and a codec. Nothing here may be called under a lock.
pub(crate) struct Tier<V> {
    disk: Disk,
    codec: Box<dyn Codec<V>>,
    pub(crate) writes: AtomicU64,
    pub(crate) reads: AtomicU64,
    pub(crate) failures: AtomicU64,
}

impl<V: 'static> Tier<V> {
    pub(crate) fn new(disk: Disk, codec: Box<dyn Codec<V>>) -> Self {
        Self { disk, codec, writes: 0.into(), reads: 0.into(), failures: 0.into() }
    }

    pub(crate) fn write(&self, value: &V, weight: u64) -> Result<Part, CacheError> {
        self.attempt(&self.writes, || {
            let bytes = self.codec.encode(value).map_err(CacheError::Codec)?;
            Ok(Part { bytes: self.disk.write(&bytes)?, weight })
        })
    }

    pub(crate) fn read(&self, part: &Part) -> Result<V, CacheError> {
        self.attempt(&self.reads, || {
            self.codec.decode(part.bytes.read()?).map_err(CacheError::Codec)
        })
    }

    pub(crate) fn read_whole<K>(&self, copy: &DiskCopy<K, V>) -> Result<V, CacheError> {
        let mut value = self.read(&copy.parts[0])?;
        for part in &copy.parts[1..] {
            (copy.join)(&mut value, self.read(part)?);
        }
        Ok(value)
    }

    fn attempt<R>(
        &self,
        successes: &AtomicU64,
        transfer: impl FnOnce() -> Result<R, CacheError>,
    ) -> Result<R, CacheError> {
        let result =
            contain(transfer).unwrap_or_else(|| Err(CacheError::Codec("it panicked".into())));
        if result.is_ok() { successes } else { &self.failures }.fetch_add(1, Relaxed);
        result
    }
}

/// The index of the blocks on disk. A key's copy leaves it when the key is removed or replaced.
pub(crate) struct DiskIndex<K, V> {
    copies: HashTable<Arc<DiskCopy<K, V>>>,
    bytes: u64,
}

impl<K, V> Default for DiskIndex<K, V> {
    fn default() -> Self {
        Self { copies: HashTable::new(), bytes: 0 }
    }
}

impl<K, V> DiskIndex<K, V> {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn copies(&self) -> impl ExactSizeIterator<Item = &Arc<DiskCopy<K, V>>> {
        self.copies.iter()
    }

    pub(crate) fn find<Q>(&self, hash: KeyHash, key: &Q) -> Option<Arc<DiskCopy<K, V>>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.copies.find(hash.spread(), |copy| copy.key.borrow() == key).cloned()
    }

    pub(crate) fn has(&self, copy: &Arc<DiskCopy<K, V>>) -> bool {
        self.copies.find(copy.hash.spread(), |other| Arc::ptr_eq(other, copy)).is_some()
    }

    /// Adds the copy of a key that has none.
    pub(crate) fn add(&mut self, copy: DiskCopy<K, V>) {
        self.bytes += copy.stored_bytes();
        self.copies.insert_unique(copy.hash.spread(), Arc::new(copy), |copy| copy.hash.spread());
    }

    pub(crate) fn remove(&mut self, copy: &Arc<DiskCopy<K, V>>) {
        if let Ok(entry) =
            self.copies.find_entry(copy.hash.spread(), |other| Arc::ptr_eq(other, copy))
        {
            self.bytes -= entry.remove().0.stored_bytes();
        }
    }
}
