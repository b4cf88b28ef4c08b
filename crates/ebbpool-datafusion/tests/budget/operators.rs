//! Joins, sorts, aggregations and windows give the same rows in one attempt when they spill.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::Result;
use datafusion::logical_expr::Volatility;
use datafusion::physical_plan::{collect as execute, displayable};
use datafusion::prelude::SessionContext;
use ebbpool::{GIB, MIB};
use ebbpool_datafusion::Budget;
use futures::TryStreamExt;

use crate::support::{JOIN, answer, budget_session, collect, once, probe, session, unbounded};

/// `t` in a smaller size, with nulls, strings, and a key that most rows share.
const U: &str = "with u as (select id, nullif(key % 18000, 7) as k, a, b, \
                 arrow_cast(repeat('row ', 5) || key, 'Utf8View') as s, \
                 case when id % 8 = 0 then id else -1 end as skewed from t where id < 24000)";

/// Runs each query with a budget that is too small for it, on one partition and on several.
async fn assert_spills_rightly(queries: impl IntoIterator<Item = String>) -> Result<()> {
    for (index, sql) in queries.into_iter().enumerate() {
        let (sql, budget) = (format!("{U} {sql}"), Budget::new(MIB)?);
        let context = session(None).await?;
        context.sql("set datafusion.execution.batch_size = 256").await?;
        context
            .sql(&format!("set datafusion.execution.target_partitions = {}", [3, 1][index % 2]))
            .await?;
        let (rows, spilled) = once(&budget, &context, &sql).await?;
        assert_eq!(rows.columns(), answer(&context, &sql).await?.columns(), "{sql}");
        assert!(spilled > 0, "{sql}");
    }
    Ok(())
}

