use std::sync::Arc;

use dashmap::DashMap;
use datafusion::error::Result;
use datafusion::execution::object_store::ObjectStoreRegistry;
use ebbpool_datafusion::{Budget, CachedStore};
use object_store::ObjectStore;
use url::{Position, Url};

/// A session's object stores, behind the cache.
///
/// Sessions do not share cached bytes, since each may have its own endpoints and credentials.
#[derive(Debug)]
pub(crate) struct SessionStores {
    inner: Arc<dyn ObjectStoreRegistry>,
    budget: Budget,
    cache_files: bool,
    cached: DashMap<String, CachedStore>,
}

impl SessionStores {
    pub(crate) fn new(
        inner: Arc<dyn ObjectStoreRegistry>,
        budget: Budget,
        cache_files: bool,
    ) -> Self {
        Self { inner, budget, cache_files, cached: DashMap::new() }
    }
}

/// The part of a URL that names its store.
fn key(url: &Url) -> String {
    url[..Position::AfterPort].to_owned()
}

impl ObjectStoreRegistry for SessionStores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        let replaced = self.inner.register_store(url, store);
        self.cached.clear();
        replaced
    }

    fn deregister_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        let removed = self.inner.deregister_store(url);
        self.cached.clear();
        removed
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        if url.scheme() == "file" && !self.cache_files {
            return self.inner.get_store(url);
        }
        let wrap = || self.inner.get_store(url).map(|store| self.budget.cache(store));
        Ok(Arc::new(self.cached.entry(key(url)).or_try_insert_with(wrap)?.clone()))
    }
}
