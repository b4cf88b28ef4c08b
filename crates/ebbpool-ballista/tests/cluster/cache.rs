//! An executor's cache, in both modes of scheduling.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use async_trait::async_trait;
use ballista_core::config::TaskSchedulingPolicy;
use ballista_executor::executor_process::ExecutorProcessConfig;
use ballista_scheduler::config::SchedulerConfig;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use ebbpool::MIB;
use ebbpool_ballista::{Budget, SharedMemory};
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{self as store, ObjectStore};

use crate::rig::Cluster;
use crate::tables::{answer, register, set, write};

/// The file system, with a count of its requests. An executor only reads from it.
#[derive(Debug, Default)]
struct Counted {
    files: LocalFileSystem,
    reads: AtomicUsize,
    heads: AtomicUsize,
}

impl Counted {
    /// The reads and the `head` requests since the last call.
    fn take(&self) -> (usize, usize) {
        (self.reads.swap(0, Relaxed), self.heads.swap(0, Relaxed))
    }
}

impl fmt::Display for Counted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)
    }
}

type Stream<T> = BoxStream<'static, store::Result<T>>;

#[async_trait]
impl ObjectStore for Counted {
    async fn get_opts(&self, at: &Path, how: store::GetOptions) -> store::Result<store::GetResult> {
        (if how.head { &self.heads } else { &self.reads }).fetch_add(1, Relaxed);
        self.files.get_opts(at, how).await
    }

    fn list(&self, _: Option<&Path>) -> Stream<store::ObjectMeta> {
        unreachable!("only the scheduler lists")
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> store::Result<store::ListResult> {
        unreachable!("only the scheduler lists")
    }

    async fn put_opts(
        &self,
        _: &Path,
        _: store::PutPayload,
        _: store::PutOptions,
    ) -> store::Result<store::PutResult> {
        unreachable!("nothing is written")
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: store::PutMultipartOptions,
    ) -> store::Result<Box<dyn store::MultipartUpload>> {
        unreachable!("nothing is written")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: store::CopyOptions) -> store::Result<()> {
        unreachable!("nothing is written")
    }

    fn delete_stream(&self, _: Stream<Path>) -> Stream<Path> {
        unreachable!("nothing is written")
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_query_hits_and_a_replaced_file_is_read_afresh() -> Result<()> {
    for scheduling_policy in [TaskSchedulingPolicy::PushStaged, TaskSchedulingPolicy::PullStaged] {
        let (folder, files) = (tempfile::tempdir()?, Arc::new(Counted::default()));
        let mut cluster =
            Cluster::start_with(SchedulerConfig { scheduling_policy, ..Default::default() })
                .await?;
        let (memory, counted) = (SharedMemory::new(Budget::new(64 * MIB)?), Arc::clone(&files));
        let runtime = Arc::new(move |_: &_| {
            let runtime = RuntimeEnvBuilder::new().build_arc()?;
            runtime.register_object_store(
                ObjectStoreUrl::local_filesystem().as_ref(),
                counted.clone(),
            );
            Ok(runtime)
        });
        let configure = |config| {
            let config =
                ExecutorProcessConfig { override_runtime_producer: Some(runtime), ..config };
            memory.with_cached_files(true).install(config)
        };
        cluster.add_executor(configure).await?;
        let remote = cluster.connect().await?;
        // Several tasks read the one file.
        set(&remote, &["datafusion.optimizer.repartition_file_min_size = 1000"]).await?;
        set(&remote, &["ballista.scheduler.max_partitions_per_task = 1"]).await?;

        // The first two have the same values in another order, and so their columns in one place.
        for (shift, rows) in [(0, 60_000), (1, 60_000), (0, 90_000)] {
            write(folder.path(), "t", &format!("(value + {shift}) % 2 as a, value as b"), rows)
                .await?;
            let local = SessionContext::new();
            register(&local, folder.path(), &["t"]).await?;
            if !remote.table_exist("t")? {
                register(&remote, folder.path(), &["t"]).await?;
            }
            let sql = "select sum(a * b) from t";
            let expected = answer(&local, sql).await?;
            assert_eq!(answer(&remote, sql).await?, expected);
            assert!(matches!(files.take(), (1.., 1)), "{scheduling_policy:?}");
            assert_eq!(answer(&remote, sql).await?, expected);
            assert_eq!(files.take(), (0, 1), "{scheduling_policy:?}");
        }

        // Other settings might be other credentials.
        set(&remote, &["ballista.client.grpc_timeout_seconds = 30"]).await?;
        answer(&remote, "select sum(a * b) from t").await?;
        assert!(matches!(files.take(), (1.., 1)), "{scheduling_policy:?}");
    }
    Ok(())
}
