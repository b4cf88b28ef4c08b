//! Faults of DataFusion's that a refusal or a second plan would lead a query to.

use anyhow::Result;
use datafusion::arrow::record_batch::RecordBatch;
use ebbpool::MIB;
use ebbpool_datafusion::Budget;

use crate::support::{answer, budget_session, is_out_of_memory, session, unbounded};

/// Few rows, of which many have the same key.
const FEW: &str = "with u as (select id, key % 500 as k, a, b, \
                   case id % 3 when 0 then -0.0 when 1 then 0.0 else 1.5 end as f, \
                   cast(key % 700 as decimal(50, 2)) as wide from t where id < 3000)";

#[tokio::test(flavor = "multi_thread")]
async fn a_join_that_spills_keeps_its_filter_on_its_columns() -> Result<()> {
    let sql = "select count(*), sum(x), sum(y) from (select l.key as x, r.id as y \
               from t l join t r on l.key = r.id and l.a > r.a)";
    let context = budget_session(&Budget::new(4 * MIB)?, Default::default()).await?;
    assert_eq!(answer(&context, sql).await?, unbounded(sql).await?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sort_merge_join_gives_the_rows_of_a_hash_join() -> Result<()> {
    let context = budget_session(&Budget::new(64 * MIB)?, Default::default()).await?;
    context.sql("set datafusion.optimizer.prefer_hash_join = false").await?;
    context.sql("set datafusion.execution.batch_size = 64").await?;
    for rows in [
        // A filter that reads no column.
        "select l.id from u l full join u r on l.k = r.k and (select max(a) from u) < 0",
        // Two zeros that sort apart and compare equal.
        "select l.id from u l join u r on l.f = r.f and l.k = r.k",
        "select l.id from u l join u r on l.k = r.k and l.f = r.f",
        "select l.id from u l join u r on make_array(l.f, l.k) = make_array(r.f, r.k)",
        // A type of key that only some joins can compare.
        "select l.id from u l left semi join u r on l.wide = r.wide and l.a < r.a",
        // A limit on a `distinct` whose input is sorted.
        "select distinct l.id from u l join u r on l.id = r.id and l.a <> r.b limit 5000",
    ] {
        let sql = format!("{FEW} select count(*), sum(id) from ({rows})");
        assert_eq!(answer(&context, &sql).await?, unbounded(&sql).await?, "{rows}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn grouping_sets_over_sorted_rows_give_each_group_once() -> Result<()> {
    let context = budget_session(&Budget::new(MIB / 2)?, Default::default()).await?;
    context.sql("set datafusion.execution.batch_size = 128").await?;
    context.sql("set datafusion.execution.target_partitions = 1").await?;
    let sql = "select count(*), max(n) from \
               (select value, count(*) as n from range(50000) group by rollup (value))";
    assert_eq!(answer(&context, sql).await?, unbounded(sql).await?);
    Ok(())
}

fn assert_right_or_refused(actual: datafusion::error::Result<RecordBatch>, expected: &RecordBatch) {
    match actual {
        Ok(actual) => assert_eq!(&actual, expected),
        Err(error) => assert!(is_out_of_memory(&error), "{error}"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_nested_loop_join_that_is_refused_loses_and_repeats_no_row() -> Result<()> {
    let budget = Budget::new(30_000)?;
    let context = budget_session(&budget, Default::default()).await?;
    let plain = session(Some(&budget)).await?;
    for kind in ["inner", "left", "right", "full"] {
        // The first is refused itself. The second sees its input refused.
        for left in ["u", "(select x.* from u x join u y on x.id = y.id and x.a <> y.b)"] {
            let sql = format!(
                "{FEW} select count(*), sum(l.id), sum(r.id) from {left} l \
                 {kind} join (select * from u where id < 300) r on l.a + r.k < 30"
            );
            let expected = unbounded(&sql).await?;
            assert_right_or_refused(answer(&context, &sql).await, &expected);
            if left == "u" {
                match answer(&plain, &sql).await {
                    Ok(actual) => assert_eq!(actual, expected),
                    Err(error) => assert!(error.to_string().contains("Resources exhausted")),
                }
            }
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rerun_does_not_change_the_order_that_grouping_sets_see() -> Result<()> {
    let sql = "select first, second from (select l.key, grouping(l.key) as is_total, \
               min(l.id) as first, nth_value(l.id + r.a - r.a, 2 order by l.id) as second \
               from t l join t r on l.key = r.id group by rollup (l.key)) where is_total = 1";
    let context = budget_session(&Budget::new(4 * MIB)?, Default::default()).await?;
    assert_right_or_refused(answer(&context, sql).await, &unbounded(sql).await?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_aggregate_that_the_optimizer_has_reversed_keeps_its_order() -> Result<()> {
    // In the second, one group is too large for its bucket.
    for key in ["value % 1500", "case when value % 3 = 0 then value % 1500 end"] {
        let sql = format!(
            "select {key} as k, md5(array_to_string(array_agg(value order by value desc), '-')) \
             from range(60000) group by k order by k"
        );
        let context = budget_session(&Budget::new(2 * MIB)?, Default::default()).await?;
        context.sql("set datafusion.execution.batch_size = 256").await?;
        context.sql("set datafusion.execution.target_partitions = 1").await?;
        let actual = answer(&context, &sql).await;
        assert!(actual.is_ok() || key.starts_with("case"), "{actual:?}");
        assert_right_or_refused(actual, &unbounded(&sql).await?);
    }
    Ok(())
}
