//! Whatever a session runs is in the budget, and in the session's own limit.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::Result;
use datafusion::execution::memory_pool::TrackConsumersPool;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::{collect as execute, displayable};
use ebbpool::MIB;
use ebbpool_datafusion::Budget;
use futures::TryStreamExt;

use crate::support::{
    JOIN, SORT, answer, budget_session, collect, is_out_of_memory, session, unbounded,
};

#[tokio::test(flavor = "multi_thread")]
async fn create_table_as_is_in_the_budget() -> Result<()> {
    let budget = Budget::new(4 * MIB)?;
    let context = budget_session(&budget, RuntimeEnvBuilder::new()).await?;
    collect(&context, &format!("create table sums as {JOIN}")).await?;
    assert_eq!(
        answer(&context, "select * from sums").await?.columns(),
        unbounded(JOIN).await?.columns()
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn no_statement_and_no_setting_leaves_the_budget() -> Result<()> {
    let (budget, folder) = (Budget::new(1000)?, tempfile::tempdir()?);
    let context = budget_session(&budget, RuntimeEnvBuilder::new()).await?;
    context.sql("create table sums (n bigint, total bigint)").await?;
    for setting in
        ["set datafusion.runtime.memory_limit = '4G'", "reset datafusion.runtime.memory_limit"]
    {
        collect(&context, setting).await?;
        context.sql(&format!("prepare prepared as {JOIN}")).await?;
        for sql in [
            JOIN.to_owned(),
            format!("create table more as {JOIN}"),
            format!("insert into sums {JOIN}"),
            format!("copy ({JOIN}) to '{}'", folder.path().join("sums.csv").display()),
            format!("explain analyze {JOIN}"),
            "execute prepared".into(),
        ] {
            let error = collect(&context, &sql).await.unwrap_err();
            assert!(
                is_out_of_memory(&error) && error.to_string().contains("heap pool"),
                "{sql}: {error}"
            );
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sessions_own_limit_holds_beside_the_budget() -> Result<()> {
    let budget = Budget::new(256 * MIB)?;
    let given = RuntimeEnvBuilder::new().with_memory_limit(4 << 20, 1.0);
    let (set, stock) = (budget_session(&budget, Default::default()).await?, session(None).await?);
    for context in [&set, &stock] {
        context.sql("set datafusion.runtime.memory_limit = '4M'").await?;
    }
    for context in [budget_session(&budget, given).await?, set, stock] {
        // A greedy pool lets the partitions of a sort starve each other.
        context.sql("set datafusion.execution.target_partitions = 1").await?;
        let mut stream = budget.run(context.sql(SORT).await?);
        stream.try_next().await?;
        assert!((1..=5 * MIB).contains(&budget.manager().usage().execution));
        assert!(stream.metrics().spilled_bytes() > Some(0));
    }
    Ok(())
}

/// A user's own pool around one of the budget's.
#[derive(Debug)]
struct Wrapper(Arc<dyn MemoryPool>);

impl std::fmt::Display for Wrapper {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl MemoryPool for Wrapper {
    fn name(&self) -> &str {
        "wrapper"
    }

    fn grow(&self, asker: &MemoryReservation, bytes: usize) {
        self.0.grow(asker, bytes);
    }

    fn try_grow(&self, asker: &MemoryReservation, bytes: usize) -> datafusion::error::Result<()> {
        self.0.try_grow(asker, bytes)
    }

    fn shrink(&self, asker: &MemoryReservation, bytes: usize) {
        self.0.shrink(asker, bytes);
    }

    fn reserved(&self) -> usize {
        self.0.reserved()
    }
}

#[tokio::test]
async fn a_pool_around_a_budgets_own_is_asked_and_each_budget_is_charged_once() -> Result<()> {
    let (budget, other) = (Budget::new(100 * MIB)?, Budget::new(100 * MIB)?);
    for owner in [&budget, &other] {
        let wrapper =
            TrackConsumersPool::new(Wrapper(owner.memory_pool("session")), NonZeroUsize::MIN);
        let wrapper = Arc::new(wrapper);
        let context =
            budget_session(&budget, RuntimeEnvBuilder::new().with_memory_pool(wrapper.clone()))
                .await?;
        let plan = session(None).await?.sql("select 1").await?.create_physical_plan().await?;
        let admission = budget.admit("plan", &plan, &context.task_ctx()).await?;
        let join = MemoryConsumer::new("join").register(admission.context().memory_pool());
        join.try_grow(60 << 20)?;
        assert_eq!((wrapper.reserved(), budget.manager().usage().execution), (60 << 20, 60 * MIB));
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sessions_plan_shows_its_operators_and_their_metrics() -> Result<()> {
    let context = budget_session(&Budget::new(4 * MIB)?, RuntimeEnvBuilder::new()).await?;
    let plan = context.sql(JOIN).await?.create_physical_plan().await?;
    assert!(displayable(&*plan).indent(false).to_string().contains("HashJoinExec"));
    execute(Arc::clone(&plan), context.task_ctx()).await?;
    let metrics = plan.metrics().expect("it has metrics");
    assert!(metrics.spilled_bytes() > Some(0));
    assert!(metrics.sum_by_name("attempts").is_some_and(|attempts| attempts.as_usize() == 1));
    Ok(())
}
