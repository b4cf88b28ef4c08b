//! Each cache behind one interface, with default settings and the same hasher.

use std::sync::Arc;

use dashmap::DashMap;
use ebbpool::{Cache, Evictor, MemoryManager};
use foldhash::fast::RandomState;
use foyer_memory::{CacheBuilder, EvictionConfig};
use quick_cache::UnitWeighter;

/// What ebbpool is charged for each block.
pub(crate) const WEIGHT: u64 = 64;

/// A value, and the form in which a cache that returns clones has to keep it.
pub(crate) trait Value: Send + Sync + 'static {
    type Shared: Clone + Send + Sync + 'static;
    fn owned(key: u64) -> Self;
    fn shared(key: u64) -> Self::Shared;
}

/// A block. Clones of it have to share their bytes.
impl Value for Box<[u8]> {
    type Shared = Arc<[u8]>;

    fn owned(key: u64) -> Self {
        Box::new([key as u8; WEIGHT as usize])
    }

    fn shared(key: u64) -> Arc<[u8]> {
        Arc::new([key as u8; WEIGHT as usize])
    }
}

/// A plain number, which a peer copies while ebbpool still pins it.
impl Value for u64 {
    type Shared = u64;

    fn owned(key: u64) -> u64 {
        key
    }

    fn shared(key: u64) -> u64 {
        key
    }
}

pub(crate) trait Contender: Sync + Sized {
    /// Takes hold of the key's value and lets go of it. Returns whether there was one.
    fn read(&self, key: u64) -> bool;
    fn write(&self, key: u64);

    fn filled(self, blocks: u64) -> Self {
        (0..blocks).for_each(|key| self.write(key));
        self
    }
}

#[inline]
fn found<T>(value: Option<T>) -> bool {
    value.as_ref().map(std::hint::black_box).is_some()
}

pub(crate) fn ebbpool<V: Value>(blocks: u64, evictor: impl Evictor) -> Cache<u64, V> {
    MemoryManager::new(blocks * WEIGHT).unwrap().cache(evictor)
}

impl<V: Value> Contender for Cache<u64, V> {
    #[inline]
    fn read(&self, key: u64) -> bool {
        found(self.get(&key))
    }

    #[inline]
    fn write(&self, key: u64) {
        self.insert_weighted(key, V::owned(key), WEIGHT).unwrap();
    }
}

pub(crate) struct Quick<V: Value>(
    quick_cache::sync::Cache<u64, V::Shared, UnitWeighter, RandomState>,
);

impl<V: Value> Quick<V> {
    pub(crate) fn new(blocks: u64) -> Self {
        let (hasher, lifecycle) = Default::default();
        Self(quick_cache::sync::Cache::with(
            blocks as usize,
            blocks,
            UnitWeighter,
            hasher,
            lifecycle,
        ))
    }
}

impl<V: Value> Contender for Quick<V> {
    #[inline]
    fn read(&self, key: u64) -> bool {
        found(self.0.get(&key))
    }

    #[inline]
    fn write(&self, key: u64) {
        self.0.insert(key, V::shared(key));
    }
}

/// It has its own hasher, and keeps only the hash of a key.
pub(crate) struct Ufo<V: Value>(tinyufo::TinyUfo<u64, V::Shared>);

impl<V: Value> Ufo<V> {
    pub(crate) fn new(blocks: u64) -> Self {
        Self(tinyufo::TinyUfo::new(blocks as usize, blocks as usize))
    }
}

impl<V: Value> Contender for Ufo<V> {
    #[inline]
    fn read(&self, key: u64) -> bool {
        found(self.0.get(&key))
    }

    #[inline]
    fn write(&self, key: u64) {
        self.0.put(key, V::shared(key), 1);
    }
}

pub(crate) struct Foyer<V: Value>(foyer_memory::Cache<u64, V, RandomState>);

impl<V: Value> Foyer<V> {
    pub(crate) fn new(blocks: u64, eviction: impl Into<EvictionConfig>) -> Self {
        let builder = CacheBuilder::new(blocks as usize).with_eviction_config(eviction);
        Self(builder.with_hash_builder(RandomState::default()).build())
    }
}

impl<V: Value> Contender for Foyer<V> {
    #[inline]
    fn read(&self, key: u64) -> bool {
        found(self.0.get(&key))
    }

    #[inline]
    fn write(&self, key: u64) {
        self.0.insert(key, V::owned(key));
    }
}

pub(crate) struct Moka<V: Value>(moka::sync::Cache<u64, V::Shared, RandomState>);

impl<V: Value> Moka<V> {
    pub(crate) fn new(blocks: u64) -> Self {
        let builder = moka::sync::Cache::builder().max_capacity(blocks);
        Self(builder.build_with_hasher(RandomState::default()))
    }
}

impl<V: Value> Contender for Moka<V> {
    #[inline]
    fn read(&self, key: u64) -> bool {
        found(self.0.get(&key))
    }

    #[inline]
    fn write(&self, key: u64) {
        self.0.insert(key, V::shared(key));
    }
}

/// No cache at all: a map, from which a write removes the key that is `blocks` older.
pub(crate) struct Bare<V> {
    map: DashMap<u64, V, RandomState>,
    blocks: u64,
}

impl<V> Bare<V> {
    pub(crate) fn new(blocks: u64) -> Self {
        Self { map: DashMap::default(), blocks }
    }
}

impl<V: From<u64> + Clone + Send + Sync> Contender for Bare<V> {
    #[inline]
    fn read(&self, key: u64) -> bool {
        found(self.map.get(&key).as_deref().cloned())
    }

    #[inline]
    fn write(&self, key: u64) {
        if let Some(oldest) = key.checked_sub(self.blocks) {
            self.map.remove(&oldest);
        }
        self.map.insert(key, key.into());
    }
}
