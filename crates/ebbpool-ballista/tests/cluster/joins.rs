//! Joins that a scheduler plans, or an executor refuses, never give other rows.

use std::sync::Arc;

use anyhow::Result;
use ballista_core::utils::default_session_builder;
use ballista_scheduler::config::SchedulerConfig;
use datafusion::prelude::SessionContext;
use ebbpool::MIB;
use ebbpool_ballista::{Budget, SharedMemory, guard_joins};

use crate::rig::Cluster;
use crate::tables::{answer, register, set, write};

/// Each has a column that only its join's filter reads.
const FILTERED: [&str; 4] = [
    "select l.key as x, r.id as y from t l join t r on l.key = r.id and l.a > r.a",
    "select l.key as x, r.id as y from t l left join t r on l.key = r.id and l.a > r.id",
    "select l.id as x, r.key as y from t l full join t r on l.id = r.key and l.id < r.a",
    "select l.b as x, r.b as y from t l join t r on l.b = r.b and l.key > r.a",
];
const NO_BROADCAST: &str = "ballista.optimizer.broadcast_join_threshold_bytes = 0";
const NOT_ADAPTIVE: &str = "ballista.planner.adaptive.enabled = false";

/// Checks the answer of each of `queries` that has one, and returns the errors of the others.
async fn errors(
    scheduler: SchedulerConfig,
    budget: u64,
    settings: &[&str],
    queries: &[&str],
) -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let columns = "value as id, value * 7919 % 20011 as key, value * 31 % 1009 as a, -value as b";
    write(folder.path(), "t", columns, 20_000).await?;
    let (mut cluster, memory) =
        (Cluster::start_with(scheduler).await?, SharedMemory::new(Budget::new(budget)?));
    cluster.add_executor(|config| memory.install(config)).await?;
    let (local, remote) = (SessionContext::new(), cluster.connect().await?);
    set(&remote, settings).await?;
    for context in [&local, &remote] {
        register(context, folder.path(), &["t"]).await?;
    }
    let mut errors = Vec::new();
    for rows in queries {
        let sql = format!("select count(*), sum(x), sum(y) from ({rows})");
        match answer(&remote, &sql).await {
            Ok(actual) => {
                assert_eq!(actual.columns(), answer(&local, &sql).await?.columns(), "{rows}")
            }
            Err(error) => errors.push(error.to_string()),
        }
    }
    Ok(errors)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_adaptive_planners_sort_merge_joins_are_repaired() -> Result<()> {
    let settings = [NO_BROADCAST, "ballista.optimizer.hash_join_max_build_partition_bytes = 1"];
    assert_eq!(errors(SchedulerConfig::default(), 64 * MIB, &settings, &FILTERED).await?, [""; 0]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_static_planners_are_right_if_it_is_guarded_and_otherwise_refused() -> Result<()> {
    let settings = [NO_BROADCAST, NOT_ADAPTIVE];
    let refused = errors(SchedulerConfig::default(), 64 * MIB, &settings, &FILTERED).await?;
    assert!(
        !refused.is_empty() && refused.iter().all(|error| error.contains("guard_joins")),
        "{refused:?}"
    );

    let session = |config| Ok(guard_joins(default_session_builder(config)?.into()).build());
    let guarded = SchedulerConfig::default().with_override_session_builder(Arc::new(session));
    assert_eq!(errors(guarded, 64 * MIB, &settings, &FILTERED).await?, [""; 0]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn hash_and_nested_loop_joins_that_are_far_larger_than_the_budget_finish() -> Result<()> {
    // Without the sorted columns, whose shuffle readers would need most of this budget themselves.
    let wide =
        "(select key as id, key * 7 % 20011 as key, a, concat(repeat('-', 1000), a) as s from t)";
    let sums = "l.id as x, length(l.s || r.s) + r.id as y";
    let joins = [
        format!("select {sums} from {wide} l join {wide} r on l.key = r.id"),
        format!("select {sums} from {wide} l full join {wide} r on l.key = r.id + 9000"),
        format!(
            "select {sums} from {wide} l left join (select * from {wide} where id < 8) r on l.a + r.key < 500"
        ),
    ];
    let joins = joins.each_ref().map(String::as_str);
    for planner in
        [&[][..], &[NO_BROADCAST], &[NO_BROADCAST, "datafusion.optimizer.prefer_hash_join = true"]]
    {
        let settings = [planner, &["datafusion.execution.batch_size = 32"]].concat();
        assert_eq!(errors(SchedulerConfig::default(), 2 * MIB, &settings, &joins).await?, [""; 0]);
    }
    Ok(())
}
