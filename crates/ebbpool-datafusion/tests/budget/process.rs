//! Queries under a process limit. The tests say what the process uses, through the measure hook.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{Accumulator, Volatility, create_udaf};
use datafusion::prelude::SessionContext;
use ebbpool::{Buffer, Elastic, GIB, MIB, MemoryManager};
use ebbpool_datafusion::Budget;

use crate::support::{
    JOIN, MEDIANS, answer, budget_session, collect, is_out_of_memory, once, probe, unbounded, until,
};

/// It needs all rows at once.
const WINDOW: &str = "select sum(top - id) from (select id, last_value(key) over \
                      (order by id rows between current row and unbounded following) as top, \
                      ntile(7) over (order by id) as tile from t) where tile > 0";
const GROUPS: &str =
    "select count(*), sum(n * key) from (select key, sum(b) as n from t group by key)";

/// A budget in a process of `limit` bytes that uses `used`, and nothing for what is reserved.
async fn process(limit: u64, used: &Arc<AtomicU64>) -> Result<(Budget, SessionContext)> {
    let used = Arc::clone(used);
    let builder = MemoryManager::builder().process_limit(limit).policy(Elastic::new(0.0)?);
    let manager = builder.measure_hook(move || used.load(SeqCst)).purge_hook(|| {}).build()?;
    let budget = Budget::from(manager);
    let context = budget_session(&budget, RuntimeEnvBuilder::new()).await?;
    Ok((budget, context))
}

#[test]
fn a_budget_has_a_process_limit_unless_its_manager_has_none() -> Result<()> {
    let limit = |budget: Budget| budget.manager().monitor().map(|monitor| monitor.usage().limit);
    assert_eq!(limit(Budget::for_process(64 * GIB)?), Some(64 * GIB));
    assert_eq!(limit(Budget::new(MIB)?), Some(MemoryManager::builder().plan()?.system.bytes));
    assert_eq!(limit(MemoryManager::new(MIB)?.into()), None);
    assert!(Budget::for_process(MIB).unwrap_err().to_string().contains("raise the limit"));
    Ok(())
}

#[tokio::test]
async fn a_window_fails_before_the_step_that_would_not_fit() -> Result<()> {
    let (_, roomy) = process(64 * MIB, &Arc::default()).await?;
    assert_eq!(answer(&roomy, WINDOW).await?, unbounded(WINDOW).await?);
    let (_, tight) = process(16 * MIB, &Arc::default()).await?;
    let error = collect(&tight, WINDOW).await.unwrap_err();
    assert!(is_out_of_memory(&error) && error.to_string().contains("Window[0]"), "{error}");
    Ok(())
}

