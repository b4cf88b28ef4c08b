use std::sync::Arc;

use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{RecordBatchStream, SessionStateBuilder};
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::prelude::{SessionConfig, SessionContext};
use ebbpool_datafusion::Budget;
use futures::TryStreamExt;

/// Its hash table takes more than 4 MiB and less than 16.
pub(crate) const JOIN: &str =
    "select count(*), sum(l.a * r.b + l.b * r.a) from t l join t r on l.key = r.id";
/// It keeps more than 8 MiB and less than 32, and can spill none of it.
pub(crate) const MEDIANS: &str = "select median(id), median(key), median(a), median(b), \
                                  median(id + key), median(a + b) from t";
pub(crate) const SORT: &str = "select * from t order by a, key";

fn state(runtime: RuntimeEnvBuilder) -> Result<SessionStateBuilder> {
    let config = SessionConfig::new().with_target_partitions(4);
    let state = SessionStateBuilder::new_with_default_features().with_config(config);
    Ok(state.with_runtime_env(runtime.build_arc()?))
}

async fn with_table(context: SessionContext) -> Result<SessionContext> {
    let table = "create view t as select value as id, value * 7919 % 200003 as key, \
                 value * 31 % 1009 as a, -value as b from range(200000)";
    context.sql(table).await?;
    Ok(context)
}

/// A stock session with the table `t`, on the runtime of `budget`.
pub(crate) async fn session(budget: Option<&Budget>) -> Result<SessionContext> {
    with_table(state(budget.map(Budget::runtime).unwrap_or_default())?.build().into()).await
}

/// A session of `budget` with the table `t`.
pub(crate) async fn budget_session(
    budget: &Budget,
    runtime: RuntimeEnvBuilder,
) -> Result<SessionContext> {
    with_table(budget.session_with(state(runtime)?)?).await
}

pub(crate) async fn answer(context: &SessionContext, sql: &str) -> Result<RecordBatch> {
    let batches = collect(context, sql).await?;
    Ok(concat_batches(&batches[0].schema(), &batches)?)
}

pub(crate) async fn unbounded(sql: &str) -> Result<RecordBatch> {
    answer(&session(None).await?, sql).await
}

/// Registers `probe(x)`, which returns `x` after it has called `hook`.
pub(crate) fn probe(
    context: &SessionContext,
    volatility: Volatility,
    hook: impl Fn() -> Result<()> + Send + Sync + 'static,
) {
    let body = Arc::new(move |values: &[ColumnarValue]| hook().map(|()| values[0].clone()));
    context.register_udf(create_udf(
        "probe",
        vec![DataType::Int64],
        DataType::Int64,
        volatility,
        body,
    ));
}

pub(crate) async fn collect(context: &SessionContext, sql: &str) -> Result<Vec<RecordBatch>> {
    context.sql(sql).await?.collect().await
}

/// The rows of `sql` in `budget`, with the bytes that it spilled. It has to take one attempt.
pub(crate) async fn once(
    budget: &Budget,
    context: &SessionContext,
    sql: &str,
) -> Result<(RecordBatch, usize)> {
    let mut stream = budget.run(context.sql(sql).await?);
    let batches: Vec<_> = (&mut stream).try_collect().await?;
    assert_eq!(stream.attempts(), 1, "{sql}");
    Ok((concat_batches(&stream.schema(), &batches)?, stream.metrics().spilled_bytes().unwrap_or(0)))
}

pub(crate) fn is_out_of_memory(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
}

pub(crate) async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::task::yield_now().await;
    }
}
