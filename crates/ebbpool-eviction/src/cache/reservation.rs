use std::fmt;
use std::sync::Arc;

use ebbpool_pool::{Account, Purpose};

use crate::charge::Charge;
use crate::store::IfPresent;
use crate::{Cache, InsertError, Key};

/// Unroll memory: room for a block that is being built, and whose size is not known yet.
///
/// It counts as storage and cannot be evicted. Dropping it gives the room back.
///
/// ```
/// # use ebbpool_eviction::{Cache, Lru};
/// # let pool = ebbpool_pool::Pool::new(1000)?;
/// let cache = Cache::new(&pool, Lru::default());
/// let (mut room, mut text) = (cache.reserve("log"), String::new());
/// for line in ["started\n", "stopped\n"] {
///     room.grow(2 * line.len() as u64)?;
///     text.push_str(line);
/// }
/// text.shrink_to_fit();
/// room.commit(text, 16)?;
/// assert_eq!(pool.usage().storage, 16);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "the room goes back to the budget as soon as this is dropped"]
pub struct UnrollReservation<K, V> {
    pub(super) charge: Charge<Arc<Account>>,
    pub(super) cache: Cache<K, V>,
    pub(super) key: K,
    dataset: Option<u64>,
}

impl<K: Key, V: Send + Sync + 'static> Cache<K, V> {
    /// An empty reservation for a block of `key`. [`unroll`](Self::unroll) drives one for you.
    pub fn reserve(&self, key: K) -> UnrollReservation<K, V> {
        UnrollReservation {
            charge: Charge::new(Arc::clone(&self.store.account), Purpose::Unroll),
            cache: self.clone(),
            dataset: self.store.dataset_of(&key),
            key,
        }
    }
}

impl<K: Key, V: Send + Sync + 'static> UnrollReservation<K, V> {
    /// The bytes reserved.
    pub fn size(&self) -> u64 {
        self.charge.bytes()
    }

    /// Reserves `bytes` more, evicting as an insert of the key would. It never waits.
    ///
    /// # Errors
    ///
    /// If there is no room. The reservation keeps what it had.
    pub fn grow(&mut self, bytes: u64) -> Result<(), ebbpool_pool::Error> {
        self.charge.grow(bytes, &self.cache.store.excluding(self.dataset, None))
    }

    /// Stores `value` as the key's block, charged exactly `weight`. Whatever the reservation lacks
    /// is reserved first, and whatever is left over goes back, so that it ends empty.
    ///
    /// # Errors
    ///
    /// If there is no room. The reservation keeps what it had.
    pub fn commit(&mut self, value: V, weight: u64) -> Result<(), InsertError<V>> {
        let Self { charge, cache, key, .. } = self;
        cache.store.insert(
            (key.clone(), value),
            (weight, cache.level),
            IfPresent::Replace,
            charge,
        )?;
        charge.shrink_to(0);
        Ok(())
    }
}

impl<K, V> fmt::Debug for UnrollReservation<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UnrollReservation")
            .field("size", &self.charge.bytes())
            .finish_non_exhaustive()
    }
}
