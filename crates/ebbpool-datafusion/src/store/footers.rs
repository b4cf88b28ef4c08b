use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use datafusion::common::{HashMap, Result, TableReference};
use datafusion::execution::cache::cache_manager::{
    CachedFileMetadataEntry, DEFAULT_METADATA_CACHE_LIMIT,
};
use datafusion::execution::cache::{Cache, CacheEntryInfo, CacheKey, CacheValue};
use datafusion::object_store::ObjectMeta;
use datafusion::object_store::path::Path;
use ebbpool::{Lru, MemoryManager};

/// Covers an entry's place in the cache and its `ObjectMeta`.
const ENTRY_OVERHEAD_BYTES: usize = 384;

/// DataFusion's cache of Parquet footers and page indexes, charged to the budget.
#[derive(Debug)]
pub(super) struct Footers {
    manager: MemoryManager,
    entries: ebbpool::Cache<Path, Entry>,
    /// The user's, if there is one. Relaxed: it publishes nothing.
    limit: AtomicUsize,
}

#[derive(Debug)]
struct Entry {
    value: CachedFileMetadataEntry,
    hits: AtomicUsize,
}

impl Footers {
    pub(super) fn new(manager: &MemoryManager) -> Self {
        let entries = manager.cache_builder(Lru::default()).name("file metadata").build();
        Self { manager: manager.clone(), entries, limit: AtomicUsize::new(usize::MAX) }
    }

    pub(super) fn remove_if(&self, path: &Path, is_stale: impl FnOnce(&ObjectMeta) -> bool) {
        if self.entries.peek(path).is_some_and(|entry| is_stale(&entry.value.meta)) {
            self.entries.remove(path);
        }
    }

    /// Drops entries, in no particular order, until they weigh no more than `bytes`.
    fn trim(&self, bytes: usize) {
        let mut excess = self.entries.stats().bytes.saturating_sub(bytes as u64);
        if excess > 0 {
            self.entries.retain(|path, entry| {
                let is_kept = excess == 0;
                excess =
                    excess.saturating_sub(entry.map_or(0, |it| weight(path, &it.value)) as u64);
                is_kept
            });
        }
    }
}

fn weight(path: &Path, value: &CachedFileMetadataEntry) -> usize {
    value.size() + 2 * path.size() + ENTRY_OVERHEAD_BYTES
}

impl Cache<Path, CachedFileMetadataEntry> for Footers {
    fn get(&self, path: &Path) -> Option<CachedFileMetadataEntry> {
        let entry = self.entries.get(path)?;
        entry.hits.fetch_add(1, Relaxed);
        Some(entry.value.clone())
    }

    fn put(&self, path: &Path, value: CachedFileMetadataEntry) -> Option<CachedFileMetadataEntry> {
        // First, or a refusal would leave the old footer in place.
        let old = self.remove(path);
        let (weight, limit) = (weight(path, &value), self.limit.load(Relaxed));
        if weight > limit {
            return old;
        }
        if limit < usize::MAX {
            self.trim(limit - weight);
        }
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
        let budget = usize::try_from(self.manager.heap().layout().storage).unwrap_or(usize::MAX);
        budget.min(self.limit.load(Relaxed))
    }

    /// DataFusion calls this for every runtime that it builds: with its own default, which leaves
    /// the limit to the budget, or with our current one, unless the user has chosen another.
    fn update_cache_limit(&self, limit: usize) {
        if limit == DEFAULT_METADATA_CACHE_LIMIT {
            self.limit.store(usize::MAX, Relaxed);
        } else if limit != self.cache_limit() {
            self.limit.store(limit, Relaxed);
            self.trim(limit);
        }
    }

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