/// A join of each type on `condition`, as one row of sums.
fn joins(left: &str, right: &str, condition: &str) -> Vec<String> {
    let (l, r) = ("count(l.s), sum(l.id * l.a)", "count(r.s), sum(r.id * r.a)");
    let both = format!("{l}, {r}, sum(l.id * r.a)");
    let kinds = ["inner", "left", "right", "full"].map(|kind| (kind, &*both)).into_iter();
    let kinds =
        kinds.chain([("left semi", l), ("left anti", l), ("right semi", r), ("right anti", r)]);
    let join = |(kind, sums)| {
        format!("select count(*), {sums} from {left} l {kind} join {right} r on {condition}")
    };
    let mark = format!(
        "select {l} from {left} l where a = 5 or exists (select 1 from {right} r where {condition})"
    );
    kinds.map(join).chain([mark]).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_hash_join() -> Result<()> {
    assert_spills_rightly(joins("u", "u", "l.k = r.k + 500 and l.a <= r.a")).await?;
    assert_spills_rightly(joins("u", "u", "(l.k is not distinct from r.k)").into_iter().skip(1))
        .await
}

#[tokio::test(flavor = "multi_thread")]
async fn one_key_that_is_too_large_on_both_sides() -> Result<()> {
    let wide = "(select id, a, skewed, repeat(s, 40) as s from u where id < 700)";
    assert_spills_rightly(joins(
        wide,
        wide,
        "l.skewed = r.skewed and l.a > r.a + 990 and l.s <> r.s",
    ))
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn nested_loop_and_cross_joins() -> Result<()> {
    let wide = "(select id, a, repeat(s, 40) as s from u where id < 700)";
    let cross =
        format!("select count(*), max(l.s), min(r.s), sum(l.id * r.a) from {wide} l, {wide} r");
    assert_spills_rightly(
        joins(wide, wide, "l.a > r.a + 990 and l.s <> r.s").into_iter().chain([cross]),
    )
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn not_in_sees_a_null_in_any_bucket() -> Result<()> {
    let subqueries =
        ["k from u", "k from u where k % 2 = 0", "k from u where k = 8", "k from u where a < 0"];
    let budget = Budget::new(MIB / 2)?;
    let context = session(None).await?;
    context.sql("set datafusion.execution.batch_size = 256").await?;
    let mut all_spilled = 0;
    for subquery in subqueries {
        let sql = format!("{U} select count(s), sum(id) from u where k not in (select {subquery})");
        let (rows, spilled) = once(&budget, &context, &sql).await?;
        assert_eq!(rows, unbounded(&sql).await?, "{subquery}");
        all_spilled += spilled;
    }
    assert!(all_spilled > 0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_join_keeps_the_order_that_the_plan_relies_on() -> Result<()> {
    let budget = Budget::new(MIB)?;
    let context = session(None).await?;
    for setting in ["execution.target_partitions = 1", "execution.batch_size = 256"] {
        context.sql(&format!("set datafusion.{setting}")).await?;
    }
    let sql = "select l.x from (select value * 7919 % 20011 as x from range(20000)) l \
               join range(30000) r on l.x = r.value order by r.value";
    let plan = context.sql(sql).await?.create_physical_plan().await?;
    assert!(!displayable(&*plan).indent(false).to_string().contains("SortExec"));
    let (rows, spilled) = once(&budget, &context, sql).await?;
    assert_eq!(rows.columns(), answer(&context, sql).await?.columns());
    assert!(spilled > 0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn large_limits_aggregations_and_windows() -> Result<()> {
    let distinct =
        "count(distinct s) as x, sum(distinct a) filter (where b % 2 = 0) as y, count(*) as z";
    let windows =
        "select id, s, max(k) over (partition by skewed) as x, avg(a) over () as y from u";
    assert_spills_rightly([
        "select count(*), sum(id), max(s) from (select * from u order by s, id limit 23000)".into(),
        "select count(*), sum(n), max(s) from (select s, sum(a) as n from u group by s)".into(),
        format!("select {distinct} from u"),
        format!("select sum(x), sum(y), sum(z) from (select {distinct} from u group by k)"),
        format!("select sum(id * x), min(y), max(s) from ({windows})"),
        "select sum(id * x), max(s) from (select *, ntile(9) over (order by id desc) as x from u where a < 600)"
            .into(),
        "select sum(id * x), max(s) from (select *, row_number() over (order by s) as x from u)"
            .into(),
    ])
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn ordered_aggregates_keep_their_order_in_every_bucket() -> Result<()> {
    let both_ways = "select key % 1500 as g, array_agg(id order by a desc, id desc) as x, \
                     array_agg(b order by a, id) as y from t where id < 40000 group by g";
    let agreeing = "select key % 900 as g, nth_value(id, 2 order by key) as x, \
                    nth_value(id, 3 order by a, key) as y from t where a = 5 group by g";
    let constants = "select count(distinct 1) as g, count(distinct 2) from t";
    for (rows, partitions) in
        [both_ways, agreeing, constants].into_iter().flat_map(|it| [(it, 1), (it, 3)])
    {
        let (context, sql) = (session(None).await?, format!("{rows} order by g"));
        context.sql("set datafusion.execution.batch_size = 256").await?;
        context.sql(&format!("set datafusion.execution.target_partitions = {partitions}")).await?;
        let (rows, _) = once(&Budget::new(4 * MIB)?, &context, &sql).await?;
        assert_eq!(rows, answer(&context, &sql).await?, "{sql}");
    }
    Ok(())
}

#[tokio::test]
async fn several_distincts_of_no_rows_are_still_one_row() -> Result<()> {
    let sql = "select count(distinct a), count(distinct b), count(*), sum(key) from t where key < a - 2000";
    let context = budget_session(&Budget::new(MIB)?, Default::default()).await?;
    let plan = context.sql(sql).await?.create_physical_plan().await?;
    assert!(displayable(&*plan).indent(false).to_string().contains("__grouping_id"));
    assert_eq!(answer(&context, sql).await?, unbounded(sql).await?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn copy_and_insert_of_a_join_that_is_far_larger_than_the_budget() -> Result<()> {
    let (budget, folder) = (Budget::new(2 * MIB)?, tempfile::tempdir()?);
    let context = budget_session(&budget, Default::default()).await?;
    let join = "select l.id, l.a, r.b, r.a as c from t l join t r on l.key = r.id";
    let sums = |table: &str| format!("select count(*), sum(id * c + a * b) from {table}");
    let expected = unbounded(&sums(&format!("({join})"))).await?;

    let file = folder.path().join("joined.csv").display().to_string();
    collect(&context, &format!("copy ({join}) to '{file}'")).await?;
    context.register_csv("copied", file, Default::default()).await?;
    collect(&context, "create table inserted (id bigint, a bigint, b bigint, c bigint)").await?;
    collect(&context, &format!("insert into inserted {join}")).await?;
    for table in ["copied", "inserted"] {
        assert_eq!(answer(&context, &sums(table)).await?.columns(), expected.columns());
    }
    Ok(())
}

/// Writes `t` as a file with many row groups, in the order of `id`.
async fn register_file(context: &SessionContext, folder: &std::path::Path) -> Result<()> {
    let file = folder.join("t.parquet").display().to_string();
    let copy = format!(
        "copy (select * from t order by id) to '{file}' options ('max_row_group_size' 5000)"
    );
    collect(&session(None).await?, &copy).await?;
    Ok(context.register_parquet("file", file, Default::default()).await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dynamic_filter_prunes_while_the_build_side_fits_and_loses_no_row_otherwise() -> Result<()>
{
    let (context, folder) = (session(None).await?, tempfile::tempdir()?);
    context.sql("set datafusion.execution.batch_size = 512").await?;
    context.sql("set datafusion.execution.parquet.pushdown_filters = true").await?;
    context.sql("set datafusion.optimizer.join_reordering = false").await?;
    let sql = "select count(*), sum(l.a * r.b) from (select * from t where id < 30000) l join file r on l.id = r.id";
    register_file(&context, folder.path()).await?;
    let expected = answer(&context, sql).await?;
    for threshold in [0, GIB] {
        for name in
            ["hash_join_single_partition_threshold", "hash_join_single_partition_threshold_rows"]
        {
            context.sql(&format!("set datafusion.optimizer.{name} = {threshold}")).await?;
        }
        for (bytes, fits) in [(GIB, true), (2 * MIB, false)] {
            let mut rows = Budget::new(bytes)?.run(context.sql(sql).await?);
            assert_eq!(rows.try_next().await?.as_ref(), Some(&expected));
            assert_eq!(rows.metrics().spilled_bytes() == Some(0), fits);
            let scanned = rows.metrics().sum_by_name("input_rows").map(|rows| rows.as_usize());
            assert!(!fits || scanned < Some(50_000), "{scanned:?}");
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_join_gives_memory_back_while_it_builds_and_while_it_probes() -> Result<()> {
    for (left, right) in [("probe(key)", "id"), ("key", "probe(id)")] {
        let budget = Budget::new(64 * MIB)?;
        let context = session(None).await?;
        context.sql("set datafusion.execution.target_partitions = 1").await?;
        context.sql("set datafusion.optimizer.join_reordering = false").await?;
        // For the time of two batches near the end, another task runs the pool into debt.
        let (calls, other) = (AtomicUsize::new(0), budget.manager().task("other"));
        let other = Mutex::new(other.reservation("most"));
        probe(&context, Volatility::Immutable, move || {
            match calls.fetch_add(1, SeqCst) {
                20 => other.lock().unwrap().force_grow(60 * MIB).unwrap(),
                22 => _ = other.lock().unwrap().free(),
                _ => {}
            }
            Ok(())
        });
        let sql = format!(
            "select count(*), sum(l.a * r.b + l.b * r.a) from (select {left} as key, a, b from t) l \
             join (select {right} as id, a, b from t) r on l.key = r.id"
        );
        let (rows, spilled) = once(&budget, &context, &sql).await?;
        assert!(rows == unbounded(JOIN).await? && spilled > 0, "{sql}");
    }
    Ok(())
}

#[tokio::test]
async fn an_admitted_plan_shows_what_stands_in_for_its_operators() -> Result<()> {
    let (budget, context) = (Budget::new(GIB)?, session(None).await?);
    let plan = context.sql(JOIN).await?.create_physical_plan().await?;
    let admission = budget.admit("plan", &plan, &context.task_ctx()).await?;
    assert!(
        displayable(&*admission.plan()).indent(false).to_string().contains("SpillingHashJoinExec")
    );
    assert_eq!(execute(admission.plan(), admission.context()).await?, [unbounded(JOIN).await?]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_partitions_of_a_plan_can_be_read_one_after_another() -> Result<()> {
    let (budget, context) = (Budget::new(8 * MIB)?, session(None).await?);
    context.sql("set datafusion.execution.batch_size = 256").await?;
    let plan = context.sql("select l.a from t l join t r on l.key = r.id where r.a < 2000").await?;
    let plan = plan.create_physical_plan().await?;
    let admission = budget.admit("plan", &plan, &context.task_ctx()).await?;
    let mut rows = 0;
    for partition in 0..plan.properties().partitioning.partition_count() {
        let mut batches = admission.plan().execute(partition, admission.context())?;
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows();
        }
    }
    assert_eq!(rows, 199_997);
    Ok(())
}
