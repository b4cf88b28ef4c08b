//! The cache of object stores' bytes.

mod blocks;
mod chunks;
mod file_caches;
mod metadata;
mod objects;
mod pinning;
mod ranges;
mod versions;
mod view;
mod writes;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, Extensions, GetOptions, GetRange, GetResult, GetResultPayload, ListResult,
    MultipartUpload, OBJECT_STORE_COALESCE_DEFAULT, ObjectMeta, ObjectStore, PutMultipartOptions,
    PutOptions, PutPayload, PutResult, RenameOptions, Result, coalesce_ranges,
};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};

pub(crate) use self::blocks::Blocks;
use self::chunks::chunk_bytes;
pub(crate) use self::file_caches::FileCaches;
use self::objects::Objects;
pub use self::pinning::ObjectVersions;
use self::view::{Shared, View};
use self::writes::{Deleting, Upload, Writing};
use crate::version::get_result;

/// An [`ObjectStore`] that keeps the byte ranges it reads in a [`Budget`](crate::Budget).
///
/// - It serves no bytes without checking their version. A query checks each object
///   [once](ObjectVersions), and then sees only that version. Outside of a query, each read that
///   the cache can answer costs a `head` request. [`immutable`](Self::immutable) skips the checks.
/// - A range is fetched once, however many ask for it at the same time. Ranges are matched
///   exactly, which suits Parquet's column chunks. A long range of `get_opts` is streamed, and
///   cached in chunks.
/// - Bytes are charged from their request until their last reader drops them.
/// - Conditional and versioned reads always go to the inner store. So do reads without both
///   bounds, and objects that have no ETag, version or modification time.
///
/// Clones share their cached bytes.
#[derive(Debug, Clone)]
pub struct CachedStore(Arc<Shared>);

impl CachedStore {
    pub(crate) fn new(
        inner: Arc<dyn ObjectStore>,
        blocks: Blocks,
        file_caches: Arc<FileCaches>,
    ) -> Self {
        Self(Arc::new(Shared { inner, objects: Objects::new(false), blocks, file_caches }))
    }

    /// A store for objects that never change once written, such as the data files of a table
    /// format. It checks nothing, so a hit makes no request. It starts with nothing cached.
    #[must_use]
    pub fn immutable(&self) -> Self {
        self.with_immutable(true)
    }

    /// A store that checks its objects, as it does unless it is [`immutable`](Self::immutable).
    #[must_use]
    pub fn revalidating(&self) -> Self {
        self.with_immutable(false)
    }

    /// The same cached bytes in front of `inner`, which is another client of the same objects.
    #[must_use]
    pub fn with_client(&self, inner: Arc<dyn ObjectStore>) -> Self {
        Self(Arc::new(Shared { inner, ..Shared::clone(&self.0) }))
    }

    fn with_immutable(&self, immutable: bool) -> Self {
        if self.0.objects.are_immutable == immutable {
            return self.clone();
        }
        Self(Arc::new(Shared { objects: Objects::new(immutable), ..Shared::clone(&self.0) }))
    }

    fn view(&self) -> View {
        View::new(&self.0)
    }

    fn observing(
        &self,
        listing: BoxStream<'static, Result<ObjectMeta>>,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        if !self.0.objects.are_immutable {
            self.0.file_caches.stop_caching_listings();
        }
        let view = self.view();
        let listed = move |meta| {
            let view = view.clone();
            async move { view.listed(meta).await }.map(Ok)
        };
        listing.and_then(listed).boxed()
    }
}

/// The range of a read that sets no condition and wants the current version.
fn plain_range(options: &GetOptions) -> Option<&Range<u64>> {
    match options {
        GetOptions {
            range: Some(GetRange::Bounded(range)),
            if_match: None,
            if_none_match: None,
            if_modified_since: None,
            if_unmodified_since: None,
            version: None,
            head: false,
            extensions: _,
        } => Some(range),
        _ => None,
    }
}

impl fmt::Display for CachedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CachedStore({})", self.0.inner)
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl ObjectStore for CachedStore {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let (view, extensions) = (self.view(), &options.extensions);
        let cached = match plain_range(&options) {
            None => None,
            Some(range) if range.end.saturating_sub(range.start) > chunk_bytes(&self.0.blocks) => {
                view.clone().stream(path, range, extensions).await?
            }
            Some(range) => {
                let read = view.read(path, std::slice::from_ref(range), extensions).await?;
                read.and_then(|(object, mut parts)| {
                    let (bytes, meta) = (parts.pop()?, object.meta()?.clone());
                    let range = range.start..range.start + bytes.len() as u64;
                    let payload = GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed());
                    Some(get_result(payload, meta, range, object.attributes()))
                })
            }
        };
        match cached {
            Some(response) => Ok(response),
            None => view.forward(path, options).await,
        }
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let view = self.view();
        if let Some((_, parts)) = view.read(path, ranges, &Extensions::default()).await? {
            return Ok(parts);
        }
        // Not the inner store's `get_ranges`, which does not say what version it has read.
        let get = async |span: Range<u64>| {
            view.forward(path, GetOptions::new().with_range(Some(span))).await?.bytes().await
        };
        coalesce_ranges(ranges, get, OBJECT_STORE_COALESCE_DEFAULT).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.observing(self.0.inner.list(prefix))
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.observing(self.0.inner.list_with_offset(prefix, offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let mut listing = self.0.inner.list_with_delimiter(prefix).await?;
        let objects = stream::iter(listing.objects).map(Ok).boxed();
        listing.objects = self.observing(objects).try_collect().await?;
        Ok(listing)
    }

    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        let _writing = Writing(&self.view(), path);
        self.0.inner.put_opts(path, data, opts).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let inner = self.0.inner.put_multipart_opts(path, opts).await?;
        Ok(Box::new(Upload { inner, view: self.view(), path: path.clone() }))
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let deleting = Arc::new(Deleting::new(self.view()));
        let starting = Arc::clone(&deleting);
        let paths = paths.inspect_ok(move |path| starting.start(path)).boxed();
        self.0.inner.delete_stream(paths).inspect(move |done| deleting.finish(done)).boxed()
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let _writing = Writing(&self.view(), to);
        self.0.inner.copy_opts(from, to, options).await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        let view = self.view();
        let _writing = (Writing(&view, from), Writing(&view, to));
        self.0.inner.rename_opts(from, to, options).await
    }
}
