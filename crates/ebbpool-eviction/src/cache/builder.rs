use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ebbpool_disk::Disk;
use ebbpool_pool::Pool;

use super::Owner;
use crate::expiry::{ReadClock, TimeSource};
use crate::store::{DatasetOf, Hooks, Listener, Store, Terms};
use crate::{Cache, Codec, Departure, Evictor, Expiry, Key, StorageLevel};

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
    expiry: Expiry,
    clock: ReadClock,
    dataset_of: Option<DatasetOf<K>>,
    listener: Option<NoticeListener<K, V>>,
    disk: Option<(Disk, Box<dyn Codec<V>>)>,
}

impl<K: Key, V: Send + Sync + 'static> CacheBuilder<K, V> {
    pub(super) fn new(pool: Pool, evictor: Box<dyn Evictor>) -> Self {
        Self {
            pool,
            evictor,
            name: "cache".into(),
            expiry: Expiry::NEVER,
            clock: Box::new(Instant::now),
            dataset_of: None,
            listener: None,
            disk: None,
        }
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

    /// Makes each block expire this long after it was stored.
    ///
    /// An expired block is never returned, from memory or from disk, and is evicted before any
    /// other. A handle that exists already stays valid. [`Cache::with_expiry`] sets other limits for
    /// single blocks.
    ///
    /// ```
    /// # use ebbpool_eviction::{Cache, Lru};
    /// # use std::sync::{Arc, Mutex};
    /// # use std::time::{Duration, Instant};
    /// # let pool = ebbpool_pool::Pool::new(1000)?;
    /// let now = Arc::new(Mutex::new(Instant::now()));
    /// let clock = Arc::clone(&now);
    /// let cache = Cache::builder(&pool, Lru::default())
    ///     .time_to_live(Duration::from_secs(60))
    ///     .time_source(move || *clock.lock().unwrap())
    ///     .build();
    /// cache.insert("listing", 7_u32)?;
    /// *now.lock().unwrap() += Duration::from_secs(60);
    /// assert!(cache.get("listing").is_none());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn time_to_live(mut self, limit: Duration) -> Self {
        self.expiry = self.expiry.time_to_live(limit);
        self
    }

    /// Makes each block expire this long after it was stored or last used. A hit or a fetch is a
    /// use; `peek`, `contains` and `iter` are not. See also [`time_to_live`](Self::time_to_live).
    pub fn time_to_idle(mut self, limit: Duration) -> Self {
        self.expiry = self.expiry.time_to_idle(limit);
        self
    }

    /// Reads the time from `now` instead of [`Instant::now`], for a test or for a cheaper clock.
    ///
    /// It is called with no lock held, on any thread that uses the cache or evicts from it.
    pub fn time_source(mut self, now: impl Fn() -> Instant + Send + Sync + 'static) -> Self {
        self.clock = Box::new(now);
        self
    }

    /// Sends blocks that are evicted or do not fit to `disk`, through `codec`.
    pub fn disk(mut self, disk: Disk, codec: impl Codec<V>) -> Self {
        self.disk = Some((disk, Box::new(codec)));
        self
    }

    /// Builds an empty cache.
    pub fn build(self) -> Cache<K, V> {
        let Self { pool, evictor, name, expiry, clock, dataset_of, listener, disk } = self;
        let level =
            if disk.is_some() { StorageLevel::MemoryAndDisk } else { StorageLevel::MemoryOnly };
        let (terms, clock) = (Terms { level, expiry }, TimeSource::new(clock));
        let owner = Arc::new_cyclic(|owner| {
            let listener = listener.map(|listener| with_cache(listener, owner.clone(), terms));
            Owner(Store::open(pool, &name, evictor, Hooks { dataset_of, listener, clock }, disk))
        });
        Cache { store: Arc::clone(&owner.0), owner, terms }
    }
}

fn with_cache<K: Key, V: Send + Sync + 'static>(
    listener: NoticeListener<K, V>,
    owner: Weak<Owner<K, V>>,
    terms: Terms,
) -> Listener<K, V> {
    Box::new(move |key, value, why| {
        if let Some(cache) = &Cache::upgrade(&owner, terms) {
            listener(Notice { key, value, why, cache });
        }
    })
}

impl<K, V> fmt::Debug for CacheBuilder<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
