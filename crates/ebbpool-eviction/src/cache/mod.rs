//! The cache as its users see it.

mod builder;
mod fetch;
mod iter;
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
pub use self::iter::Iter;
pub use self::leftover::Leftover;
pub use self::reservation::UnrollReservation;
pub use self::unroll::UnrollError;
use crate::charge::Charge;
use crate::store::{Manner, Precondition, Store, Terms};
use crate::{
    CacheStats, Evictor, Expiry, Handle, InsertError, Key, Removal, StorageLevel, Weigh, weigh,
};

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
    terms: Terms,
}

/// Counts the clones of a cache. The pool and the handles keep the store, but not its blocks.
struct Owner<K, V>(Arc<Store<K, V>>);

impl<K, V> Drop for Owner<K, V> {
    fn drop(&mut self) {
        self.0.clear(true);
    }
}

impl<K, V> Cache<K, V> {
    fn upgrade(owner: &Weak<Owner<K, V>>, terms: Terms) -> Option<Self> {
        let owner = owner.upgrade()?;
        Some(Self { store: Arc::clone(&owner.0), owner, terms })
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
        Self { terms: Terms { level, ..self.terms }, ..self.clone() }
    }

    /// The same cache, but whatever is stored through the result has this expiry in place of the
    /// [cache's own](CacheBuilder::time_to_live).
    #[must_use]
    pub fn with_expiry(&self, expiry: Expiry) -> Self {
        Self { terms: Terms { expiry, ..self.terms }, ..self.clone() }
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
        let location = |hash| store.lock_key(hash, key, Manner::Plain).1;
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
        let weight = self.weigh(&key, &value);
        self.store.pay_footprint(&key);
        self.insert_weighted(key, value, weight)
    }

    /// Stores `value` under `key`, charging exactly `weight` bytes.
    ///
    /// Up to 64 blocks of a cache may weigh 0. Any more are charged their [`overhead`](Self::overhead),
    /// so that the budget limits their number.
    ///
    /// # Errors
    ///
    /// As [`insert`](Self::insert).
    pub fn insert_weighted(&self, key: K, value: V, weight: u64) -> Result<(), InsertError<V>> {
        self.put((key, value), weight, Precondition::None).map(drop)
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
            self.put((key, value), weight, Precondition::Absent)
        }
    }

    /// What [`insert`](Self::insert) charges for a block of `key` on top of what the value owns:
    /// the key, the value's own size and the bookkeeping. A block that expires is charged 64 bytes more.
    pub fn overhead(key: &K) -> u64 {
        weigh::overhead::<K, V>(key)
    }

    /// Removes `key` from memory and disk, and returns whether it had a block.
    ///
    /// A pinned block stays charged until its last handle drops. The result of a load or an
    /// unroll that is under way will not be cached.
    pub fn remove<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.store.remove(key, true) == Removal::Removed
    }

    /// As [`remove`](Self::remove), unless the block is pinned. As in Spark, an unroll that is
    /// under way is left alone too.
    pub fn try_remove<Q>(&self, key: &Q) -> Removal
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.store.remove(key, false)
    }

    /// Removes every key, as [`remove`](Self::remove) would.
    ///
    /// It takes the blocks in batches, so other calls do not wait for it to end. Until it has, they
    /// may still find some. Whatever is stored after it has begun stays.
    pub fn clear(&self) {
        self.store.clear(false);
    }

    /// Removes every key for which `keep` returns false.
    ///
    /// The value is `None` for a block that is on disk, or is being loaded or unrolled. `keep` runs
    /// with no lock held. A value that is written during the call may or may not be judged, but is
    /// never removed for the sake of an earlier one.
    pub fn retain(&self, keep: impl FnMut(&K, Option<&V>) -> bool) {
        self.store.retain(keep);
    }

    /// Removes every block that has [expired](CacheBuilder::time_to_live).
    ///
    /// Such blocks are never returned, and they make way when memory is needed, so this only frees
    /// them sooner and tells the listener.
    pub fn remove_expired(&self) {
        self.store.remove_expired();
    }

    /// Removes every key of a [dataset](CacheBuilder::datasets). It visits all the keys.
    pub fn remove_dataset(&self, dataset: u64) {
        self.retain(|key, _| self.store.dataset_of(key) != Some(dataset));
    }

    /// The number of blocks in memory, with those that have expired and have yet to be removed.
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

    /// [`overhead`](Self::overhead), with that of a block's expiry.
    fn own_overhead(&self, key: &K) -> u64 {
        Self::overhead(key)
            + if self.terms.expiry == Expiry::NEVER { 0 } else { weigh::EXPIRY_BYTES }
    }

    fn weigh(&self, key: &K, value: &V) -> u64
    where
        V: Weigh,
    {
        value.heap_bytes().saturating_add(self.own_overhead(key))
    }

    fn put(
        &self,
        block: (K, V),
        weight: u64,
        precondition: Precondition,
    ) -> Result<bool, InsertError<V>> {
        let Some(block) = self.store.exchange(block, weight, &self.terms) else { return Ok(true) };
        let mut charge = Charge::new(&*self.store.account, Purpose::Block);
        self.store.insert(block, (weight, self.terms), precondition, &mut charge)
    }
}

impl<K, V> Clone for Cache<K, V> {
    fn clone(&self) -> Self {
        Self { store: Arc::clone(&self.store), owner: Arc::clone(&self.owner), terms: self.terms }
    }
}

impl<K, V> fmt::Debug for Cache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("level", &self.terms.level)
            .field("expiry", &self.terms.expiry)
            .field("stats", &self.store.stats())
            .finish()
    }
}
