//! Bringing blocks back from disk.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use ebbpool_pool::Purpose;
use ebbpool_sync::{Caller, finish_blocking};

use super::leader::{Leader, Role};
use crate::charge::Charge;
use crate::store::Manner;
use crate::tier::{DiskCopy, PinnedCopy};
use crate::{Cache, CacheError, Handle, Key};

/// Where a block was found.
enum Found<K, V, D = Arc<DiskCopy<K, V>>> {
    Memory(Handle<K, V>),
    Disk(D),
}

/// The parts of a block, from [`Cache::fetch_parts`]. Each is charged while its handle exists.
///
/// After an error for want of memory, the next call tries the same part again. After any other
/// error the block is gone and the iterator ends. While the iterator exists, the disk evicts the
/// block only for a spill that has no other way to get room; that gives [`CacheError::Evicted`].
pub struct Parts<K, V> {
    cache: Cache<K, V>,
    source: Option<Found<K, V, PinnedCopy<K, V>>>,
    next: usize,
}

impl<K: Key, V: Send + Sync + 'static> Cache<K, V> {
    /// As [`get`](Self::get), but a block on disk is read back, once however many callers ask.
    ///
    /// Room is made before the read. The block then stays in memory, unless it is disk-only, and
    /// keeps its copy, so that evicting it again costs no write.
    ///
    /// ```
    /// # use ebbpool_eviction::{Cache, Lru, RawBytes};
    /// # let pool = ebbpool_pool::Pool::new(1000)?;
    /// # use ebbpool_disk::Disk;
    /// let disk = Disk::new(std::env::temp_dir())?;
    /// let cache = Cache::builder(&pool, Lru::default()).disk(disk, RawBytes).build();
    /// cache.insert(1, vec![1_u8; 500])?;
    /// cache.insert(2, vec![2; 500])?; // moves the first to disk
    ///
    /// assert!(cache.get(&1).is_none());
    /// assert_eq!(cache.fetch(&1)?.unwrap()[0], 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is no room in memory, and the block stays on disk; or if it cannot be read or
    /// decoded, and it is removed.
    pub fn fetch<Q>(&self, key: &Q) -> Result<Option<Handle<K, V>>, CacheError>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        finish_blocking(self.bring_back(self.find(key), Caller::Blocking))
    }

    /// [`fetch`](Self::fetch) for any executor. It reads through the pool's blocking hook.
    ///
    /// # Errors
    ///
    /// As [`fetch`](Self::fetch).
    pub async fn fetch_async<Q>(&self, key: &Q) -> Result<Option<Handle<K, V>>, CacheError>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.bring_back(self.find(key), Caller::Async).await
    }

    /// Reads a block a part at a time, without bringing it back into the cache.
    ///
    /// A block that [`unroll`](Self::unroll) streamed to disk has parts of up to about 1 MiB, so
    /// it can be read even if it is larger than the budget. Any other block is one part.
    pub fn fetch_parts<Q>(&self, key: &Q) -> Option<Parts<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let source = match self.find(key)? {
            Found::Memory(block) => Found::Memory(block),
            Found::Disk(copy) => {
                Found::Disk(PinnedCopy::new(copy).filter(|it| self.store.use_copy(it))?)
            }
        };
        Some(Parts { source: Some(source), cache: self.clone(), next: 0 })
    }

    fn find<Q>(&self, key: &Q) -> Option<Found<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let store = &*self.store;
        let block = store.get(key);
        if block.is_some() || !store.has_disk() {
            return block.map(Found::Memory);
        }
        let (state, location) = store.lock_key(store.table.hash(key), key, Manner::Plain);
        let pinned = |id| Found::Memory(store.pin(&state, id));
        location.block.map(pinned).or(location.copy.map(Found::Disk))
    }

    async fn bring_back(
        &self,
        found: Option<Found<K, V>>,
        caller: Caller,
    ) -> Result<Option<Handle<K, V>>, CacheError> {
        let key = match found {
            None => return Ok(None),
            Some(Found::Memory(block)) => return Ok(Some(block)),
            Some(Found::Disk(copy)) => copy.key.clone(),
        };
        match self.join_flight(key, caller).await? {
            Role::Done(block) => Ok(Some(block)),
            Role::Lead(leader) => leader.step(caller, Leader::read_back).await.1,
        }
    }

    fn read_part(
        &self,
        copy: &Arc<DiskCopy<K, V>>,
        index: usize,
    ) -> Result<Handle<K, V>, CacheError> {
        let (store, weight) = (&*self.store, copy.part_weights()[index]);
        let mut charge = Charge::new(&*store.account, Purpose::Load);
        charge.grow(weight, &store.excluding(store.dataset_of(&copy.key), None))?;
        store.note_disk_use();
        let value = store.tier()?.read(copy, index).inspect_err(|error| {
            if !matches!(error, CacheError::Evicted) {
                store.discard(copy);
            }
        })?;
        let block = (copy.key.clone(), value);
        charge.spend(weight);
        Ok(store.add_orphan(&mut store.state.lock(), block, weight))
    }
}

impl<K: Key, V: Send + Sync + 'static> Iterator for Parts<K, V> {
    type Item = Result<Handle<K, V>, CacheError>;

    fn next(&mut self) -> Option<Self::Item> {
        let copy = match self.source.take()? {
            Found::Memory(block) => return Some(Ok(block)),
            Found::Disk(copy) => copy,
        };
        let part = self.cache.read_part(&copy, self.next);
        self.next += usize::from(part.is_ok());
        if self.next < copy.part_weights().len()
            && matches!(part, Ok(_) | Err(CacheError::Memory(_)))
        {
            self.source = Some(Found::Disk(copy));
        }
        Some(part)
    }
}

impl<K, V> fmt::Debug for Parts<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Parts").field("next", &self.next).finish_non_exhaustive()
    }
}
