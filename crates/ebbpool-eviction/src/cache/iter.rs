//! Going through the blocks in memory.

use std::fmt;

use smallvec::SmallVec;

use crate::store::{Scan, Store};
use crate::{Cache, Handle};

/// The blocks of a cache, from [`Cache::iter`].
#[must_use = "an iterator does nothing until it is read"]
pub struct Iter<'a, K, V> {
    store: &'a Store<K, V>,
    /// `None` once it has ended.
    scan: Option<Scan<'a, K, V>>,
}

impl<K, V> Cache<K, V> {
    /// The blocks in memory, in no particular order. It does not count as a use of them.
    ///
    /// A key that is neither written nor removed meanwhile comes exactly once; any other may be
    /// missed or repeated. The iterator holds no lock and pins no block between calls, but while it
    /// exists the cache's tables do not shrink.
    ///
    /// ```
    /// # use ebbpool_eviction::{Cache, Handle, Lru};
    /// # let pool = ebbpool_pool::Pool::new(1000)?;
    /// let cache = Cache::new(&pool, Lru::default());
    /// cache.insert("pages", 7_u32)?;
    /// let entries: Vec<_> = cache.iter().map(|block| (*Handle::key(&block), *block)).collect();
    /// assert_eq!(entries, [("pages", 7)]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn iter(&self) -> Iter<'_, K, V> {
        let store = &*self.store;
        Iter { store, scan: Some(Scan::new(store, &mut store.state.lock(), 0)) }
    }
}

impl<'a, K, V> IntoIterator for &'a Cache<K, V> {
    type Item = Handle<K, V>;
    type IntoIter = Iter<'a, K, V>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<K, V> Iterator for Iter<'_, K, V> {
    type Item = Handle<K, V>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut batch = SmallVec::<[_; 1]>::new();
        while let Some(state) = self.scan.as_mut()?.next_batch(1, &mut batch) {
            let block = batch.pop().map(|id| self.store.pin(&state, id));
            drop(state);
            if let Some(block) = block.filter(|block| self.store.is_valid(block, false)) {
                return Some(block);
            }
        }
        self.scan = None;
        None
    }
}

impl<K, V> fmt::Debug for Iter<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Iter").finish_non_exhaustive()
    }
}
