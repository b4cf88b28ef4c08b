//! Which version of each object the cached bytes belong to.
//!
//! Blocks are keyed by the id of an [`Object`], never by its path. To invalidate a path is to
//! forget its `Object`: the next read makes a new one with a new id, and whatever an older read
//! still inserts is out of reach.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use dashmap::DashMap;
use ebbpool_sync::Mutex;
use foldhash::HashMap;
use futures::future::WeakShared;
use object_store::path::Path;
use object_store::{Attributes, ObjectMeta};

use super::ranges::Fetch;

/// One version of an object. It lives as long as a read or a cached block refers to it.
#[derive(Debug)]
pub(super) struct Object {
    pub(super) id: u64,
    pub(super) path: Path,
    /// Set by the first response. Every later response has to agree with it.
    pub(super) version: OnceLock<(ObjectMeta, Attributes)>,
    pub(super) fetches: Mutex<HashMap<Range<u64>, WeakShared<Fetch>>>,
    objects: Arc<Objects>,
}

impl Object {
    pub(super) fn meta(&self) -> Option<&ObjectMeta> {
        self.version.get().map(|(meta, _)| meta)
    }

    /// Whether `seen` is known to describe this version.
    pub(super) fn is(&self, seen: &ObjectMeta) -> bool {
        self.meta().is_some_and(|known| same_version(known, seen))
    }

    /// Stops new reads from finding this version.
    pub(super) fn retire(&self) {
        self.objects.by_path.remove_if(&self.path, |_, current| current.as_ptr() == self);
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.retire();
    }
}

/// The current [`Object`] of each path in one store.
#[derive(Debug, Default)]
pub(super) struct Objects {
    by_path: DashMap<Path, Weak<Object>, foldhash::fast::RandomState>,
}

impl Objects {
    pub(super) fn get(&self, path: &Path) -> Option<Arc<Object>> {
        self.by_path.get(path)?.upgrade()
    }

    pub(super) fn get_or_create(self: &Arc<Self>, path: &Path) -> Arc<Object> {
        // Relaxed: only uniqueness matters. It spans stores, because they share one cache.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);

        let mut current = self.by_path.entry(path.clone()).or_default();
        current.upgrade().unwrap_or_else(|| {
            let object = Arc::new(Object {
                id: NEXT_ID.fetch_add(1, Relaxed),
                path: path.clone(),
                version: OnceLock::new(),
                fetches: Mutex::default(),
                objects: Arc::clone(self),
            });
            *current = Arc::downgrade(&object);
            object
        })
    }

    pub(super) fn forget(&self, path: &Path) {
        self.by_path.remove(path);
    }
}

/// A listing and a read describe one object differently: S3 lists no version and rounds the time
/// of a read to seconds, and Azure quotes an ETag in one but not the other.
fn same_version(a: &ObjectMeta, b: &ObjectMeta) -> bool {
    let versions_differ = matches!((&a.version, &b.version), (Some(a), Some(b)) if a != b);
    let same_content = match (&a.e_tag, &b.e_tag) {
        (Some(a), Some(b)) => a.trim_matches('"') == b.trim_matches('"'),
        _ => a.last_modified == b.last_modified,
    };
    a.size == b.size && same_content && !versions_differ
}
