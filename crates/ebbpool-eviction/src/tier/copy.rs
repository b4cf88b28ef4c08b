//! What a cache keeps in memory for each block on disk.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ebbpool_disk::CachedBlock;

use crate::expiry::SharedLifetime;
use crate::table::KeyHash;

/// Where a block may be kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StorageLevel {
    /// In memory, and gone once evicted.
    MemoryOnly,
    /// In memory, and on disk when it is evicted or does not fit, until the disk evicts it too.
    MemoryAndDisk,
    /// On disk until the disk evicts it, and in memory only while a handle to it exists.
    DiskOnly,
}

/// The latest value of a key, on disk.
pub(crate) struct DiskCopy<K, V> {
    pub(crate) key: K,
    pub(crate) hash: KeyHash,
    pub(crate) level: StorageLevel,
    /// `None` if the value does not expire.
    pub(super) expiry: Option<Box<CopyExpiry>>,
    pub(crate) block: CachedBlock,
    /// What the value is charged when it is in memory.
    pub(crate) weight: u64,
    /// The memory that this and the disk's own record of the block take.
    pub(crate) index_bytes: u64,
    /// Whether the disk had so few blocks that `index_bytes` need not be charged.
    pub(crate) is_exempt: bool,
    /// `None` if the value was encoded whole.
    pub(super) streamed: Option<Box<Streamed<V>>>,
}

pub(super) struct CopyExpiry {
    pub(super) lifetime: SharedLifetime,
    /// The copy's time among the index's deadlines. Relaxed: it is used under the cache's lock.
    pub(super) queued_at: AtomicU64,
}

/// How a block that was written in parts is put together again.
pub(super) struct Streamed<V> {
    /// At least one.
    pub(super) weights: Box<[u64]>,
    /// Appends a later part to the earlier ones.
    pub(super) join: fn(&mut V, V),
}

impl<K, V> DiskCopy<K, V> {
    /// `None` if the value does not expire.
    pub(crate) fn lifetime(&self) -> Option<&SharedLifetime> {
        self.expiry.as_ref().map(|expiry| &expiry.lifetime)
    }

    /// What each part is charged when it is in memory.
    pub(crate) fn part_weights(&self) -> &[u64] {
        self.streamed.as_ref().map_or(std::slice::from_ref(&self.weight), |parts| &parts.weights)
    }
}

/// A copy that is in use. Only a spill that has no other way to get room evicts it.
pub(crate) struct PinnedCopy<K, V>(Arc<DiskCopy<K, V>>);

impl<K, V> PinnedCopy<K, V> {
    /// `None` if the disk has evicted the copy.
    pub(crate) fn new(copy: Arc<DiskCopy<K, V>>) -> Option<Self> {
        copy.block.pin().then(|| Self(copy))
    }
}

impl<K, V> Deref for PinnedCopy<K, V> {
    type Target = Arc<DiskCopy<K, V>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<K, V> Drop for PinnedCopy<K, V> {
    fn drop(&mut self) {
        self.0.block.unpin();
    }
}
