use std::fmt;
use std::sync::{Arc, Weak};

use ebbpool_disk::Disk;
use ebbpool_pool::Pool;

use super::Owner;
use crate::store::{DatasetOf, Hooks, Listener, Store};
use crate::{Cache, Codec, Departure, Evictor, Key, StorageLevel};

/// Tells a [listener](CacheBuilder::listener) that a block has left memory.
#[derive(Debug)]
#[non_exhaustive]
pub struct Notice<'a, K, V> {
    /// The block's key.
    pub key: &'a K,
    /// Its value, which is still charged.
    pub value: &'a V,
    /// Why it left.
    pub why: Departure,
    /// The cache. A listener that kept a clone instead would keep the cache alive for ever.
    pub cache: &'a Cache<K, V>,
}

type NoticeListener<K, V> = Box<dyn Fn(Notice<'_, K, V>) + Send + Sync>;

/// The settings of a [`Cache`].
#[must_use = "there is no cache until `build` is called"]
pub struct CacheBuilder<K, V> {
    pool: Pool,
    evictor: Box<dyn Evictor>,
    name: String,
    dataset_of: Option<DatasetOf<K>>,
    listener: Option<NoticeListener<K, V>>,
    disk: Option<(Disk, Box<dyn Codec<V>>)>,
}

impl<K: Key, V: Send + Sync + 'static> CacheBuilder<K, V> {
    pub(super) fn new(pool: Pool, evictor: Box<dyn Evictor>) -> Self {
        Self { pool, evictor, name: "cache".into(), dataset_of: None, listener: None, disk: None }
    }

    /// What snapshots and errors call the cache.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Says which dataset a key belongs to, if any.
    ///
    /// A block never evicts one of its own dataset. A scan of a dataset that is too large then
    /// keeps its first blocks, instead of replacing each just before it is needed again.
    ///
    /// ```
    /// # use ebbpool_eviction::{Cache, Lru};
    /// # let pool = ebbpool_pool::Pool::new(1000)?;
    /// let cache = Cache::builder(&pool, Lru::default()).datasets(|&(table, _)| Some(table)).build();
    /// for page in 0..15 {
    ///     _ = cache.insert_weighted((7, page), (), 100);
    /// }
    /// assert!(cache.contains(&(7, 0)) && !cache.contains(&(7, 14)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn datasets(mut self, of: impl Fn(&K) -> Option<u64> + Send + Sync + 'static) -> Self {
        self.dataset_of = Some(Box::new(of));
        self
    }

    /// Calls `listener` once for each block that leaves memory, except when the cache is dropped.
    ///
    /// It runs with no lock held, on the thread that made the block leave, in order of eviction
    /// and before that thread's call returns. It may use the cache and the pool. A panic in it is
    /// reported by the panic hook and goes no further.
    ///
    /// ```
    /// # use ebbpool_eviction::{Cache, Departure, Lru};
    /// # let pool = ebbpool_pool::Pool::new(1000)?;
    /// let (log, heard) = std::sync::mpsc::channel();
    /// let cache = Cache::builder(&pool, Lru::default())
    ///     .listener(move |notice| log.send((*notice.key, notice.why)).unwrap())
    ///     .build();
    /// cache.insert_weighted(1, (), 600)?;
    /// cache.insert_weighted(2, (), 600)?;
    /// assert_eq!(heard.try_recv()?, (1, Departure::Evicted));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn listener(mut self, listener: impl Fn(Notice<'_, K, V>) + Send + Sync + 'static) -> Self {
        self.listener = Some(Box::new(listener));
        self
    }

    /// Sends blocks that are evicted or do not fit to `disk`, through `codec`.
    pub fn disk(mut self, disk: Disk, codec: impl Codec<V>) -> Self {
        self.disk = Some((disk, Box::new(codec)));
        self
    }

    /// Builds an empty cache.
    pub fn build(self) -> Cache<K, V> {
        let Self { pool, evictor, name, dataset_of, listener, disk } = self;
        let level =
            if disk.is_some() { StorageLevel::MemoryAndDisk } else { StorageLevel::MemoryOnly };
        let owner = Arc::new_cyclic(|owner| {
            let listener = listener.map(|listener| with_cache(listener, owner.clone(), level));
            Owner(Store::open(pool, &name, evictor, Hooks { dataset_of, listener }, disk))
        });
        Cache { store: Arc::clone(&owner.0), owner, level }
    }
}

fn with_cache<K: Key, V: Send + Sync + 'static>(
    listener: NoticeListener<K, V>,
    owner: Weak<Owner<K, V>>,
    level: StorageLevel,
) -> Listener<K, V> {
    Box::new(move |key, value, why| {
        if let Some(cache) = &Cache::upgrade(&owner, level) {
            listener(Notice { key, value, why, cache });
        }
    })
}

impl<K, V> fmt::Debug for CacheBuilder<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
