mod objects;
mod ranges;
mod writes;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use dashmap::DashSet;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, Extensions, GetOptions, GetRange, GetResult, GetResultPayload, ListResult,
    MultipartUpload, ObjectMeta, ObjectStore, PutMultipartOptions, PutOptions, PutPayload,
    PutResult, RenameOptions, Result,
};

use self::objects::{Object, Objects};
pub(crate) use self::ranges::Ranges;
use self::writes::{Deleting, Upload, Writing};
use crate::metadata::MetadataCaches;

/// A read that finds its object replaced this many times in a row goes straight to the store.
const READ_ATTEMPTS: usize = 3;

/// An [`ObjectStore`] that keeps the byte ranges it reads in a [`Budget`](crate::Budget).
///
/// - A range is fetched once, however many ask for it at the same time. Ranges are matched
///   exactly, which suits Parquet's column chunks.
/// - An object's bytes are forgotten when it is written, renamed or deleted through this store,
///   and when any listing, `head` or read shows another ETag or version. A change that nothing
///   has shown yet is not noticed: see [`revalidating`](Self::revalidating).
/// - Conditional and versioned reads always go to the inner store. So do reads without both
///   bounds and ranges above a quarter of the budget, which stay streams.
///
/// Clones share their cached bytes.
#[derive(Debug, Clone)]
pub struct CachedStore {
    shared: Arc<Shared>,
    /// The paths that a revalidating handle has checked.
    checked: Option<Arc<DashSet<Path>>>,
}

#[derive(Debug)]
struct Shared {
    inner: Arc<dyn ObjectStore>,
    objects: Arc<Objects>,
    ranges: Ranges,
    metadata: Arc<MetadataCaches>,
}

impl Shared {
    fn invalidate(&self, path: &Path) {
        self.objects.forget(path);
        // DataFusion tells footers apart by size and time alone, which a quick rewrite can match.
        self.metadata.forget(path);
    }

    fn observe(&self, seen: &ObjectMeta) {
        if self.objects.get(&seen.location).is_some_and(|object| !object.is(seen)) {
            self.invalidate(&seen.location);
        }
    }
}

impl CachedStore {
    pub(crate) fn new(
        inner: Arc<dyn ObjectStore>,
        ranges: Ranges,
        metadata: Arc<MetadataCaches>,
    ) -> Self {
        let shared = Shared { inner, objects: Arc::default(), ranges, metadata };
        Self { shared: Arc::new(shared), checked: None }
    }

    /// A handle to the same cached bytes that checks each object with a `head` request before it
    /// first serves any of them, and so sees every change made before the handle was.
    ///
    /// Make one for each unit of work that reads objects without listing them first.
    pub fn revalidating(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), checked: Some(Arc::default()) }
    }

    async fn revalidate(&self, path: &Path, extensions: &Extensions) -> Result<()> {
        if let Some(checked) = self.checked.as_ref().filter(|checked| !checked.contains(path)) {
            if self.shared.objects.get(path).is_some() {
                let head = GetOptions::new().with_head(true).with_extensions(extensions.clone());
                self.forward(path, head).await?;
            }
            checked.insert(path.clone());
        }
        Ok(())
    }

    /// Reads through the cache, or returns `None` if the inner store should be asked instead.
    async fn read(
        &self,
        path: &Path,
        ranges: &[Range<u64>],
        extensions: &Extensions,
    ) -> Result<Option<(Arc<Object>, Vec<Bytes>)>> {
        if ranges.iter().any(Range::is_empty) {
            return Ok(None);
        }
        self.revalidate(path, extensions).await?;
        let Shared { inner, objects, ranges: cache, .. } = &*self.shared;
        for _ in 0..READ_ATTEMPTS {
            let object = objects.get_or_create(path);
            match cache.read(inner, &object, ranges, extensions).await {
                Ok(bytes) => return Ok(Some((object, bytes))),
                Err(failure) => failure.into_error().map_or(Ok(()), Err)?,
            }
        }
        Ok(None)
    }

    /// Asks the inner store, and learns what its answer says of the object.
    async fn forward(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let shared = &self.shared;
        let response = shared.inner.get_opts(path, options.clone()).await;
        match &response {
            _ if options.version.is_some() => {}
            Ok(response) => shared.observe(&response.meta),
            Err(Error::NotFound { .. }) => shared.invalidate(path),
            Err(Error::Precondition { .. } | Error::NotModified { .. }) => {
                let object = shared.objects.get(path);
                let meta = object.as_deref().and_then(Object::meta);
                // What is cached would have met the condition, so the store holds something else.
                if meta.is_none_or(|meta| options.check_preconditions(meta).is_ok()) {
                    shared.invalidate(path);
                }
            }
            Err(_) => {}
        }
        response
    }

    fn observing(
        &self,
        listing: BoxStream<'static, Result<ObjectMeta>>,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        let shared = Arc::clone(&self.shared);
        listing.inspect_ok(move |meta| shared.observe(meta)).boxed()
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
        write!(f, "CachedStore({})", self.shared.inner)
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl ObjectStore for CachedStore {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        if let Some(range) = plain_range(&options).filter(|r| self.shared.ranges.accepts(r))
            && let Some((object, mut parts)) =
                self.read(path, std::slice::from_ref(range), &options.extensions).await?
            && let (Some(bytes), Some((meta, attributes))) = (parts.pop(), object.version.get())
        {
            return Ok(GetResult {
                range: range.start..range.start + bytes.len() as u64,
                payload: GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed()),
                meta: meta.clone(),
                attributes: attributes.clone(),
            });
        }
        self.forward(path, options).await
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        match self.read(path, ranges, &Extensions::default()).await? {
            Some((_, parts)) => Ok(parts),
            None => self.shared.inner.get_ranges(path, ranges).await,
        }
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.observing(self.shared.inner.list(prefix))
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.observing(self.shared.inner.list_with_offset(prefix, offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let listing = self.shared.inner.list_with_delimiter(prefix).await?;
        listing.objects.iter().for_each(|meta| self.shared.observe(meta));
        Ok(listing)
    }

    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        let _writing = Writing(&self.shared, path);
        self.shared.inner.put_opts(path, data, opts).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let inner = self.shared.inner.put_multipart_opts(path, opts).await?;
        Ok(Box::new(Upload { inner, shared: Arc::clone(&self.shared), path: path.clone() }))
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let deleting = Arc::new(Deleting::new(Arc::clone(&self.shared)));
        let starting = Arc::clone(&deleting);
        let paths = paths.inspect_ok(move |path| starting.start(path)).boxed();
        self.shared.inner.delete_stream(paths).inspect(move |done| deleting.finish(done)).boxed()
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let _writing = Writing(&self.shared, to);
        self.shared.inner.copy_opts(from, to, options).await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        let _writing = (Writing(&self.shared, from), Writing(&self.shared, to));
        self.shared.inner.rename_opts(from, to, options).await
    }
}
