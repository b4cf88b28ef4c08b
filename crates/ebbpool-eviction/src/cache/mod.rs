//! The cache as its users see it.

mod builder;
mod fetch;
mod leader;
mod leftover;
mod load;
mod reservation;
mod unroll;

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use ebbpool_pool::{Pool, Purpose};

pub use self::builder::{CacheBuilder, Notice};
pub use self::fetch::Parts;
pub use self::leftover::Leftover;
pub use self::reservation::UnrollReservation;
pub use self::unroll::UnrollError;
use crate::charge::Charge;
use crate::order::Backing;
use crate::store::{IfPresent, Store};
use crate::{CacheStats, Evictor, Handle, InsertError, Key, Removal, StorageLevel, Weigh, weigh};

/// Blocks that fill a pool's idle memory, and give it back when work needs it.
///
/// The cache has no capacity of its own. An insert takes free memory or evicts, and is refused if
/// neither gives enough; it never waits, and the budget is never exceeded. Clones share their
/// blocks, and dropping the last one removes them all.
///
/// ```
/// # use ebbpool_eviction::{Cache, Lru};
/// # let pool = ebbpool_pool::Pool::new(1000)?;
/// let cache = Cache::new(&pool, Lru::default());
/// cache.insert(String::from("page 1"), vec![7_u8; 500])?;
///
/// let page = cache.get("page 1").unwrap();
/// let refused = cache.insert(String::from("page 2"), vec![8; 500]).unwrap_err();
/// drop(page); // now it can be evicted
/// cache.insert(String::from("page 2"), refused.value)?;
/// assert!(!cache.contains("page 1"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Cache<K, V> {
    store: Arc<Store<K, V>>,
    owner: Arc<Owner<K, V>>,
    level: StorageLevel,
}

/// Counts the clones of a cache. The pool and the handles keep the store, but not its blocks.
struct Owner<K, V>(Arc<Store<K, V>>);

impl<K, V> Drop for Owner<K, V> {
    fn drop(&mut self) {
        self.0.clear(true);
    }
}

impl<K, V> Cache<K, V> {
    fn upgrade(owner: &Weak<Owner<K, V>>, level: StorageLevel) -> Option<Self> {
        let owner = owner.upgrade()?;
        Some(Self { store: Arc::clone(&owner.0), owner, level })
    }
}

