//! Spilling neither hangs nor runs out of files.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning, collect};
use datafusion::prelude::SessionContext;
use ebbpool::MIB;
use ebbpool_datafusion::Budget;

use crate::support::{JOIN, SORT, answer, budget_session, session, unbounded};

/// Four inputs that write to two outputs, in many small batches.
async fn repartition(context: &SessionContext) -> Result<Arc<dyn ExecutionPlan>> {
    context.sql("set datafusion.execution.batch_size = 256").await?;
    let input =
        context.sql("select * from t where id < 30000").await?.create_physical_plan().await?;
    Ok(Arc::new(RepartitionExec::try_new(input, Partitioning::RoundRobinBatch(2))?))
}

async fn assert_spills_every_row(
    plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
) -> Result<()> {
    let batches = collect(Arc::clone(&plan), context).await?;
    assert_eq!(batches.iter().map(RecordBatch::num_rows).sum::<usize>(), 30_000);
    assert!(plan.metrics().and_then(|metrics| metrics.spilled_rows()) > Some(0));
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_repartition_whose_inputs_all_spill_ends_whatever_the_settings() -> Result<()> {
    // No batch fits.
    let budget = Budget::new(1)?;
    let context = session(Some(&budget)).await?;
    context.sql("set datafusion.execution.max_spill_file_size_bytes = 1000000000").await?;
    for _ in 0..10 {
        let plan = repartition(&context).await?;
        let admission = budget.admit("query", &plan, &context.task_ctx()).await?;
        assert_spills_every_row(admission.plan(), admission.context()).await?;
        assert_spills_every_row(repartition(&context).await?, context.task_ctx()).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_repartition_whose_write_fails_reports_that() -> Result<()> {
    let budget = Budget::new(1)?;
    let context = session(Some(&budget)).await?;
    // Room for one batch, so that some writes succeed after others have failed.
    context.sql("set datafusion.runtime.max_temp_directory_size = '12K'").await?;
    for _ in 0..20 {
        let plan = repartition(&context).await?;
        let admission = budget.admit("query", &plan, &context.task_ctx()).await?;
        let error = collect(admission.plan(), admission.context()).await.unwrap_err();
        assert!(error.to_string().contains("max_temp_directory_size"), "{error}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn spill_files_are_in_the_sessions_folder_and_give_their_quota_back() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let runtime = RuntimeEnvBuilder::new().with_temp_file_path(folder.path());
    let budget = Budget::new(4 * MIB)?;
    // One sort's runs fit, and those of five do not.
    let context = budget_session(&budget, runtime.with_max_temp_directory_size(20 * MIB)).await?;
    let files = || {
        let folders = context.runtime_env().disk_manager.temp_dir_paths();
        assert!(folders[0].starts_with(folder.path()));
        std::fs::read_dir(&folders[0]).map_or(0, Iterator::count)
    };
    for _ in 0..5 {
        let mut rows = context.sql(SORT).await?.execute_stream().await?;
        futures::TryStreamExt::try_next(&mut rows).await?;
        assert!(files() > 0);
        drop(rows);
        crate::support::until(|| files() == 0).await;
    }
    Ok(())
}

/// The limit is the whole process's, so the test starts itself again under it.
#[cfg(unix)]
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn many_partitions_spill_with_few_file_descriptors() -> Result<()> {
    if std::env::var_os("EBBPOOL_FEW_FILES").is_none() {
        let output = std::process::Command::new("sh")
            .args(["-c", r#"ulimit -n 128 && exec "$@""#, "sh"])
            .arg(std::env::current_exe()?)
            .args(["--exact", "spill::many_partitions_spill_with_few_file_descriptors"])
            .env("EBBPOOL_FEW_FILES", "1")
            .output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("1 passed"), "{report}");
        return Ok(());
    }
    let context = budget_session(&Budget::new(4 * MIB)?, Default::default()).await?;
    for setting in [
        "execution.target_partitions = 32",
        "execution.batch_size = 128",
        "optimizer.prefer_hash_join = false",
    ] {
        context.sql(&format!("set datafusion.{setting}")).await?;
    }
    for sql in [SORT, JOIN] {
        assert_eq!(answer(&context, sql).await?, unbounded(sql).await?);
    }
    Ok(())
}
