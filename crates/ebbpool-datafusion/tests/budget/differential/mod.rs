//! Generated queries in small budgets give the rows of stock DataFusion with no limit, or an
//! out-of-memory error. `EBBPOOL_SEEDS=1000..5000` runs other seeds.

mod queries;
mod refusals;
mod tables;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::datasource::MemTable;
use datafusion::error::DataFusionError;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::object_store::memory::InMemory;
use datafusion::prelude::{SessionConfig, SessionContext};
use ebbpool_datafusion::Budget;
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt, stream};

use self::queries::Query;
use self::refusals::RandomRefusals;
use crate::support::{collect, is_out_of_memory, until};

const SEEDS: Range<u64> = 0..400;
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// How the query's rows reach the test.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Route {
    Run,
    Collect,
    CreateTable,
    Insert,
    Copy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    /// DataFusion cannot run the query even with no limit.
    Unsupported,
    OutOfMemory,
    Right,
    RightAfterSpilling,
    RightAfterRerun,
}

struct Case {
    tables: [String; 3],
    query: Query,
    route: Route,
    budget: u64,
    partitions: usize,
    batch_rows: usize,
    prefers_hash_joins: bool,
    refuses_one_in: Option<u32>,
    random: Rng,
}

impl Case {
    fn new(seed: u64) -> Self {
        use Route::*;
        let mut random = Rng::with_seed(seed);
        let refuses_one_in = (random.u8(..5) < 2).then(|| random.u32(3..20));
        let tables = tables::generate(&mut random);
        let mut query = queries::generate(&mut random);
        // DataFusion sorts the two zeros apart and compares them equal, so that even with no limit
        // on memory, the first rows by such a key vary with the plan.
        if tables[0].contains("-0.0") && query.is_ordered && query.sql.contains(" limit ") {
            let (rows, order) = query.sql.rsplit_once("order by").expect("it is ordered");
            query.sql = format!("{rows}order by{}", order.replace("x.k", "x.b"));
        }
        Self {
            tables,
            query,
            route: [Run, Run, Run, Run, Collect, CreateTable, Insert, Copy][random.usize(..8)],
            budget: match refuses_one_in {
                Some(_) => 64 << 20,
                None => (80_000.0 * 20_f64.powf(random.f64())) as u64,
            },
            partitions: [1, 2, 3, 4, 8][random.usize(..5)],
            batch_rows: [50, 128, 500, 8192][random.usize(..4)],
            prefers_hash_joins: random.u8(..3) > 0,
            refuses_one_in,
            random,
        }
    }

    fn config(&self) -> SessionConfig {
        SessionConfig::new()
            .with_target_partitions(self.partitions)
            .with_batch_size(self.batch_rows)
    }

    fn session(&mut self, budget: &Budget) -> Result<SessionContext> {
        let mut config = self.config();
        config.options_mut().optimizer.prefer_hash_join = self.prefers_hash_joins;
        let compression = ["uncompressed", "uncompressed", "lz4_frame"][self.random.usize(..3)];
        config.options_mut().set("datafusion.execution.spill_compression", compression)?;
        let mut runtime = RuntimeEnvBuilder::new();
        if let Some(one_in) = self.refuses_one_in {
            let random = self.random.fork().into();
            runtime = runtime.with_memory_pool(Arc::new(RandomRefusals { one_in, random }));
        }
        let state = SessionStateBuilder::new_with_default_features().with_config(config);
        Ok(budget.session_with(state.with_runtime_env(runtime.build_arc()?))?)
    }

    /// Gives both sessions the same store, and the same tables in small batches or row groups.
    async fn load(
        &mut self,
        stock: &SessionContext,
        ours: &SessionContext,
        budget: &Budget,
    ) -> Result<()> {
        let config = SessionConfig::new().with_target_partitions(1);
        let maker =
            SessionContext::new_with_config(config.with_batch_size(self.random.usize(60..300)));
        let (url, store) = (ObjectStoreUrl::parse("memory://files")?, Arc::new(InMemory::new()));
        maker.register_object_store(url.as_ref(), store.clone());
        stock.register_object_store(url.as_ref(), store.clone());
        ours.register_object_store(url.as_ref(), Arc::new(budget.cache(store)));

        let prefers_files = self.random.u8(..4) == 0;
        for (name, sql) in tables::NAMES.into_iter().zip(&self.tables) {
            let file = format!("memory://files/{name}.parquet");
            let copy = format!("copy ({sql}) to '{file}' options ('max_row_group_size' 300)");
            // Parquet does not have every type of key.
            if prefers_files && !sql.contains("Interval") {
                collect(&maker, &copy).await?;
                for session in [stock, ours] {
                    session.register_parquet(name, &file, Default::default()).await?;
                }
                continue;
            }
            let rows = maker.sql(sql).await?;
            let schema = rows.create_physical_plan().await?.schema();
            let mut partitions = vec![Vec::new(); self.random.usize(1..4)];
            for batch in rows.collect().await? {
                self.random.choice(&mut partitions).expect("there is one").push(batch);
            }
            let table = Arc::new(MemTable::try_new(schema, partitions)?);
            stock.register_table(name, table.clone())?;
            ours.register_table(name, table)?;
        }
        Ok(())
    }