impl<K: Key, V: Send + Sync + 'static> Cache<K, V> {
    /// A cache in `pool`'s memory, with no disk, datasets or listener.
    pub fn new(pool: &Pool, evictor: impl Evictor) -> Self {
        Self::builder(pool, evictor).build()
    }

    /// Starts to configure a cache in `pool`'s memory.
    pub fn builder(pool: &Pool, evictor: impl Evictor) -> CacheBuilder<K, V> {
        CacheBuilder::new(pool.clone(), Box::new(evictor))
    }

    /// The same cache, but whatever is stored through the result has this level.
    ///
    /// The default is [`MemoryAndDisk`](StorageLevel::MemoryAndDisk) if the cache has a disk.
    #[must_use]
    pub fn with_level(&self, level: StorageLevel) -> Self {
        Self { level, ..self.clone() }
    }

    /// Pins and returns `key`'s block if it is in memory. See [`fetch`](Self::fetch) for the disk.
    #[inline]
    pub fn get<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.store.get(key)
    }

    /// As [`get`](Self::get), but it counts as neither a use of the block nor a hit or a miss.
    pub fn peek<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.store.peek(key)
    }

    /// Whether `key` has a block, in memory or on disk. It does not count as a use.
    pub fn contains<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let store = &*self.store;
        let location = |hash| store.locate(&mut store.state.lock(), hash, key);
        self.peek(key).is_some() || store.has_disk() && location(store.table.hash(key)).is_stored()
    }

    /// Stores `value` under `key`, charging what it owns and the cache's [`overhead`](Self::overhead).
    ///
    /// # Errors
    ///
    /// If there is no room. The error has the value, and any earlier value of the key stays.
    pub fn insert(&self, key: K, value: V) -> Result<(), InsertError<V>>
    where
        V: Weigh,
    {
        let weight = Self::weigh(&key, &value);
        self.insert_weighted(key, value, weight)
    }

    /// Stores `value` under `key`, charging exactly `weight` bytes.
    ///
    /// # Errors
    ///
    /// As [`insert`](Self::insert).
    pub fn insert_weighted(&self, key: K, value: V, weight: u64) -> Result<(), InsertError<V>> {
        self.put((key, value), weight, IfPresent::Replace).map(drop)
    }

    /// As [`insert_weighted`](Self::insert_weighted), unless the key has a block already. Returns
    /// whether it stored the value.
    ///
    /// # Errors
    ///
    /// As [`insert`](Self::insert).
    pub fn insert_if_absent(&self, key: K, value: V, weight: u64) -> Result<bool, InsertError<V>> {
        if self.contains(&key) {
            Ok(false)
        } else {
            self.put((key, value), weight, IfPresent::Keep)
        }
    }

    /// What [`insert`](Self::insert) charges for a block of `key` on top of what the value owns:
    /// the key, the value's own size and the bookkeeping.
    pub fn overhead(key: &K) -> u64 {
        weigh::overhead::<K, V>(key)
    }

    /// Removes `key` from memory and disk, and returns whether it had a block.
    ///
    /// A pinned block stays charged until its last handle drops. The result of a load that is
    /// under way will not be cached.
    pub fn remove<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.store.remove(key, true) == Removal::Removed
    }

    /// As [`remove`](Self::remove), unless the block is pinned.
    pub fn try_remove<Q>(&self, key: &Q) -> Removal
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.store.remove(key, false)
    }

    /// Removes every key.
    pub fn clear(&self) {
        self.store.clear(false);
    }

    /// Removes every key for which `keep` returns false.
    ///
    /// The value is `None` for a block that is on disk or being loaded. `keep` runs with no lock
    /// held. Keys that are written during the call may or may not be judged.
    pub fn retain(&self, mut keep: impl FnMut(&K, Option<&V>) -> bool) {
        /// How many blocks are pinned at a time.
        const BATCH: usize = 64;
        let store = &*self.store;
        let mut judge = |key: &K, value: Option<&V>| _ = keep(key, value) || self.remove(key);

        // Blocks move from loading to memory to disk, so in this order none slips past.
        let loading: Vec<K> =
            store.state.lock().flights.iter().map(|flight| flight.key.clone()).collect();
        loading.iter().for_each(|key| judge(key, None));

        let mut next = Some(0);
        while let Some(first) = next {
            let state = store.state.lock();
            let ids = state.order.blocks_from(first);
            let ids = ids.filter(|&id| state.order.backing(id) != Backing::Written).take(BATCH);
            next = None;
            let ids = ids.inspect(|id| next = Some(id.index() + 1));
            let batch: Vec<_> = ids.map(|id| store.pin(&state, id)).collect();
            drop(state);
            batch.into_iter().for_each(|block| judge(Handle::key(&block), Some(&block)));
        }

        let copies: Vec<_> = store.state.lock().disk_index.copies().cloned().collect();
        copies.into_iter().for_each(|copy| judge(&copy.key, self.peek(&copy.key).as_deref()));
    }

    /// Removes every key of a [dataset](CacheBuilder::datasets). It visits all the keys.
    pub fn remove_dataset(&self, dataset: u64) {
        self.retain(|key, _| self.store.dataset_of(key) != Some(dataset));
    }

    /// The number of blocks in memory.
    pub fn len(&self) -> usize {
        self.store.state.lock().order.blocks as usize
    }

    /// Whether no block is in memory.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the cache holds and has done. The figures are exact when no call is under way.
    pub fn stats(&self) -> CacheStats {
        self.store.stats()
    }

    fn weigh(key: &K, value: &V) -> u64
    where
        V: Weigh,
    {
        value.heap_bytes().saturating_add(Self::overhead(key))
    }

    fn put(
        &self,
        block: (K, V),
        weight: u64,
        if_present: IfPresent,
    ) -> Result<bool, InsertError<V>> {
        let mut charge = Charge::new(&*self.store.account, Purpose::Block);
        self.store.insert(block, (weight, self.level), if_present, &mut charge)
    }
}

impl<K, V> Clone for Cache<K, V> {
    fn clone(&self) -> Self {
        Self { store: Arc::clone(&self.store), owner: Arc::clone(&self.owner), level: self.level }
    }
}

impl<K, V> fmt::Debug for Cache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("level", &self.level)
            .field("stats", &self.store.stats())
            .finish()
    }
}
