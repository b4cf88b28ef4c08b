//! Times two loads of a service on TPC-H's tables, which the `tpch` example generates.
//!
//! ```text
//! cargo run --release -p ebbpool-datafusion --example service -- --data FOLDER --budget 256m
//! ```

#[cfg(not(feature = "datafusion-56"))]
extern crate datafusion_55 as datafusion;
#[cfg(feature = "datafusion-56")]
extern crate datafusion_56 as datafusion;

#[path = "../common/mod.rs"]
mod common;
#[path = "../sql/tables.rs"]
mod tables;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use futures::TryStreamExt;
use futures::future::try_join_all;
use serde_json::json;
use tokio::time::{sleep, sleep_until};

use crate::common::{Engine, EngineOptions, Run};

const SMALL: &str =
    "select c_mktsegment, count(*), avg(c_acctbal) from customer group by 1 order by 1";
const LARGE: &str = "select count(*), sum(a.l_suppkey - b.l_suppkey), max(concat(a.l_comment, b.l_comment)) \
                     from lineitem a join lineitem b \
                     on a.l_orderkey = b.l_orderkey and a.l_linenumber = b.l_linenumber + 1";
const READ_SLOWLY: &str = "select * from orders order by o_comment";

const SMALL_EVERY: Duration = Duration::from_millis(200);
const SMALL_QUERIES: u32 = 100;
const BATCH_EVERY: Duration = Duration::from_millis(500);
const JOINS: u32 = 4;
const JOIN_EVERY: Duration = Duration::from_millis(300);

/// Times small queries beside a large join and a slow reader, and then four large joins.
#[derive(Debug, Parser)]
#[command(name = "service")]
struct Options {
    /// The folder of TPC-H's tables
    #[arg(long, value_name = "FOLDER")]
    data: PathBuf,
    #[command(flatten)]
    engine: EngineOptions,
}

async fn run(engine: Engine, sql: &str) -> Result<Run> {
    let mut run = Run::default();
    engine.run(sql, &mut run, |_| Ok(())).await;
    run.error.take().map_or(Ok(run), Err)
}

/// Starts `sql` `count` times, each `gap` after the last. A time runs from when the query was due.
async fn in_turn(
    engine: &Engine,
    sql: &'static str,
    count: u32,
    gap: Duration,
) -> Result<Vec<Run>> {
    let start = Instant::now();
    let started = (0..count).map(|index| {
        let (engine, due) = (engine.clone(), start + gap * index);
        tokio::spawn(async move {
            sleep_until(due.into()).await;
            let run = run(engine, sql).await?;
            anyhow::Ok(Run { seconds: due.elapsed().as_secs_f64(), ..run })
        })
    });
    try_join_all(started).await?.into_iter().collect()
}

async fn read_slowly(engine: Engine) -> Result<()> {
    loop {
        let mut batches = engine.context.sql(READ_SLOWLY).await?.execute_stream().await?;
        while batches.try_next().await?.is_some() {
            sleep(BATCH_EVERY).await;
        }
    }
}

async fn join_again_and_again(engine: Engine) -> Result<()> {
    loop {
        run(engine.clone(), LARGE).await?;
    }
}

/// The median and the 99th percentile, in milliseconds.
fn percentiles(mut runs: Vec<Run>) -> [f64; 2] {
    runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    [50, 99].map(|percent| runs[(runs.len() * percent).div_ceil(100) - 1].seconds * 1e3)
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let engine = Engine::new(&options.engine).await?;
    tables::register(&engine.context, &options.data).await?;

    let [alone, _] = percentiles(in_turn(&engine, SMALL, 10, SMALL_EVERY).await?);
    let mut load = tokio::task::JoinSet::new();
    load.spawn(read_slowly(engine.clone()));
    load.spawn(join_again_and_again(engine.clone()));
    let [median, slowest] = percentiles(in_turn(&engine, SMALL, SMALL_QUERIES, SMALL_EVERY).await?);
    load.try_join_next().transpose()?.transpose()?;
    load.shutdown().await;
    println!(
        "{}",
        json!({"small_alone_ms": alone, "small_p50_ms": median, "small_p99_ms": slowest})
    );

    let start = Instant::now();
    for _ in 0..JOINS {
        run(engine.clone(), LARGE).await?;
    }
    let (apart, start) = (start.elapsed().as_secs_f64(), Instant::now());
    let runs = in_turn(&engine, LARGE, JOINS, JOIN_EVERY).await?;
    println!(
        "{}",
        json!({"joins_apart_s": apart, "joins_together_s": start.elapsed().as_secs_f64()})
    );
    runs.iter().try_for_each(|run| run.print("join", None, options.engine.json))
}
