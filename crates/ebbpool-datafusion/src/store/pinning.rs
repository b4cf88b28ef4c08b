//! Telling cached stores which query is calling them.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::TaskContext;
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions, Result,
};
use futures::stream::BoxStream;
use url::Url;

use super::versions::{QUERY, Versions};
use crate::context::copy;

/// The versions of the objects that one query reads through [cached stores](crate::CachedStore).
///
/// The query's first listing or read of an object settles its version, which takes at most one
/// `head` request. Every later read gives bytes of that version, or fails.
///
/// [`Budget::session`](crate::Budget::session) and [`Budget::run`](crate::Budget::run) make one for
/// each query. An engine that [admits](crate::Budget::admit) plans makes its own. Clones share the
/// versions, which hold until the last is dropped.
#[derive(Debug, Clone, Default)]
pub struct ObjectVersions(Arc<Versions>);

impl ObjectVersions {
    /// A copy of `context` whose stores keep to these versions. A Parquet scan takes its store when
    /// it is planned, so plan with the copy's runtime too.
    pub fn pin(&self, context: &TaskContext) -> TaskContext {
        copy(context).with_runtime(self.pin_runtime(&context.runtime_env()))
    }

    pub(crate) fn pin_runtime(&self, runtime: &RuntimeEnv) -> Arc<RuntimeEnv> {
        let mut runtime = runtime.clone();
        let (inner, query) = (runtime.object_store_registry, Arc::downgrade(&self.0));
        runtime.object_store_registry = Arc::new(Pinned { inner, query });
        Arc::new(runtime)
    }

    /// Forgets every version, and returns whether a read had found its own gone.
    pub(crate) fn reset(&self) -> bool {
        self.0.reset()
    }
}

/// A registry or a store, as one query sees it.
#[derive(Debug)]
struct Pinned<T> {
    inner: T,
    /// Weak, or a table that keeps its store would keep to these versions for ever.
    query: Weak<Versions>,
}

impl ObjectStoreRegistry for Pinned<Arc<dyn ObjectStoreRegistry>> {
    fn register_store(&self, at: &Url, new: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        self.inner.register_store(at, new)
    }

    fn deregister_store(&self, at: &Url) -> DataFusionResult<Arc<dyn ObjectStore>> {
        self.inner.deregister_store(at)
    }

    fn get_store(&self, at: &Url) -> DataFusionResult<Arc<dyn ObjectStore>> {
        Ok(Arc::new(Pinned { inner: self.inner.get_store(at)?, query: self.query.clone() }))
    }
}

impl<T> Pinned<T> {
    fn call<R>(&self, call: impl FnOnce() -> R) -> R {
        QUERY.sync_scope(self.query.clone(), call)
    }

    fn request<F: Future>(&self, request: F) -> impl Future<Output = F::Output> {
        QUERY.scope(self.query.clone(), request)
    }
}

impl<T: fmt::Display> fmt::Display for Pinned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

type Stream<T> = BoxStream<'static, Result<T>>;

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl ObjectStore for Pinned<Arc<dyn ObjectStore>> {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.request(self.inner.get_opts(path, options)).await
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.request(self.inner.get_ranges(path, ranges)).await
    }

    fn list(&self, prefix: Option<&Path>) -> Stream<ObjectMeta> {
        self.call(|| self.inner.list(prefix))
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> Stream<ObjectMeta> {
        self.call(|| self.inner.list_with_offset(prefix, offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.request(self.inner.list_with_delimiter(prefix)).await
    }

    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        self.request(self.inner.put_opts(path, data, opts)).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.request(self.inner.put_multipart_opts(path, opts)).await
    }

    fn delete_stream(&self, paths: Stream<Path>) -> Stream<Path> {
        self.call(|| self.inner.delete_stream(paths))
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.request(self.inner.copy_opts(from, to, options)).await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        self.request(self.inner.rename_opts(from, to, options)).await
    }
}
