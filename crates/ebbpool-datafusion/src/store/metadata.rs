//! DataFusion's caches of footers, statistics and listings, charged to the budget.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use datafusion::common::{HashMap, Result, TableReference};
use datafusion::execution::cache::{Cache, CacheEntryInfo, CacheKey, CacheValue};
use ebbpool::{Expiry, Handle, Lru, MemoryManager};
use ebbpool_sync::Mutex;

/// Covers an entry's place in the cache, and the parts of a value that DataFusion does not count.
const ENTRY_OVERHEAD_BYTES: usize = 512;
/// A cache that is over its limit goes this part of the limit below it, so that it is not sorted
/// again for each entry.
const HEADROOM: usize = 8;

/// The counts are Relaxed throughout: they publish nothing.
#[derive(Debug)]
pub(super) struct MetadataCache<K, V> {
    manager: MemoryManager,
    entries: ebbpool::Cache<K, Entry<V>>,
    /// The limit that DataFusion sets when the user has not, if that leaves it to the budget.
    default_limit: Option<usize>,
    /// The user's, if there is one.
    limit: AtomicUsize,
    time_to_live: Mutex<Option<Duration>>,
    uses: AtomicU64,
}

#[derive(Debug)]
struct Entry<V> {
    value: V,
    expires: Option<Instant>,
    hits: AtomicUsize,
    /// The cache's count of uses at this entry's last.
    last_use: AtomicU64,
}

impl<K: CacheKey + 'static, V: CacheValue + 'static> MetadataCache<K, V> {
    pub(super) fn new(manager: &MemoryManager, name: &str, default_limit: Option<usize>) -> Self {
        Self {
            manager: manager.clone(),
            entries: manager.cache_builder(Lru::default()).name(name).build(),
            default_limit,
            limit: AtomicUsize::new(usize::MAX),
            time_to_live: Mutex::default(),
            uses: AtomicU64::new(0),
        }
    }

    pub(super) fn remove_if(&self, key: &K, is_stale: impl FnOnce(&V) -> bool) {
        if self.entries.peek(key).is_some_and(|entry| is_stale(&entry.value)) {
            self.entries.remove(key);
        }
    }

    /// Drops the least recently used entries if they weigh more than `bytes`.
    fn trim(&self, bytes: usize) {
        let held = || self.entries.stats().bytes;
        if held() <= bytes as u64 {
            return;
        }
        self.entries.remove_expired();
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_by_cached_key(|entry| entry.last_use.load(Relaxed));
        let mut excess = held().saturating_sub((bytes - bytes / HEADROOM) as u64);
        for entry in entries {
            if excess == 0 {
                break;
            }
            excess = excess.saturating_sub(Handle::weight(&entry));
            self.entries.remove(Handle::key(&entry));
        }
    }
}

impl<K: CacheKey + 'static, V: CacheValue + 'static> Cache<K, V> for MetadataCache<K, V> {
    fn get(&self, key: &K) -> Option<V> {
        let entry = self.entries.get(key)?;
        entry.hits.fetch_add(1, Relaxed);
        entry.last_use.store(self.uses.fetch_add(1, Relaxed), Relaxed);
        Some(entry.value.clone())
    }

    fn put(&self, key: &K, value: V) -> Option<V> {
        // First, or a refusal would leave the old value in place.
        let old = self.remove(key);
        let (size, limit) = (value.size(), self.limit.load(Relaxed));
        // A value holds its file's path again.
        let weight = size + 2 * key.size() + ENTRY_OVERHEAD_BYTES;
        // DataFusion does not keep an empty listing either, so that a folder's first file is found.
        if size == 0 || weight > limit {
            return old;
        }
        if limit < usize::MAX {
            self.trim(limit - weight);
        }
        let time_to_live = self.cache_ttl();
        let entry = Entry {
            value,
            expires: time_to_live.and_then(|limit| Instant::now().checked_add(limit)),
            hits: AtomicUsize::new(0),
            last_use: self.uses.fetch_add(1, Relaxed).into(),
        };
        let expiry = time_to_live.map_or(Expiry::NEVER, |limit| Expiry::NEVER.time_to_live(limit));
        // A refusal means that queries have the memory, and they come first.
        let _ = self.entries.with_expiry(expiry).insert_weighted(key.clone(), entry, weight as u64);
        old
    }

    fn remove(&self, key: &K) -> Option<V> {
        let old = self.entries.peek(key)?.value.clone();
        self.entries.remove(key);
        Some(old)
    }

    fn contains_key(&self, key: &K) -> bool {
        self.entries.contains(key)
    }

    fn len(&self) -> usize {
        self.entries.len()
    }

    fn clear(&self) {
        self.entries.clear();
    }

    fn name(&self) -> String {
        "ebbpool".into()
    }

    fn cache_limit(&self) -> usize {
        let limit = self.limit.load(Relaxed);
        let budget = usize::try_from(self.manager.heap().layout().storage).unwrap_or(usize::MAX);
        if limit == usize::MAX { budget } else { limit }
    }

    /// DataFusion calls this for every runtime that it builds: with its own default, or with our
    /// current limit, unless the user has chosen another.
    fn update_cache_limit(&self, limit: usize) {
        if Some(limit) == self.default_limit {
            self.limit.store(usize::MAX, Relaxed);
        } else if limit != self.cache_limit() {
            self.limit.store(limit, Relaxed);
            self.trim(limit);
        }
    }

    fn cache_ttl(&self) -> Option<Duration> {
        *self.time_to_live.lock()
    }

    fn update_cache_ttl(&self, time_to_live: Option<Duration>) {
        *self.time_to_live.lock() = time_to_live;
    }

    fn drop_table_entries(&self, table: &TableReference) -> Result<()> {
        self.entries.retain(|key, _| key.table_ref() != Some(table));
        Ok(())
    }

    fn list_entries(&self) -> HashMap<K, CacheEntryInfo<V>> {
        let describe = |entry: Handle<K, Entry<V>>| {
            let info = CacheEntryInfo {
                value: entry.value.clone(),
                size_bytes: entry.value.size(),
                hits: entry.hits.load(Relaxed),
                expires: entry.expires,
            };
            (Handle::key(&entry).clone(), info)
        };
        self.entries.iter().map(describe).collect()
    }
}
