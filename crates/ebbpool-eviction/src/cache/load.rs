//! Getting a block, or loading it once for everyone who asks.

use ebbpool_sync::{Caller, finish_blocking};

use super::leader::{Leader, Role};
use crate::{Cache, CacheError, Handle, Key, LoadError, StorageLevel, Weigh};

/// How a loaded value's weight is known.
enum Weight<K, V> {
    Declared(u64),
    Measured(fn(&Cache<K, V>, &K, &V) -> u64),
}

impl<K: Key, V: Send + Sync + 'static> Cache<K, V> {
    /// Returns `key`'s block from memory or from disk, or else stores and returns what `loader` gives.
    ///
    /// One loader runs for a key however many callers ask, blocking or async; the others wait and
    /// share its block. If it fails, panics or is dropped, one waiter takes over with its own
    /// loader. If that fails too, or if there was no room, all the waiters load side by side. If a
    /// loader is still running at the pool's deadline, one waiter loads too. The first value is cached.
    ///
    /// If the key is written or removed during a load, the loaded value is
    /// returned but not cached.
    ///
    /// The loader runs with no lock held. Its value is charged once it exists; when the size is
    /// known, [`get_or_load_weighted`](Self::get_or_load_weighted) makes room first.
    ///
    /// # Errors
    ///
    /// This caller's loader failed, or there is no room in memory for the block.
    #[inline]
    pub fn get_or_load<E>(
        &self,
        key: K,
        loader: impl FnOnce() -> Result<V, E>,
    ) -> Result<Handle<K, V>, LoadError<V, E>>
    where
        V: Weigh,
    {
        self.get_or_load_blocking(key, Weight::Measured(Self::weigh), loader)
    }

    /// As [`get_or_load`](Self::get_or_load), but `weight` bytes are reserved before the loader runs,
    /// and the block is charged exactly that.
    ///
    /// ```
    /// # use ebbpool_eviction::{Cache, Lru};
    /// # let pool = ebbpool_pool::Pool::new(1000)?;
    /// let cache = Cache::new(&pool, Lru::default());
    /// let read_page = || {
    ///     assert_eq!(pool.usage().storage, 512);
    ///     std::io::Result::Ok(vec![7_u8; 512])
    /// };
    /// assert_eq!(cache.get_or_load_weighted(1, 512, read_page)?[0], 7);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`get_or_load`](Self::get_or_load). Without room, the loader does not run.
    #[inline]
    pub fn get_or_load_weighted<E>(
        &self,
        key: K,
        weight: u64,
        loader: impl FnOnce() -> Result<V, E>,
    ) -> Result<Handle<K, V>, LoadError<V, E>> {
        self.get_or_load_blocking(key, Weight::Declared(weight), loader)
    }

    /// [`get_or_load`](Self::get_or_load) for any executor. It is cancel-safe, and evicts and reads
    /// the disk through the pool's blocking hook.
    ///
    /// ```
    /// # use ebbpool_eviction::{Cache, Lru};
    /// # let pool = ebbpool_pool::Pool::new(1000)?;
    /// let cache = Cache::new(&pool, Lru::default());
    /// let download = async { std::io::Result::Ok(String::from("footer")) };
    /// let footer = futures::executor::block_on(cache.get_or_load_async("part-0", download))?;
    /// assert_eq!(*footer, "footer");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`get_or_load`](Self::get_or_load).
    pub async fn get_or_load_async<E>(
        &self,
        key: K,
        loader: impl Future<Output = Result<V, E>>,
    ) -> Result<Handle<K, V>, LoadError<V, E>>
    where
        V: Weigh,
    {
        match self.get(&key) {
            Some(block) => Ok(block),
            None => self.load(key, Weight::Measured(Self::weigh), Caller::Async, loader).await,
        }
    }

    /// [`get_or_load_weighted`](Self::get_or_load_weighted) for any executor.
    ///
    /// # Errors
    ///
    /// As [`get_or_load_weighted`](Self::get_or_load_weighted).
    pub async fn get_or_load_weighted_async<E>(
        &self,
        key: K,
        weight: u64,
        loader: impl Future<Output = Result<V, E>>,
    ) -> Result<Handle<K, V>, LoadError<V, E>> {
        match self.get(&key) {
            Some(block) => Ok(block),
            None => self.load(key, Weight::Declared(weight), Caller::Async, loader).await,
        }
    }

    #[inline]
    fn get_or_load_blocking<E>(
        &self,
        key: K,
        weight: Weight<K, V>,
        loader: impl FnOnce() -> Result<V, E>,
    ) -> Result<Handle<K, V>, LoadError<V, E>> {
        match self.get(&key) {
            Some(block) => Ok(block),
            None => finish_blocking(self.load(key, weight, Caller::Blocking, async { loader() })),
        }
    }

    async fn load<E>(
        &self,
        key: K,
        weight: Weight<K, V>,
        caller: Caller,
        loader: impl Future<Output = Result<V, E>>,
    ) -> Result<Handle<K, V>, LoadError<V, E>> {
        let mut leader = match self.join_flight(key, caller).await.map_err(LoadError::NotLoaded)? {
            Role::Done(block) => return Ok(block),
            Role::Lead(leader) => leader,
        };
        if leader.has_copy() {
            let fetched;
            (leader, fetched) = leader.step(caller, Leader::read_back).await;
            match fetched {
                Ok(Some(block)) => return Ok(block),
                Err(error @ CacheError::Memory(_)) => return Err(LoadError::NotLoaded(error)),
                // The copy was damaged, and the loader makes up for it.
                _ => {}
            }
        }
        if let Weight::Declared(weight) = weight {
            let weight = self.store.charged_weight(&leader.key, weight);
            let caller = if leader.may_block_for(weight) { caller } else { Caller::Blocking };
            let reserved;
            (leader, reserved) = leader.step(caller, move |leader| leader.reserve(weight)).await;
            reserved.map_err(LoadError::NotLoaded)?;
        }

        let value = loader.await.map_err(LoadError::Loader)?;
        if matches!(weight, Weight::Measured(_)) && self.store.owes_footprint() {
            (leader, ()) = leader.step(caller, |leader| leader.pay_footprint()).await;
        }
        let weight = match weight {
            Weight::Declared(weight) => self.store.charged_weight(&leader.key, weight),
            Weight::Measured(weigh) => weigh(self, &leader.key, &value),
        };
        let may_block =
            leader.metadata.level == StorageLevel::DiskOnly || leader.may_block_for(weight);
        let finisher = if may_block { caller } else { Caller::Blocking };
        let (leader, stored) =
            leader.step(finisher, move |leader| leader.finish(value, weight)).await;
        let block = stored.map_err(LoadError::NotStored)?;
        if leader.writes_ahead {
            let block = block.clone();
            leader.step(caller, move |leader| leader.write_ahead(&block)).await;
        }
        Ok(block)
    }
}
