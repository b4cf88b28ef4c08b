use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use datafusion::object_store::memory::InMemory;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use futures::stream::BoxStream;
use tokio::sync::RwLock;

/// A store that counts its reads, and can hold their responses back.
#[derive(Debug, Default)]
pub(crate) struct Spy {
    objects: InMemory,
    reads: AtomicUsize,
    heads: AtomicUsize,
    /// Whether responses have no ETag and no time, as those of a bare HTTP server.
    pub(crate) is_anonymous: AtomicBool,
    /// Responses wait while this is locked for writing.
    pub(crate) gate: RwLock<()>,
}

impl Spy {
    /// The reads since the last call, `head` aside.
    pub(crate) fn take_reads(&self) -> usize {
        self.reads.swap(0, Relaxed)
    }

    /// The `head` requests since the last call.
    pub(crate) fn take_heads(&self) -> usize {
        self.heads.swap(0, Relaxed)
    }
}

impl fmt::Display for Spy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Spy")
    }
}

#[async_trait]
impl ObjectStore for Spy {
    async fn get_opts(&self, at: &Path, options: GetOptions) -> Result<GetResult> {
        (if options.head { &self.heads } else { &self.reads }).fetch_add(1, Relaxed);
        let mut response = self.objects.get_opts(at, options).await;
        if let (Ok(GetResult { meta, .. }), true) = (&mut response, self.is_anonymous.load(Relaxed))
        {
            (meta.e_tag, meta.last_modified) = Default::default();
        }
        drop(self.gate.read().await);
        response
    }

    async fn put_opts(&self, at: &Path, data: PutPayload, how: PutOptions) -> Result<PutResult> {
        self.objects.put_opts(at, data, how).await
    }

    async fn put_multipart_opts(
        &self,
        at: &Path,
        how: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.objects.put_multipart_opts(at, how).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, how: CopyOptions) -> Result<()> {
        self.objects.copy_opts(from, to, how).await
    }

    fn delete_stream(
        &self,
        doomed: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.objects.delete_stream(doomed)
    }

    fn list(&self, under: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.objects.list(under)
    }

    async fn list_with_delimiter(&self, under: Option<&Path>) -> Result<ListResult> {
        self.objects.list_with_delimiter(under).await
    }
}
