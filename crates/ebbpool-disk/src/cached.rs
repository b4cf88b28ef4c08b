//! Blocks that the disk may evict.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Instant;

use smallvec::smallvec;

use crate::allocator::Priority;
use crate::error::Error;
use crate::part::BlockPart;
use crate::queue::{Entry, EvictionListener};
use crate::record::Record;
use crate::store::Store;

/// What a cached block takes of memory besides its [`Entry`]: the counts and the allocator's header
/// of that, its place in a list, and its share of the table of holes.
const BOOKKEEPING_BYTES: usize = 96;

/// One cache's part of a disk, from [`Disk::cache_area`](crate::Disk::cache_area).
///
/// It has no size of its own. Its blocks fill the space that spills leave, and compete with those
/// of other areas: the least recently used is evicted first.
///
/// ```
/// use std::sync::{Arc, Mutex};
///
/// use ebbpool_disk::{Disk, EvictionListener};
///
/// #[derive(Default)]
/// struct Log(Mutex<Vec<u32>>);
///
/// impl EvictionListener for Log {
///     fn evicted(&self, tag: u32) {
///         self.0.lock().unwrap().push(tag);
///     }
/// }
///
/// let disk = Disk::builder(std::env::temp_dir()).quota(1000).build()?;
/// let log = Arc::new(Log::default());
/// let area = disk.cache_area(Arc::<Log>::downgrade(&log));
///
/// let page = area.write(&[1; 600], 7)?;
/// let _run = disk.write(&[2; 600])?;
/// assert_eq!(page.read(0)?, None);
/// assert_eq!(*log.0.lock().unwrap(), [7]);
/// # Ok::<(), ebbpool_disk::Error>(())
/// ```
pub struct CacheArea(Arc<Registration>);

/// An owner in the disk's queue. It lasts as long as the area or any of its blocks.
struct Registration {
    store: Arc<Store>,
    owner: u32,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.store.allocator.lock().queue.remove_owner(self.owner);
    }
}

impl CacheArea {
    pub(crate) fn new(store: Arc<Store>, listener: Weak<dyn EvictionListener>) -> Self {
        let owner = store.allocator.lock().queue.add_owner(listener);
        Self(Arc::new(Registration { store, owner }))
    }

    /// Writes a block of one part, evicting unpinned blocks if it must. It never waits for others.
    ///
    /// The listener is given `tag` if the block is evicted. Tags need not be unique.
    ///
    /// # Errors
    ///
    /// As [`Disk::write`](crate::Disk::write), and [`Error::Full`] rather than use the margin.
    pub fn write(&self, bytes: &[u8], tag: u32) -> Result<CachedBlock, Error> {
        let Registration { store, owner } = &*self.0;
        let entry = store.write(bytes, Priority::Cache, |allocator, record| {
            allocator.queue.add(*owner, tag, smallvec![record])
        })?;
        Ok(CachedBlock { area: Arc::clone(&self.0), entry })
    }

    /// Writes one part of a block. It is not evicted until it has been [joined](Self::join).
    ///
    /// # Errors
    ///
    /// As [`write`](Self::write).
    pub fn write_part(&self, bytes: &[u8]) -> Result<BlockPart, Error> {
        BlockPart::write(&self.0.store, bytes)
    }

    /// Takes `parts` and makes one block of them. They are then evicted together.
    ///
    /// # Errors
    ///
    /// [`Error::Quota`] if a spill has needed their room. They stay in `parts`.
    ///
    /// # Panics
    ///
    /// If a part is on another disk.
    pub fn join(&self, parts: &mut Vec<BlockPart>, tag: u32) -> Result<CachedBlock, Error> {
        let Registration { store, owner } = &*self.0;
        assert!(parts.iter().all(|part| part.is_in(store)), "a part is on another disk");
        let mut allocator = store.allocator.lock();
        let (used, quota) = (allocator.space.used(), store.quota);
        if used > quota {
            return Err(Error::Quota { needed: 0, used, quota });
        }
        let records: Vec<_> =
            parts.iter_mut().map(|part| part.take_record(&mut allocator)).collect();
        let entry = allocator.queue.add(*owner, tag, records.into());
        drop(allocator);
        parts.clear();
        Ok(CachedBlock { area: Arc::clone(&self.0), entry })
    }