#[tokio::test]
async fn an_aggregate_is_stopped_before_the_copy_that_would_not_fit() -> Result<()> {
    let (budget, context) = process(16 * MIB, &Arc::default()).await?;
    context.sql("set datafusion.execution.target_partitions = 1").await?;
    let error = collect(&context, MEDIANS).await.unwrap_err();
    assert!(is_out_of_memory(&error), "{error}");
    // What it reserves would fit.
    once(&MemoryManager::new(13 * MIB)?.into(), &context, MEDIANS).await?;

    // Its headroom has gone with it.
    until(|| budget.snapshot().queries.is_empty()).await;
    budget.manager().monitor().unwrap().refresh();
    assert!(budget.manager().usage().budget > 12 * MIB);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn an_aggregation_and_a_join_spill_to_keep_within_the_limit() -> Result<()> {
    let (budget, context) = process(16 * MIB, &Arc::default()).await?;
    for sql in [GROUPS, JOIN] {
        let (rows, spilled) = once(&budget, &context, sql).await?;
        assert!(rows == unbounded(sql).await? && spilled > 0, "{sql}");
    }
    Ok(())
}

#[tokio::test]
async fn groups_that_each_have_an_accumulator_get_their_rows_in_slices() -> Result<()> {
    let sql = "select count(*), sum(n) from (select approx_median(probe(b)) * 0 as n \
               from t where id < 9000 group by a)";
    let calls = async |limit| {
        let (_, context) = process(limit, &Arc::default()).await?;
        let calls = Arc::new(AtomicU64::new(0));
        let counter = Arc::clone(&calls);
        probe(&context, Volatility::Immutable, move || Ok(_ = counter.fetch_add(1, SeqCst)));
        anyhow::Ok((answer(&context, sql).await?, calls.load(SeqCst)))
    };
    let ((expected, whole), (rows, sliced)) = (calls(64 * GIB).await?, calls(32 * MIB).await?);
    assert!(rows == expected && whole <= 2 && sliced >= 9, "{whole} batches, {sliced} slices");
    Ok(())
}

/// Takes a MiB for each batch, and reports none of it.
#[derive(Debug)]
struct Eater {
    /// Fresh pages, because it is by touching them that a thread gives itself away.
    pages: Vec<Buffer>,
    source: MemoryManager,
    used: Arc<AtomicU64>,
    peak: Arc<AtomicU64>,
    budget: Budget,
}

impl Accumulator for Eater {
    fn update_batch(&mut self, _: &[ArrayRef]) -> datafusion::error::Result<()> {
        let mut pages = Buffer::new(self.source.off_heap().task("source").reservation("pages"));
        (0..256).for_each(|_| pages.extend_from_slice(&[1; 4096]).unwrap());
        self.pages.push(pages);
        self.peak.fetch_max(self.used.fetch_add(MIB, SeqCst) + MIB, SeqCst);
        // So that the result does not depend on when the monitor's thread gets to run.
        self.budget.manager().monitor().unwrap().refresh();
        Ok(())
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> datafusion::error::Result<()> {
        Ok(())
    }

    fn state(&mut self) -> datafusion::error::Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> datafusion::error::Result<ScalarValue> {
        Ok(0_i64.into())
    }

    fn size(&self) -> usize {
        0
    }
}

impl Drop for Eater {
    fn drop(&mut self) {
        self.used.fetch_sub(self.pages.len() as u64 * MIB, SeqCst);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux counts page faults by thread")]
async fn a_query_that_eats_memory_fails_while_eight_beside_it_pass() -> Result<()> {
    let (used, peak) = (Arc::<AtomicU64>::default(), Arc::<AtomicU64>::default());
    let (budget, context) = process(256 * MIB, &used).await?;
    let source = MemoryManager::builder().budget(0).off_heap(GIB).build()?;
    let parts = (source, used, Arc::clone(&peak), budget);
    let create = Arc::new(move |_: datafusion::logical_expr::function::AccumulatorArgs<'_>| {
        let (source, used, peak, budget) = parts.clone();
        Ok(Box::new(Eater { pages: Vec::new(), source, used, peak, budget })
            as Box<dyn Accumulator>)
    });
    let int = || vec![DataType::Int64];
    let output = Arc::new(DataType::Int64);
    context.register_udaf(create_udaf(
        "eat",
        int(),
        output,
        Volatility::Volatile,
        create,
        int().into(),
    ));

    let start = |sql: &'static str| {
        let context = context.clone();
        tokio::spawn(async move { answer(&context, sql).await })
    };
    let small = "select a % 7, count(*), sum(key) from t where id < 20000 group by 1 order by 1";
    let eater = start("select eat(value) from range(4000000)");
    let beside: Vec<_> = (0..8).map(|_| start(small)).collect();

    let error = eater.await?.unwrap_err();
    assert!(is_out_of_memory(&error) && error.to_string().contains("was stopped"), "{error}");
    assert!((64 * MIB..256 * MIB).contains(&peak.load(SeqCst)));
    for query in beside {
        assert_eq!(query.await??, unbounded(small).await?);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn large_queries_take_turns_in_a_small_process() -> Result<()> {
    let (budget, context) = process(32 * MIB, &Arc::default()).await?;
    // A table has statistics, which a view of a range has not.
    collect(&context, "create table known as select value as id from range(600000)").await?;
    let ((seen, counts), watched) = (std::sync::mpsc::channel(), budget.clone());
    probe(&context, Volatility::Immutable, move || {
        let queries = watched.snapshot().queries;
        let large = queries.iter().filter(|query| query.name == "large");
        Ok(_ = seen.send(large.filter(|query| query.held > 0).count()))
    });
    let large = budget.with_name("large");
    let sql = "select count(*) from (select probe(id) from known group by 1)";
    let (first, second) = (once(&large, &context, sql), once(&large, &context, sql));
    futures::try_join!(first, second)?;
    // The first third of the batches are the first query's. Later, the second may start while the
    // operators of the first are still being dropped.
    let counts: Vec<_> = counts.try_iter().collect();
    assert_eq!(counts[..counts.len() / 3].iter().max(), Some(&1));
    Ok(())
}
