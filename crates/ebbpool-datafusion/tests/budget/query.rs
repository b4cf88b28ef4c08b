use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::error::DataFusionError;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Volatility;
use datafusion::object_store::memory::InMemory;
use datafusion::prelude::{SessionConfig, SessionContext};
use ebbpool::MIB;
use ebbpool_datafusion::{Budget, QueryStream};
use futures::{StreamExt, TryStreamExt, poll};

use crate::support::{
    JOIN, MEDIANS, SORT, is_out_of_memory, once, probe, session, unbounded, until,
};

async fn rows(stream: &mut QueryStream) -> Result<RecordBatch, DataFusionError> {
    let batches: Vec<_> = stream.try_collect().await?;
    Ok(concat_batches(&batches[0].schema(), &batches)?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sort_larger_than_the_budget_needs_no_tuning() -> Result<()> {
    let budget = Budget::new(4 * MIB)?;
    let mut stream = budget.run(session(Some(&budget)).await?.sql(SORT).await?);
    assert_eq!(rows(&mut stream).await?, unbounded(SORT).await?);
    assert!(stream.metrics().spilled_bytes() > Some(0));
    until(|| budget.manager().usage().execution == 0).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_join_that_does_not_fit_takes_one_attempt() -> Result<()> {
    let budget = Budget::new(4 * MIB)?;
    let context = session(Some(&budget)).await?;
    assert!(is_out_of_memory(&context.sql(JOIN).await?.collect().await.unwrap_err()));
    assert_eq!(once(&budget, &context, JOIN).await?.0, unbounded(JOIN).await?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_that_was_crowded_out_runs_again_as_it_was() -> Result<()> {
    let budget = Budget::new(32 * MIB)?;
    let other = MemoryConsumer::new("join").register(&budget.memory_pool("other"));
    other.try_grow(30 * MIB as usize)?;
    let mut stream = budget.run(session(Some(&budget)).await?.sql(MEDIANS).await?);
    assert!(poll!(stream.next()).is_pending());
    until(|| stream.attempts() == 2).await;
    drop(other);
    assert_eq!(rows(&mut stream).await?, unbounded(MEDIANS).await?);
    assert_eq!(stream.attempts(), 2);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn queries_that_fit_only_one_at_a_time_all_finish() -> Result<()> {
    let budget = Budget::new(32 * MIB)?;
    let context = session(Some(&budget)).await?;
    let run = async |sql| anyhow::Ok(rows(&mut budget.run(context.sql(sql).await?)).await?);
    let queries = [MEDIANS, SORT, MEDIANS, JOIN, MEDIANS];
    let answers = futures::future::try_join_all(queries.map(run)).await?;
    assert_eq!(answers, futures::future::try_join_all(queries.map(unbounded)).await?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_that_has_returned_rows_ends_though_another_takes_all_that_it_frees() -> Result<()>
{
    let budget = Budget::new(16 * MIB)?;
    let other = MemoryConsumer::new("join").register(&budget.memory_pool("other"));
    let take_all = || while other.try_grow(16 << 10).is_ok() {};
    let context = session(Some(&budget)).await?;
    let mut stream = budget.run(context.sql(SORT).await?);
    let mut batches = Vec::new();
    while let Some(batch) = stream.try_next().await? {
        take_all();
        batches.push(batch);
    }
    assert_eq!(concat_batches(&batches[0].schema(), &batches)?, unbounded(SORT).await?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rerun_does_not_wait_for_ever_on_rows_that_nobody_reads() -> Result<()> {
    let budget = Budget::new(32 * MIB)?;
    let context = session(Some(&budget)).await?;
    let mut unread = budget.run(context.sql(SORT).await?);
    unread.try_next().await?;
    let other = MemoryConsumer::new("join").register(&budget.memory_pool("other"));
    while other.try_grow(MIB as usize / 4).is_ok() {}
    let mut stream = budget.run(context.sql(MEDIANS).await?);
    assert!(is_out_of_memory(&rows(&mut stream).await.unwrap_err()));
    assert!(stream.attempts() > 1);
    Ok(())
}

#[tokio::test]
async fn a_plan_is_worth_another_try_only_if_others_held_the_memory() -> Result<()> {
    let budget = Budget::new(32 * MIB)?;
    let context = session(Some(&budget)).await?;
    let plan = context.sql(MEDIANS).await?.create_physical_plan().await?;
    let other = MemoryConsumer::new("join").register(&budget.memory_pool("other"));
    for held in [0, 8 << 20] {
        other.resize(held);
        let admission = budget.admit("task", &plan, &context.task_ctx()).await?;
        let own = MemoryConsumer::new("median").register(admission.context().memory_pool());
        assert_eq!(admission.was_crowded_out(&own.try_grow(40 << 20).unwrap_err()), held > 0);
        assert!(!admission.was_crowded_out(&DataFusionError::Execution("other".into())));
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_statement_with_side_effects_runs_once() -> Result<()> {
    let budget = Budget::new(4 * MIB)?;
    let context = session(Some(&budget)).await?;
    let store = Arc::new(InMemory::new());
    context.register_object_store(ObjectStoreUrl::parse("memory://a")?.as_ref(), store);
    context.sql(&format!("create table medians as select * from ({MEDIANS}) limit 0")).await?;
    probe(&context, Volatility::Volatile, || Ok(()));
    for sql in [
        format!("insert into medians {MEDIANS}"),
        format!("explain analyze insert into medians {MEDIANS}"),
        format!("copy ({MEDIANS}) to 'memory://a/medians.csv'"),
        format!("{MEDIANS} where a <= (select max(probe(a)) from t)"),
    ] {
        let mut stream = budget.run(context.sql(&sql).await?);
        assert!(is_out_of_memory(&rows(&mut stream).await.unwrap_err()), "{sql}");
        assert_eq!(stream.attempts(), 1, "{sql}");
    }
    Ok(())
}

#[tokio::test]
async fn a_query_that_has_returned_rows_is_not_run_again() -> Result<()> {
    let budget = Budget::new(4 * MIB)?;
    let config = SessionConfig::new().with_target_partitions(1).with_batch_size(10);
    let (context, calls) = (SessionContext::new_with_config(config), AtomicUsize::new(0));
    probe(&context, Volatility::Immutable, move || match calls.fetch_add(1, Relaxed) {
        1 => Err(DataFusionError::ResourcesExhausted("in the second batch".into())),
        _ => Ok(()),
    });
    let mut stream = budget.run(context.sql("select probe(value) from range(100)").await?);
    assert_eq!(stream.try_next().await?.map(|batch| batch.num_rows()), Some(10));
    assert!(is_out_of_memory(&stream.try_next().await.unwrap_err()));
    assert!(stream.next().await.is_none());
    assert_eq!(stream.attempts(), 1);
    Ok(())
}

#[tokio::test]
async fn other_errors_are_not_retried_and_a_hopeless_query_ends() -> Result<()> {
    let budget = Budget::new(64)?;
    let context = session(Some(&budget)).await?;
    let mut broken = budget.run(context.sql("select 1 / (id - id) from t").await?);
    assert!(!is_out_of_memory(&rows(&mut broken).await.unwrap_err()));
    assert_eq!(broken.attempts(), 1);

    let mut hopeless = budget.run(context.sql(JOIN).await?);
    assert!(is_out_of_memory(&rows(&mut hopeless).await.unwrap_err()));
    Ok(())
}

#[tokio::test]
async fn a_plan_waits_in_the_pools_queue_and_a_small_one_passes_it() -> Result<()> {
    let budget = Budget::new(16 * MIB)?;
    let context = session(Some(&budget)).await?;
    let (sort, task) = (context.sql(SORT).await?.create_physical_plan().await?, context.task_ctx());
    let first = budget.admit("first", &sort, &task).await?;
    let mut other = budget.manager().task("other").reservation("all");
    other.grow(13 * MIB)?;
    let mut second = Box::pin(budget.admit("second", &sort, &task));
    assert!(poll!(&mut second).is_pending());
    assert!(budget.manager().snapshot().to_string().contains("second"));

    let small = "select n % 2, count(*) from (values (1), (2), (3)) v(n) group by 1 order by 1";
    assert_eq!(once(&budget, &context, small).await?.0, unbounded(small).await?);
    assert!(poll!(&mut second).is_pending());
    drop(first);
    drop(second.await?);
    Ok(())
}

#[tokio::test]
async fn an_aggregation_that_calls_its_refusal_an_internal_error_is_out_of_memory() -> Result<()> {
    let (budget, context) = (Budget::new(4 * MIB)?, SessionContext::new());
    let message = "Partial hash aggregate ran out of memory with no aggregated groups";
    probe(&context, Volatility::Immutable, move || Err(DataFusionError::Internal(message.into())));
    let mut stream = budget.run(context.sql("select probe(value) from range(100)").await?);
    assert!(is_out_of_memory(&rows(&mut stream).await.unwrap_err()));
    assert!(stream.attempts() > 1);
    Ok(())
}