    /// Says that none of the area's blocks expires before `deadline`, or that none expires. Before
    /// the disk evicts, it lets the listener with the earliest deadline [remove](EvictionListener::expire)
    /// what has expired.
    pub fn set_next_expiry(&self, deadline: Option<Instant>) {
        self.0.store.allocator.lock().queue.set_next_expiry(self.0.owner, deadline);
    }

    /// How many cached blocks the disk has, in all of its areas.
    pub fn blocks_on_disk(&self) -> u64 {
        self.0.store.allocator.lock().queue.blocks()
    }

    /// Evicts the area's next victim, and returns its tag instead of telling the listener.
    ///
    /// Neither this nor dropping the victim does I/O. Its space returns to the file system with
    /// the disk's next write, or [`trim`](Self::trim).
    pub fn evict_one(&self) -> Option<u32> {
        let mut allocator = self.0.store.allocator.lock();
        let victim = allocator.queue.victim_of(self.0.owner)?;
        allocator.remove(&victim);
        Some(victim.tag)
    }

    /// Returns to the file system what [`evict_one`](Self::evict_one) has freed.
    pub fn trim(&self) {
        self.0.store.trim(self.0.store.allocator.lock());
    }
}

/// Bytes on disk that stay until their room is needed.
///
/// Only [`read`](Self::read) and dropping it do I/O, so its other methods may be called under a lock.
#[must_use = "the block is deleted as soon as this is dropped"]
pub struct CachedBlock {
    area: Arc<Registration>,
    entry: Arc<Entry>,
}

impl CachedBlock {
    /// Reads a part back, or returns `None` if the block has been evicted.
    ///
    /// An eviction does not wait for readers. One that it overtakes gets `None`.
    ///
    /// # Errors
    ///
    /// As [`Block::read`](crate::Block::read).
    ///
    /// # Panics
    ///
    /// If the block has no such part.
    pub fn read(&self, part: usize) -> Result<Option<Vec<u8>>, Error> {
        let mut bytes = Vec::new();
        let outcome = self.area.store.read(&self.entry.parts[part], &mut bytes);
        // After the read: until an eviction shows here, nobody else has been given the extents.
        if self.is_evicted() { Ok(None) } else { outcome.map(|()| Some(bytes)) }
    }

    /// Whether the block is gone.
    pub fn is_evicted(&self) -> bool {
        self.entry.is_removed()
    }

    /// Evicts the block, pinned or not, as [`CacheArea::evict_one`] would.
    pub fn evict(&self) {
        self.area.store.allocator.lock().remove(&self.entry);
    }

    /// The bytes charged to the quota until the block is evicted.
    pub fn stored_len(&self) -> u64 {
        self.entry.stored_len()
    }

    /// About how much memory the disk needs to keep track of the block.
    pub fn heap_bytes(&self) -> u64 {
        let parts = &self.entry.parts;
        let list = if parts.spilled() { parts.capacity() * size_of::<Record>() } else { 0 };
        let extents: usize = parts.iter().map(Record::heap_bytes).sum();
        (size_of::<Entry>() + BOOKKEEPING_BYTES + list + extents) as u64
    }

    /// Keeps the block until [`unpin`](Self::unpin), unless a spill can have its room in no other
    /// way. Returns false if it has been evicted already.
    #[must_use = "an evicted block cannot be read"]
    pub fn pin(&self) -> bool {
        self.area.store.allocator.lock().queue.pin(&self.entry)
    }

    /// Undoes one [`pin`](Self::pin), and counts as a use.
    pub fn unpin(&self) {
        self.area.store.allocator.lock().queue.unpin(&self.entry);
    }

    /// Says whether the cache has the block in memory too, and counts as a use. A redundant block
    /// is evicted before those that are the only copy, unless they have long been unused.
    pub fn set_redundant(&self, redundant: bool) {
        self.area.store.allocator.lock().queue.set_redundant(&self.entry, redundant);
    }
}

impl Drop for CachedBlock {
    fn drop(&mut self) {
        if !self.is_evicted() {
            let mut allocator = self.area.store.allocator.lock();
            allocator.remove(&self.entry);
            self.area.store.trim(allocator);
        }
    }
}

impl fmt::Debug for CacheArea {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheArea").field("folder", &self.0.store.folder).finish_non_exhaustive()
    }
}

impl fmt::Debug for CachedBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CachedBlock")
            .field("stored_len", &self.stored_len())
            .field("evicted", &self.is_evicted())
            .finish_non_exhaustive()
    }
}