    /// The query's rows by way of the case's route, as text. `name` is for what it writes.
    async fn rows(&self, session: &SessionContext, name: &str) -> Result<Vec<String>> {
        let (sql, file) = (&self.query.sql, format!("memory://files/{name}.parquet"));
        let (writes, read) = match self.route {
            Route::Run | Route::Collect => (vec![], sql.clone()),
            Route::CreateTable => {
                (vec![format!("create table {name} as {sql}")], format!("select * from {name}"))
            }
            Route::Insert => {
                let create = format!("create table {name} as select * from ({sql}) limit 0");
                (vec![create, format!("insert into {name} {sql}")], format!("select * from {name}"))
            }
            Route::Copy => {
                (vec![format!("copy ({sql}) to '{file}'")], "select * from copied".into())
            }
        };
        for write in writes {
            collect(session, &write).await?;
        }
        if self.route == Route::Copy {
            session.register_parquet("copied", file, Default::default()).await?;
        }
        self.text(&collect(session, &read).await?)
    }

    fn text(&self, batches: &[RecordBatch]) -> Result<Vec<String>> {
        let (options, mut rows) = (FormatOptions::new().with_null("null"), Vec::new());
        for batch in batches {
            assert!(batch.num_columns() > 0);
            let columns = batch.columns().iter().map(|it| ArrayFormatter::try_new(it, &options));
            let columns = columns.collect::<Result<Vec<_>, _>>()?;
            rows.extend((0..batch.num_rows()).map(|row| {
                let cells: Vec<_> = columns.iter().map(|it| it.value(row).to_string()).collect();
                // The two zeros are equal, so either may stand for a group.
                cells.join("|").replace("-0.0", "0.0")
            }));
        }
        if !(self.query.is_ordered && matches!(self.route, Route::Run | Route::Collect)) {
            rows.sort_unstable();
        }
        Ok(rows)
    }

    async fn check(mut self) -> Result<Outcome> {
        let budget = Budget::new(self.budget)?;
        let (stock, ours) =
            (SessionContext::new_with_config(self.config()), self.session(&budget)?);
        self.load(&stock, &ours, &budget).await?;
        let Ok(expected) = self.rows(&stock, "expected").await else {
            return Ok(Outcome::Unsupported);
        };

        let mut outcome = Outcome::Right;
        let actual = if self.route == Route::Run {
            let mut stream = budget.run(ours.sql(&self.query.sql).await?);
            let batches = (&mut stream).try_collect::<Vec<_>>().await;
            if stream.attempts() > 1 {
                outcome = Outcome::RightAfterRerun;
            } else if stream.metrics().spilled_bytes() > Some(0) {
                outcome = Outcome::RightAfterSpilling;
            }
            batches.map_err(Into::into).and_then(|batches| self.text(&batches))
        } else {
            self.rows(&ours, "actual").await
        };
        until(|| budget.manager().usage().execution == 0).await;
        let actual = match actual {
            Err(error) if error.downcast_ref::<DataFusionError>().is_some_and(is_out_of_memory) => {
                return Ok(Outcome::OutOfMemory);
            }
            actual => actual?,
        };
        let difference = actual.iter().zip(&expected).find(|(actual, expected)| actual != expected);
        ensure!(
            actual == expected,
            "{} rows instead of {}; the first to differ are {difference:?}",
            actual.len(),
            expected.len()
        );
        Ok(outcome)
    }

    fn describe(&self) -> String {
        let Self { route, budget, partitions, batch_rows, prefers_hash_joins, .. } = self;
        format!(
            "{}\n  {route:?}, budget {budget}, refusals {:?}, {partitions} partitions, batches of \
             {batch_rows}, hash joins {prefers_hash_joins}\n  l: {}",
            self.query.sql, self.refuses_one_in, self.tables[0]
        )
    }
}

async fn check(seed: u64) -> Result<Outcome> {
    let case = Case::new(seed);
    let description = case.describe();
    let outcome = match tokio::time::timeout(PATIENCE, tokio::spawn(case.check())).await {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(panic)) => Err(panic.into()),
        Err(_) => Err(anyhow!("it hangs")),
    };
    outcome.map_err(|error| anyhow!("seed {seed}: {error}\n  {description}"))
}

fn seeds() -> Result<Range<u64>> {
    let Ok(text) = std::env::var("EBBPOOL_SEEDS") else { return Ok(SEEDS) };
    let (start, end) = text.split_once("..").context("write EBBPOOL_SEEDS=START..END")?;
    Ok(start.parse()?..end.parse()?)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_query_gives_the_unlimited_rows_or_runs_out_of_memory() -> Result<()> {
    let seeds = seeds()?;
    let (mut counts, mut failures) = (BTreeMap::<_, u64>::new(), 0);
    let mut outcomes = stream::iter(seeds.clone()).map(check).buffer_unordered(2);
    while let Some(outcome) = outcomes.next().await {
        match outcome {
            Ok(outcome) => *counts.entry(outcome).or_default() += 1,
            Err(failure) => {
                println!("{failure}");
                failures += 1;
            }
        }
    }
    println!("{counts:?}");
    assert_eq!(failures, 0);

    // The budgets have to be small enough to force each path, and large enough to give rows.
    let total = seeds.end - seeds.start;
    if total >= SEEDS.end {
        let count = |outcome| counts.get(&outcome).copied().unwrap_or(0);
        assert!(count(Outcome::Unsupported) + count(Outcome::OutOfMemory) < total / 4);
        assert!(count(Outcome::RightAfterSpilling) > total / 10);
    }
    Ok(())
}
