//! A query sees one version of each object, and never a stale one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::Int64Type;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Volatility;
use datafusion::object_store::prefix::PrefixStore;
use datafusion::object_store::{ObjectStore, ObjectStoreExt};
use datafusion::prelude::{SessionConfig, SessionContext};
use ebbpool::MIB;
use ebbpool_datafusion::Budget;
use futures::TryStreamExt;

use crate::spy::Spy;
use crate::support::{collect, probe};

const ROWS: i64 = 40_000;

struct Rig {
    budget: Budget,
    inner: Arc<Spy>,
    format: &'static str,
}

impl Rig {
    async fn new(format: &'static str) -> Result<Self> {
        let rig = Self { budget: Budget::new(64 * MIB)?, inner: Arc::default(), format };
        rig.write("t", 1, ROWS).await?;
        Ok(rig)
    }

    /// Writes a file whose columns `a` and `b` add up to `version` in every row, behind the cache's
    /// back.
    async fn write(&self, folder: &str, version: i64, rows: i64) -> Result<()> {
        let writer = SessionContext::new();
        writer
            .register_object_store(ObjectStoreUrl::parse("spy://a")?.as_ref(), self.inner.clone());
        let Self { format, .. } = self;
        let groups = if *format == "parquet" { "options ('max_row_group_size' 5000)" } else { "" };
        let rows = format!("select value + {version} as a, -value as b from range({rows})");
        collect(&writer, &format!("copy ({rows}) to 'spy://a/{folder}/f.{format}' {groups}"))
            .await?;
        Ok(())
    }

    /// Registers the file as `file`, and its folder as `folder`.
    async fn register(&self, context: &SessionContext) -> Result<()> {
        // The cache need not be the outermost store.
        let store: Arc<dyn ObjectStore> =
            Arc::new(PrefixStore::new(self.budget.cache(self.inner.clone()), ""));
        context.register_object_store(ObjectStoreUrl::parse("spy://a")?.as_ref(), store);
        context.sql("set datafusion.execution.target_partitions = 4").await?;
        context.sql("set datafusion.optimizer.repartition_file_min_size = 1000").await?;
        let Self { format, .. } = self;
        for (table, path) in [("file", format!("f.{format}")), ("folder", String::new())] {
            let location = format!("stored as {format} location 'spy://a/t/{path}'");
            context.sql(&format!("create external table {table} {location}")).await?;
        }
        Ok(())
    }
}

fn numbers(batches: &[RecordBatch]) -> Vec<i64> {
    batches[0].columns().iter().map(|it| it.as_primitive::<Int64Type>().value(0)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_query_reads_the_latest_version() -> Result<()> {
    for (format, way) in ["parquet", "csv"].into_iter().flat_map(|f| (0..4).map(move |w| (f, w))) {
        let rig = Rig::new(format).await?;
        let on_runtime = SessionContext::new_with_config_rt(
            SessionConfig::new(),
            rig.budget.runtime().build_arc()?,
        );
        let (context, uses_run) = match way {
            0 => (rig.budget.session()?, false),
            1 => (on_runtime, false),
            2 => (on_runtime, true),
            _ => (SessionContext::new(), true),
        };
        rig.register(&context).await?;
        let ask = async |sql: String| {
            let query = context.sql(&sql).await?;
            let rows = if uses_run {
                rig.budget.run(query).try_collect().await
            } else {
                query.collect().await
            };
            rows.map(|rows| numbers(&rows))
        };
        for table in ["folder", "file"] {
            for (version, rows) in [(2, ROWS), (3, ROWS), (4, ROWS / 2), (5, ROWS + 99)] {
                // Only `a` is cached when the next version comes.
                ask(format!("select sum(a) from {table}")).await?;
                rig.write("t", version, rows).await?;
                let all =
                    ask(format!("select count(*), min(a + b), max(a + b) from {table}")).await?;
                assert_eq!(all, [rows, version, version], "{format} {table}, way {way}");
            }
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_query_costs_at_most_one_head_for_each_object() -> Result<()> {
    for format in ["parquet", "csv"] {
        let rig = Rig::new(format).await?;
        let context = rig.budget.session()?;
        rig.register(&context).await?;
        // A listing shows the version. DataFusion itself makes the `head` for a single file.
        for (table, heads) in [("folder", 0), ("file", 1)] {
            let sql = format!("select sum(a + b) from {table}");
            collect(&context, &sql).await?;
            rig.inner.take_reads();
            rig.inner.take_heads();
            assert_eq!(numbers(&collect(&context, &sql).await?), [ROWS]);
            assert_eq!((rig.inner.take_reads(), rig.inner.take_heads()), (0, heads), "{format}");
        }
    }
    Ok(())
}

/// A session that reads one row group at a time, and in which the first call of `probe` replaces
/// the file by its version 2.
async fn replacing_session(rig: &Rig) -> Result<SessionContext> {
    rig.write("next", 2, ROWS).await?;
    let context = rig.budget.session()?;
    rig.register(&context).await?;
    context.sql("set datafusion.execution.target_partitions = 1").await?;
    let (inner, calls) = (Arc::clone(&rig.inner), AtomicUsize::new(0));
    probe(&context, Volatility::Immutable, move || {
        if calls.fetch_add(1, Relaxed) == 0 {
            futures::executor::block_on(
                inner.copy(&"next/f.parquet".into(), &"t/f.parquet".into()),
            )?;
        }
        Ok(())
    });
    Ok(context)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_whose_file_is_replaced_before_its_first_row_starts_again() -> Result<()> {
    let rig = Rig::new("parquet").await?;
    let context = replacing_session(&rig).await?;
    let mut stream =
        rig.budget.run(context.sql("select min(probe(a) + b), max(a + b) from folder").await?);
    assert_eq!(numbers(&(&mut stream).try_collect::<Vec<_>>().await?), [2, 2]);
    assert_eq!(stream.attempts(), 2);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_whose_file_is_replaced_after_its_first_row_fails() -> Result<()> {
    let rig = Rig::new("parquet").await?;
    let context = replacing_session(&rig).await?;
    let mut stream = rig.budget.run(context.sql("select probe(a) + b from folder").await?);
    let error = loop {
        match stream.try_next().await {
            Ok(batch) => assert_eq!(numbers(&[batch.expect("it cannot end well")]), [1]),
            Err(error) => break error,
        }
    };
    assert!(error.to_string().contains("replaced while it was being read"), "{error}");
    Ok(())
}
