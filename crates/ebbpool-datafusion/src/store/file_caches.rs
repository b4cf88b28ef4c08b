//! DataFusion's own caches of what it knows about files, in each of a budget's runtimes.

use std::sync::{Arc, Weak};

use datafusion::execution::cache::Cache;
use datafusion::execution::cache::cache_manager::{CacheManagerConfig, ListFilesCache};
use datafusion::execution::cache::default_cache::DefaultCache;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::object_store::ObjectMeta;
use datafusion::object_store::path::Path;
use ebbpool::MemoryManager;
use ebbpool_sync::Mutex;

use super::footers::Footers;
use super::objects::same_version;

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
    /// Gives a runtime that is being built a cache of footers in the budget.
    pub(crate) fn install(&self, config: &mut CacheManagerConfig, manager: &MemoryManager) {
        let footers = Arc::new(Footers::new(manager));
        add(&mut self.footers.lock(), &footers);
        config.file_metadata_cache = Some(footers);

        // DataFusion would make the same cache, but out of our reach.
        let limit = config.list_files_cache_limit;
        let listings =
            config.list_files_cache.get_or_insert_with(|| Arc::new(DefaultCache::new(limit)));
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
            footers.remove_if(&seen.location, |known| !same_version(known, seen));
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
