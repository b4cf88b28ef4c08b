//! DataFusion's own caches of what it knows about files, in each of a budget's runtimes.

use std::sync::{Arc, Weak};

use datafusion::execution::cache::Cache;
use datafusion::execution::cache::cache_manager::{
    CacheManagerConfig, CachedFileMetadataEntry, DEFAULT_FILE_STATISTICS_MEMORY_LIMIT,
    DEFAULT_METADATA_CACHE_LIMIT, ListFilesCache,
};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::object_store::ObjectMeta;
use datafusion::object_store::path::Path;
use ebbpool::MemoryManager;
use ebbpool_sync::Mutex;

use super::metadata::MetadataCache;
use super::objects::same_version;

type Footers = MetadataCache<Path, CachedFileMetadataEntry>;

#[derive(Debug, Default)]
pub(crate) struct FileCaches {
    /// Each runtime has its own. DataFusion keys footers by path alone, and a path may mean another
    /// file in another runtime's stores.
    footers: Mutex<Vec<Weak<Footers>>>,
    listings: Mutex<Listings>,
}

#[derive(Debug, Default)]
struct Listings {
    caches: Vec<Weak<ListFilesCache>>,
    are_stopped: bool,
}

impl FileCaches {
    /// Gives a runtime that is being built caches in the budget. It keeps a cache of statistics or
    /// listings that the user has supplied.
    pub(crate) fn install(&self, config: &mut CacheManagerConfig, manager: &MemoryManager) {
        let footers =
            Arc::new(Footers::new(manager, "file metadata", Some(DEFAULT_METADATA_CACHE_LIMIT)));
        add(&mut self.footers.lock(), &footers);
        config.file_metadata_cache = Some(footers);

        // A builder that was made from a runtime has DataFusion's own, which only their names tell.
        config.file_statistics_cache.take_if(|cache| cache.name() == "DefaultFileStatisticsCache");
        config.list_files_cache.take_if(|cache| cache.name() == "DefaultListFilesCache");

        let limit = Some(DEFAULT_FILE_STATISTICS_MEMORY_LIMIT);
        let statistics = || Arc::new(MetadataCache::new(manager, "file statistics", limit)) as _;
        config.file_statistics_cache.get_or_insert_with(statistics);

        // Nothing checks a listing, so DataFusion's limit on them holds even when it is the default.
        let listings = || Arc::new(MetadataCache::new(manager, "file listings", None)) as _;
        let listings = config.list_files_cache.get_or_insert_with(listings);
        self.track(listings);
    }

    /// Makes [`stop_caching_listings`](Self::stop_caching_listings) cover `runtime`.
    pub(crate) fn track_listings(&self, runtime: &RuntimeEnv) {
        runtime.cache_manager.get_list_files_cache().iter().for_each(|cache| self.track(cache));
    }

    fn track(&self, cache: &Arc<ListFilesCache>) {
        let mut listings = self.listings.lock();
        add(&mut listings.caches, cache);
        if listings.are_stopped {
            drop(listings);
            cache.update_cache_limit(0);
        }
    }

    /// DataFusion keeps a folder's listing for ever, and takes each file's size, statistics and
    /// footer from it. After a replacement those would belong to one version and the bytes to
    /// another. A fresh listing also checks a query's objects, at less cost than a `head` for each.
    pub(super) fn stop_caching_listings(&self) {
        let mut listings = self.listings.lock();
        listings.are_stopped = true;
        let caches = live(&listings.caches);
        drop(listings);
        caches.iter().for_each(|cache| cache.update_cache_limit(0));
    }

    pub(super) fn forget_footers(&self, path: &Path) {
        let caches = live(&self.footers.lock());
        caches.iter().for_each(|footers| drop(footers.remove(path)));
    }

    /// DataFusion tells footers apart by size and time alone, which a quick rewrite can match.
    pub(super) fn forget_other_footers(&self, seen: &ObjectMeta) {
        let caches = live(&self.footers.lock());
        for footers in caches {
            footers.remove_if(&seen.location, |known| !same_version(&known.meta, seen));
        }
    }
}

fn add<T: ?Sized>(caches: &mut Vec<Weak<T>>, cache: &Arc<T>) {
    let cache = Arc::downgrade(cache);
    caches.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&cache));
    caches.push(cache);
}

fn live<T: ?Sized>(caches: &[Weak<T>]) -> Vec<Arc<T>> {
    caches.iter().filter_map(Weak::upgrade).collect()
}
