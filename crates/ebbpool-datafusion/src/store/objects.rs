//! Which version of each object the cached bytes belong to.
//!
//! Blocks are keyed by the id of an [`Object`], never by its path. To invalidate a path is to
//! forget its `Object`: the next read makes a new one with a new id, and whatever an older read
//! still inserts is out of reach.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use dashmap::DashMap;
use datafusion::object_store::path::Path;
use datafusion::object_store::{Attributes, Error, GetOptions, GetResult, ObjectMeta, ObjectStore};
use ebbpool_sync::Mutex;
use foldhash::HashMap;
use futures::future::{BoxFuture, WeakShared};

/// The ranges that one read found missing, on their way. Whoever awaits it drives it, so it goes
/// on when the read that started it is dropped.
pub(super) type Fetch = BoxFuture<'static, Result<Arc<HashMap<Range<u64>, Bytes>>, Failure>>;

/// Why a fetch gave no bytes.
#[derive(Debug, Clone)]
pub(super) enum Failure {
    /// The store has another version of the object by now.
    Replaced,
    /// A store's error cannot be cloned, so the first reader to see it takes it and the others try
    /// for themselves.
    Store(Arc<Mutex<Option<Error>>>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Store(Arc::new(Mutex::new(Some(error))))
    }
}

/// One version of an object. It lives as long as a read or a cached block refers to it.
#[derive(Debug)]
pub(super) struct Object {
    pub(super) id: u64,
    pub(super) path: Path,
    /// Set by the first sight of the object. Every response has to agree with it.
    meta: OnceLock<ObjectMeta>,
    /// Set by the first response, so before any of its bytes are cached.
    attributes: OnceLock<Attributes>,
    pub(super) fetches: Mutex<HashMap<Range<u64>, WeakShared<Fetch>>>,
    objects: Arc<Objects>,
}

impl Object {
    pub(super) fn meta(&self) -> Option<&ObjectMeta> {
        self.meta.get()
    }

    pub(super) fn attributes(&self) -> Attributes {
        self.attributes.get().cloned().unwrap_or_default()
    }

    /// Whether `seen` describes this version. The first to be seen does.
    pub(super) fn is(&self, seen: &ObjectMeta) -> bool {
        same_version(self.meta.get_or_init(|| seen.clone()), seen)
    }

    /// Whether a replacement would be noticed, or cannot happen.
    pub(super) fn is_cacheable(&self) -> bool {
        let has_identity = |meta: &ObjectMeta| {
            meta.e_tag.is_some() || meta.version.is_some() || meta.last_modified.timestamp() > 0
        };
        self.objects.are_immutable || self.meta().is_some_and(has_identity)
    }

    /// Asks `store` for some of this version.
    pub(super) async fn get(
        &self,
        store: &dyn ObjectStore,
        options: GetOptions,
    ) -> Result<GetResult, Failure> {
        let response = store.get_opts(&self.path, options).await.inspect_err(|error| {
            if matches!(error, Error::NotFound { .. }) {
                self.retire();
            }
        })?;
        if !self.is(&response.meta) {
            self.retire();
            return Err(Failure::Replaced);
        }
        self.attributes.get_or_init(|| response.attributes.clone());
        Ok(response)
    }

    /// Stops new reads from finding this version.
    fn retire(&self) {
        self.objects.by_path.remove_if(&self.path, |_, current| current.as_ptr() == self);
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.retire();
    }
}

/// The latest known [`Object`] of each path in one store.
#[derive(Debug)]
pub(super) struct Objects {
    pub(super) id: u64,
    pub(super) are_immutable: bool,
    by_path: DashMap<Path, Weak<Object>, foldhash::fast::RandomState>,
}

impl Objects {
    pub(super) fn new(are_immutable: bool) -> Arc<Self> {
        Arc::new(Self { id: next_id(), are_immutable, by_path: DashMap::default() })
    }

    pub(super) fn get(&self, path: &Path) -> Option<Arc<Object>> {
        self.by_path.get(path)?.upgrade()
    }

    pub(super) fn get_or_create(self: &Arc<Self>, path: &Path) -> Arc<Object> {
        let mut current = self.by_path.entry(path.clone()).or_default();
        current.upgrade().unwrap_or_else(|| {
            let object = Arc::new(self.create(path));
            *current = Arc::downgrade(&object);
            object
        })
    }

    /// The version of `path` that `meta` describes.
    pub(super) fn version(self: &Arc<Self>, path: &Path, meta: &ObjectMeta) -> Arc<Object> {
        let latest = self.get_or_create(path);
        if latest.is(meta) {
            return latest;
        }
        let other = self.create(path);
        other.meta.get_or_init(|| meta.clone());
        Arc::new(other)
    }

    pub(super) fn forget(&self, path: &Path) {
        self.by_path.remove(path);
    }

    fn create(self: &Arc<Self>, path: &Path) -> Object {
        Object {
            id: next_id(),
            path: path.clone(),
            meta: OnceLock::new(),
            attributes: OnceLock::new(),
            fetches: Mutex::default(),
            objects: Arc::clone(self),
        }
    }
}

fn next_id() -> u64 {
    // Relaxed: only uniqueness matters. It spans stores, because they share one cache.
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    NEXT_ID.fetch_add(1, Relaxed)
}

/// A listing and a read describe one object differently: S3 lists no version and rounds the time
/// of a read to seconds, and Azure quotes an ETag in one but not the other.
pub(super) fn same_version(a: &ObjectMeta, b: &ObjectMeta) -> bool {
    let versions_differ = matches!((&a.version, &b.version), (Some(a), Some(b)) if a != b);
    let rounded = a.last_modified.timestamp_subsec_nanos() == 0
        || b.last_modified.timestamp_subsec_nanos() == 0;
    let same_content = match (&a.e_tag, &b.e_tag) {
        (Some(a), Some(b)) => a.trim_matches('"') == b.trim_matches('"'),
        _ if rounded => a.last_modified.timestamp() == b.last_modified.timestamp(),
        _ => a.last_modified == b.last_modified,
    };
    a.size == b.size && same_content && !versions_differ
}
