//! The version of each object that one query reads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use dashmap::DashMap;
use datafusion::object_store::ObjectMeta;
use datafusion::object_store::path::Path;
use tokio::sync::OnceCell;

tokio::task_local! {
    /// The query that a store is being called for. Unlike a request's extensions, this reaches
    /// every method, and through any wrapper around a cached store.
    pub(super) static QUERY: Weak<Versions>;
}

#[derive(Debug, Default)]
pub(super) struct Versions {
    /// By store and path. Whoever asks first finds out, and the others wait for that.
    seen: DashMap<(u64, Path), Arc<OnceCell<ObjectMeta>>, foldhash::fast::RandomState>,
    /// Relaxed: it is read only after the error that follows a replacement has arrived.
    replaced: AtomicBool,
}

impl Versions {
    /// Those of the query that is calling, if any.
    pub(super) fn current() -> Option<Arc<Self>> {
        QUERY.try_with(Weak::upgrade).ok().flatten()
    }

    pub(super) fn of(&self, store: u64, path: &Path) -> Arc<OnceCell<ObjectMeta>> {
        Arc::clone(&self.seen.entry((store, path.clone())).or_default())
    }

    pub(super) fn forget(&self, store: u64, path: &Path) {
        self.seen.remove(&(store, path.clone()));
    }

    pub(super) fn note_replacement(&self) {
        self.replaced.store(true, Relaxed);
    }

    /// Forgets every version, and returns whether a read had found its own gone.
    pub(super) fn reset(&self) -> bool {
        self.seen.clear();
        self.replaced.swap(false, Relaxed)
    }
}
