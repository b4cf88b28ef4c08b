use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use datafusion::common::{HashMap, Result, TableReference};
use datafusion::execution::cache::cache_manager::CachedFileMetadataEntry;
use datafusion::execution::cache::{Cache, CacheEntryInfo, CacheKey, CacheValue};
use ebbpool::{Lru, MemoryManager};
use ebbpool_sync::Mutex;
use object_store::path::Path;

/// Covers an entry's place in the cache and its `ObjectMeta`.
const ENTRY_OVERHEAD_BYTES: usize = 384;

/// The metadata caches of a budget's runtimes.
///
/// Each runtime has its own. DataFusion keys footers by path alone, and a path may mean another
/// file in another runtime's stores.
#[derive(Debug)]
pub(crate) struct MetadataCaches(Mutex<Vec<Weak<MetadataCache>>>);

impl MetadataCaches {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub(crate) fn add(&self, manager: &MemoryManager) -> Arc<MetadataCache> {
        let entries = manager.cache_builder(Lru::default()).name("file metadata").build();
        let cache = Arc::new(MetadataCache { manager: manager.clone(), entries });
        let mut caches = self.0.lock();
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(Arc::downgrade(&cache));
        cache
    }

    pub(crate) fn forget(&self, path: &Path) {
        let caches: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        for cache in caches {
            cache.entries.remove(path);
        }
    }
}

/// DataFusion's cache of Parquet footers and page indexes, charged to the budget.
#[derive(Debug)]
pub(crate) struct MetadataCache {
    manager: MemoryManager,
    entries: ebbpool::Cache<Path, Entry>,
}

#[derive(Debug)]
struct Entry {
    value: CachedFileMetadataEntry,
    hits: AtomicUsize,
}

impl Cache<Path, CachedFileMetadataEntry> for MetadataCache {
    fn get(&self, path: &Path) -> Option<CachedFileMetadataEntry> {
        let entry = self.entries.get(path)?;
        entry.hits.fetch_add(1, Relaxed);
        Some(entry.value.clone())
    }

    fn put(&self, path: &Path, value: CachedFileMetadataEntry) -> Option<CachedFileMetadataEntry> {
        // First, or a refusal would leave the old footer in place.
        let old = self.remove(path);
        let weight = value.size() + 2 * path.size() + ENTRY_OVERHEAD_BYTES;
        let entry = Entry { value, hits: AtomicUsize::new(0) };
        // A refusal means that queries have the memory, and they come first.
        let _ = self.entries.insert_weighted(path.clone(), entry, weight as u64);
        old
    }

    fn remove(&self, path: &Path) -> Option<CachedFileMetadataEntry> {
        let old = self.entries.peek(path)?.value.clone();
        self.entries.remove(path);
        Some(old)
    }

    fn contains_key(&self, path: &Path) -> bool {
        self.entries.contains(path)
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
        usize::try_from(self.manager.heap().layout().storage).unwrap_or(usize::MAX)
    }

    /// The budget is the limit. DataFusion calls this with its own default for every runtime.
    fn update_cache_limit(&self, _limit: usize) {}

    fn cache_ttl(&self) -> Option<Duration> {
        None
    }

    fn update_cache_ttl(&self, _ttl: Option<Duration>) {}

    /// Footers belong to files, not to tables.
    fn drop_table_entries(&self, _table: &TableReference) -> Result<()> {
        Ok(())
    }

    fn list_entries(&self) -> HashMap<Path, CacheEntryInfo<CachedFileMetadataEntry>> {
        let mut listed = HashMap::new();
        self.entries.retain(|path, entry| {
            if let Some(Entry { value, hits }) = entry {
                let (size_bytes, hits) = (value.size(), hits.load(Relaxed));
                let info = CacheEntryInfo { value: value.clone(), size_bytes, hits, expires: None };
                listed.insert(path.clone(), info);
            }
            true
        });
        listed
    }
}
