//! Invalidation on writes.

use async_trait::async_trait;
use datafusion::object_store::path::Path;
use datafusion::object_store::{MultipartUpload, PutPayload, PutResult, Result, UploadPart};

use super::view::View;

/// Invalidates a path when the write to it is over. One that failed or was dropped half-way may
/// have reached the store all the same.
#[must_use = "the path is invalidated when this is dropped"]
pub(super) struct Writing<'a>(pub(super) &'a View, pub(super) &'a Path);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.0.written(self.1);
    }
}

/// An upload, which replaces its object on completion.
#[derive(Debug)]
pub(super) struct Upload {
    pub(super) inner: Box<dyn MultipartUpload>,
    pub(super) view: View,
    pub(super) path: Path,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        self.inner.put_part(data)
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let _writing = Writing(&self.view, &self.path);
        self.inner.complete().await
    }

    async fn abort(&mut self) -> Result<()> {
        self.inner.abort().await
    }
}

/// The paths that a bulk delete has taken and not yet confirmed. An error need not name its path,
/// so whatever is left is invalidated on each error and at the end.
pub(super) struct Deleting {
    view: View,
    unconfirmed: ebbpool_sync::Mutex<foldhash::HashSet<Path>>,
}

impl Deleting {
    pub(super) fn new(view: View) -> Self {
        Self { view, unconfirmed: Default::default() }
    }

    pub(super) fn start(&self, path: &Path) {
        self.unconfirmed.lock().insert(path.clone());
    }

    pub(super) fn finish(&self, outcome: &Result<Path>) {
        match outcome {
            Ok(path) => {
                self.unconfirmed.lock().remove(path);
                self.view.written(path);
            }
            Err(_) => self.invalidate_unconfirmed(),
        }
    }

    fn invalidate_unconfirmed(&self) {
        self.unconfirmed.lock().iter().for_each(|path| self.view.written(path));
    }
}

impl Drop for Deleting {
    fn drop(&mut self) {
        self.invalidate_unconfirmed();
    }
}
