//! Which version of an object a call gets.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    Error, Extensions, GetOptions, GetResult, GetResultPayload, ObjectMeta, ObjectStore, Result,
};
use futures::{StreamExt, stream};

use super::blocks::Blocks;
use super::chunks::Chunks;
use super::file_caches::FileCaches;
use super::objects::{Failure, Object, Objects, same_version};
use super::ranges::{Reader, clamp};
use super::versions::Versions;
use crate::version::get_result;

/// A read that has to start again this many times in a row goes straight to the store.
const READ_ATTEMPTS: usize = 3;

/// What the clones of a cached store share.
#[derive(Debug, Clone)]
pub(super) struct Shared {
    pub(super) inner: Arc<dyn ObjectStore>,
    pub(super) objects: Arc<Objects>,
    pub(super) blocks: Blocks,
    pub(super) file_caches: Arc<FileCaches>,
}

/// A cached store as one call sees it. Within a query, that is the query's version of each object.
/// Outside of one, it is a version that was current at some time during the call.
#[derive(Debug, Clone)]
pub(super) struct View {
    shared: Arc<Shared>,
    query: Option<Arc<Versions>>,
}

impl View {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        let query = Versions::current().filter(|_| !shared.objects.are_immutable);
        Self { shared: Arc::clone(shared), query }
    }

    /// Reads through the cache, or returns `None` if the inner store should be asked instead.
    pub(super) async fn read(
        &self,
        path: &Path,
        ranges: &[Range<u64>],
        extensions: &Extensions,
    ) -> Result<Option<(Arc<Object>, Vec<Bytes>)>> {
        if ranges.iter().any(Range::is_empty) {
            return Ok(None);
        }
        let Shared { objects, .. } = &*self.shared;
        for _ in 0..READ_ATTEMPTS {
            // Outside of a query the check comes afterwards, since a miss makes it needless.
            let object = match &self.query {
                Some(_) => self.resolve(path, extensions).await?,
                None => objects.get_or_create(path),
            };
            match self.reader(&object, extensions).read(ranges).await {
                Ok(parts) => {
                    let settled = self.query.is_some() || objects.are_immutable;
                    if settled
                        || parts.is_confirmed
                        || object.is(&self.head(path, extensions).await?)
                    {
                        return Ok(Some((object, parts.bytes)));
                    }
                }
                Err(Failure::Replaced) if self.query.is_none() => {}
                Err(failure) => self.error(path, failure).map_or(Ok(()), Err)?,
            }
        }
        Ok(None)
    }

    /// Reads a long range through the cache, a chunk at a time.
    pub(super) async fn stream(
        self,
        path: &Path,
        range: &Range<u64>,
        extensions: &Extensions,
    ) -> Result<Option<GetResult>> {
        let object = self.resolve(path, extensions).await?;
        let meta = object.meta().expect("a resolved object has been seen").clone();
        let range = clamp(range, meta.size)?;
        let mut chunks = Chunks::new(self.reader(&object, extensions), range.clone());
        let first = match chunks.next().await {
            Ok(first) => first,
            Err(Failure::Replaced) if self.query.is_none() => return Ok(None),
            Err(failure) => return self.error(path, failure).map_or(Ok(None), Err),
        };
        let next = async |(view, path, mut chunks): (Self, Path, Chunks)| match chunks.next().await
        {
            Ok(chunk) => Ok(chunk.map(|chunk| (chunk, (view, path, chunks)))),
            Err(failure) => {
                Err(view.error(&path, failure).expect("nobody shares a stream's error"))
            }
        };
        let rest = stream::try_unfold((self, path.clone(), chunks), next);
        let payload = GetResultPayload::Stream(stream::iter(first.map(Ok)).chain(rest).boxed());
        Ok(Some(get_result(payload, meta, range, object.attributes())))
    }

    /// Passes a request on to the inner store.
    pub(super) async fn forward(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let wants_latest = options.version.is_none();
        let response = self.ask(path, options).await?;
        if wants_latest && !same_version(&self.settle(path, &response.meta).await, &response.meta) {
            return Err(self.replaced(path));
        }
        Ok(response)
    }

    /// Learns from an entry of a listing, and returns what the caller should see in its place.
    pub(super) async fn listed(&self, seen: ObjectMeta) -> ObjectMeta {
        self.observe(&seen);
        self.settle(&seen.location, &seen).await
    }

    /// Forgets an object that this caller has written, and so expects to see changed.
    pub(super) fn written(&self, path: &Path) {
        self.invalidate(path);
        self.query.iter().for_each(|query| query.forget(self.shared.objects.id, path));
    }

    /// The version to read, which may take a `head` request to find out.
    async fn resolve(&self, path: &Path, extensions: &Extensions) -> Result<Arc<Object>> {
        let objects = &self.shared.objects;
        if let Some(query) = &self.query {
            let version = query.of(objects.id, path);
            let meta = version.get_or_try_init(|| self.head(path, extensions)).await?;
            return Ok(objects.version(path, meta));
        }
        match objects.get(path).filter(|known| objects.are_immutable && known.meta().is_some()) {
            Some(known) => Ok(known),
            None => Ok(objects.version(path, &self.head(path, extensions).await?)),
        }
    }

    /// The query's version of an object, which is `seen` unless it has one already.
    async fn settle(&self, path: &Path, seen: &ObjectMeta) -> ObjectMeta {
        let Some(query) = &self.query else { return seen.clone() };
        query.of(self.shared.objects.id, path).get_or_init(async || seen.clone()).await.clone()
    }

    async fn head(&self, path: &Path, extensions: &Extensions) -> Result<ObjectMeta> {
        let options = GetOptions::new().with_head(true).with_extensions(extensions.clone());
        Ok(self.ask(path, options).await?.meta)
    }

    /// Asks the inner store, and learns what its answer says of the object.
    async fn ask(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let response = self.shared.inner.get_opts(path, options.clone()).await;
        match &response {
            _ if options.version.is_some() => {}
            Ok(response) => self.observe(&response.meta),
            Err(Error::NotFound { .. }) => self.invalidate(path),
            Err(Error::Precondition { .. } | Error::NotModified { .. }) => {
                let object = self.shared.objects.get(path);
                let meta = object.as_deref().and_then(Object::meta);
                // What is cached would have met the condition, so the store holds something else.
                if meta.is_none_or(|meta| options.check_preconditions(meta).is_ok()) {
                    self.invalidate(path);
                }
            }
            Err(_) => {}
        }
        response
    }

    fn observe(&self, seen: &ObjectMeta) {
        if self.shared.objects.get(&seen.location).is_some_and(|object| !object.is(seen)) {
            self.invalidate(&seen.location);
        } else {
            self.shared.file_caches.forget_other_footers(seen);
        }
    }

    fn invalidate(&self, path: &Path) {
        self.shared.objects.forget(path);
        self.shared.file_caches.forget_footers(path);
    }

    fn reader(&self, object: &Arc<Object>, extensions: &Extensions) -> Reader {
        Reader {
            store: Arc::clone(&self.shared.inner),
            blocks: self.shared.blocks.clone(),
            object: Arc::clone(object),
            extensions: extensions.clone(),
        }
    }

    /// The caller's error, or `None` if another reader has taken it.
    fn error(&self, path: &Path, failure: Failure) -> Option<Error> {
        match failure {
            Failure::Replaced => Some(self.replaced(path)),
            Failure::Store(error) => error.lock().take(),
        }
    }

    fn replaced(&self, path: &Path) -> Error {
        self.query.iter().for_each(|query| query.note_replacement());
        let source = "the object was replaced while it was being read; run the query again".into();
        Error::Precondition { path: path.to_string(), source }
    }
}
