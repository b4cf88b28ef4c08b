//! Names, weights and tenants.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::Result;
use datafusion::logical_expr::Volatility;
use ebbpool::{GIB, MIB};
use ebbpool_datafusion::{Budget, Tenant};
use futures::TryStreamExt;
use futures::future::try_join_all;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

use crate::support::{
    JOIN, MEDIANS, SORT, is_out_of_memory, once, probe, session, unbounded, until,
};

#[tokio::test(flavor = "multi_thread")]
async fn a_tenants_queries_spill_to_keep_within_its_one_limit() -> Result<()> {
    let (budget, context) = (Budget::new(GIB)?, session(None).await?);
    let tenant = budget.for_tenant(Tenant::new("sales").limit(16 * MIB));
    let (peak, watched) = (Arc::new(AtomicU64::new(0)), budget.clone());
    let seen = Arc::clone(&peak);
    probe(&context, Volatility::Immutable, move || {
        Ok(_ = seen.fetch_max(watched.snapshot().tenants[0].held, SeqCst))
    });
    context.sql("set datafusion.execution.batch_size = 1024").await?;
    let sql = JOIN.replace("sum(l.a", "sum(probe(l.a)");
    let expected = unbounded(JOIN).await?;
    for (rows, spilled) in try_join_all([(); 3].map(|()| once(&tenant, &context, &sql))).await? {
        assert!(rows.columns() == expected.columns() && spilled > 0);
    }
    assert!((MIB..=16 * MIB).contains(&peak.load(SeqCst)), "{peak:?}");

    // The others still have the rest of the budget.
    assert_eq!(once(&budget, &context, JOIN).await?.1, 0);
    until(|| budget.snapshot().queries.is_empty()).await;
    let snapshot = budget.snapshot();
    assert_eq!((snapshot.tenants[0].held, snapshot.tenants[0].spilled), (0, snapshot.spilled));
    assert!(snapshot.spilled > 0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn snapshots_and_errors_name_the_query_and_its_tenant() -> Result<()> {
    let (budget, context) = (Budget::new(GIB)?, session(None).await?);
    let tenant = budget.for_tenant(Tenant::new("sales").weight(3).limit(6 * MIB));
    let report = tenant.with_name("report").with_weight(2);
    let mut rows = report.run(context.sql(SORT).await?);
    rows.try_next().await?;
    let snapshot = budget.snapshot();
    let [query] = &snapshot.queries[..] else { panic!("{snapshot}") };
    assert_eq!((&*query.name, query.tenant.as_deref(), query.weight), ("report", Some("sales"), 2));
    assert!(query.held > 0 && query.spilled > 0 && snapshot.tenants[0].spilled > 0);
    assert!(snapshot.to_string().contains("query \"report\" of \"sales\": weight 2"), "{snapshot}");
    assert!(budget.manager().snapshot().to_string().contains("sales/report"));
    drop(rows);

    let error = report.run(context.sql(MEDIANS).await?).try_next().await.unwrap_err();
    assert!(is_out_of_memory(&error));
    for part in [
        "tenant sales pool's 6.0 MiB",
        "Query \"report\", of weight 2, had spilled 0 B",
        "\"sales\", of weight 3",
    ] {
        assert!(error.to_string().contains(part), "{error}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_has_its_share_by_weight_however_many_queries_another_runs() -> Result<()> {
    let context = session(None).await?;
    let plan = context.sql(SORT).await?.create_physical_plan().await?;
    for (weight, spills) in [(1, true), (30, false)] {
        // The join needs more than the first tenant's sort leaves of half the budget.
        let budget = Budget::new(40 * MIB)?;
        let (first, second) = (Tenant::new("first"), Tenant::new("second").weight(weight));
        let (first, second) = (budget.for_tenant(first), budget.for_tenant(second));
        let idle = first.admit("idle", &plan, &context.task_ctx()).await?;
        let mut unread = first.run(context.sql("select a, key, b from t order by 1, 2").await?);
        unread.try_next().await?;
        assert_eq!(once(&second, &context, JOIN).await?.1 > 0, spills, "weight {weight}");
        drop(idle);
    }
    Ok(())
}

/// Counts one series.
struct Series(Key, Arc<AtomicU64>);

impl Recorder for Series {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        if *key == self.0 { Counter::from_arc(self.1.clone()) } else { Counter::noop() }
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[tokio::test]
async fn what_a_query_spills_is_counted_under_its_name_and_its_tenants() -> Result<()> {
    let labels = &[("tenant", "sales"), ("query", "report")];
    let series =
        Series(Key::from_parts("ebbpool_query_spilled_bytes_total", labels), Arc::default());
    let _on_this_thread = metrics::set_default_local_recorder(&series);
    let budget = Budget::new(4 * MIB)?.for_tenant(Tenant::new("sales")).with_name("report");
    let (_, spilled) = once(&budget, &session(None).await?, JOIN).await?;
    assert!(spilled > 0 && series.1.load(SeqCst) == budget.snapshot().spilled);
    Ok(())
}
