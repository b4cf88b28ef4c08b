use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use ballista_core::config::BALLISTA_JOB_NAME;
use datafusion::error::Result;
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::prelude::SessionConfig;
use ebbpool_datafusion::{Budget, CachedStore};
use ebbpool_sync::Mutex;
use lru::LruCache;
use object_store::ObjectStore;
use url::{Position, Url};

/// The bytes of a store that has dropped out of this many are evicted in time.
const MOST_STORES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// The settings that a session's stores are made from.
type Settings = Arc<[(String, Option<String>)]>;

/// The cached stores of an executor.
///
/// Each job reaches an executor as a new session. Sessions share cached bytes if they have the same
/// settings, and so the same endpoints and credentials.
pub(crate) struct Stores {
    budget: Budget,
    cache_files: bool,
    cached: Mutex<LruCache<(Settings, String), CachedStore>>,
}

impl Stores {
    pub(crate) fn new(budget: Budget, cache_files: bool) -> Arc<Self> {
        Arc::new(Self { budget, cache_files, cached: Mutex::new(LruCache::new(MOST_STORES)) })
    }

    /// The stores of `inner`, which was made for `session`, behind the cache.
    pub(crate) fn wrap(
        self: &Arc<Self>,
        inner: Arc<dyn ObjectStoreRegistry>,
        session: &SessionConfig,
    ) -> Arc<dyn ObjectStoreRegistry> {
        let entries = session.options().entries().into_iter().map(|entry| (entry.key, entry.value));
        let mut settings: Vec<_> = entries.filter(|(key, _)| may_choose_store(key)).collect();
        settings.sort_unstable();
        Arc::new(SessionStores { inner, settings: settings.into(), stores: Arc::clone(self) })
    }
}

/// The others vary between the jobs of one client.
fn may_choose_store(setting: &str) -> bool {
    !setting.starts_with("datafusion.") && setting != BALLISTA_JOB_NAME
}

struct SessionStores {
    inner: Arc<dyn ObjectStoreRegistry>,
    settings: Settings,
    stores: Arc<Stores>,
}

impl SessionStores {
    fn key(&self, url: &Url) -> (Settings, String) {
        (Arc::clone(&self.settings), url[..Position::AfterPort].to_owned())
    }
}

impl ObjectStoreRegistry for SessionStores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        let replaced = self.inner.register_store(url, store);
        self.stores.cached.lock().pop(&self.key(url));
        replaced
    }

    fn deregister_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        self.inner.deregister_store(url)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        let Stores { budget, cache_files, cached } = &*self.stores;
        let client = self.inner.get_store(url)?;
        if url.scheme() == "file" && !cache_files {
            return Ok(client);
        }
        let mut cached = cached.lock();
        let store = cached.get_or_insert(self.key(url), || budget.cache(Arc::clone(&client)));
        Ok(Arc::new(store.with_client(client)))
    }
}

impl fmt::Debug for SessionStores {
    /// Without the settings, which have the credentials.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionStores").field("inner", &self.inner).finish_non_exhaustive()
    }
}
