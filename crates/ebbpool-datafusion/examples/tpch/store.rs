//! A folder that counts the bytes read from it, and can be as slow as a remote store.

use std::fmt;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::path::Path;
use datafusion::object_store::*;
use futures::stream::BoxStream;
use tokio::time::{Instant, sleep_until};

/// The way to a remote store. Requests wait out their latency side by side, and share the
/// bandwidth.
#[derive(Debug)]
pub(crate) struct Link {
    latency: Duration,
    bytes_per_second: f64,
    idle_from: Mutex<Instant>,
}

impl Link {
    pub(crate) fn new(latency: Duration, bytes_per_second: f64) -> Self {
        Self { latency, bytes_per_second, idle_from: Mutex::new(Instant::now()) }
    }

    async fn carry(&self, bytes: u64) {
        let mut done = Instant::now() + self.latency;
        if bytes > 0 {
            let mut idle_from = self.idle_from.lock().expect("nothing panics under this lock");
            let transfer = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
            done = done.max(*idle_from) + transfer;
            *idle_from = done;
        }
        sleep_until(done).await;
    }
}

#[derive(Debug)]
pub(crate) struct MeteredStore {
    files: LocalFileSystem,
    link: Option<Link>,
    fetched: AtomicU64,
}

impl MeteredStore {
    pub(crate) fn new(folder: &std::path::Path, link: Option<Link>) -> Result<Self> {
        Ok(Self { files: LocalFileSystem::new_with_prefix(folder)?, link, fetched: 0.into() })
    }

    /// The bytes read since the last call.
    pub(crate) fn take_fetched(&self) -> u64 {
        self.fetched.swap(0, Relaxed)
    }
}

impl fmt::Display for MeteredStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for MeteredStore {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let head = options.head;
        let response = self.files.get_opts(path, options).await?;
        let bytes = if head { 0 } else { response.range.end - response.range.start };
        self.fetched.fetch_add(bytes, Relaxed);
        if let Some(link) = &self.link {
            link.carry(bytes).await;
        }
        Ok(response)
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if self.link.is_some() {
            // As the clients of remote stores do.
            let get = |range| self.get_range(path, range);
            return coalesce_ranges(ranges, get, OBJECT_STORE_COALESCE_DEFAULT).await;
        }
        self.fetched.fetch_add(ranges.iter().map(|range| range.end - range.start).sum(), Relaxed);
        self.files.get_ranges(path, ranges).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.files.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }

    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        self.files.put_opts(path, data, opts).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.files.put_multipart_opts(path, opts).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.files.delete_stream(paths)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.files.copy_opts(from, to, options).await
    }
}
