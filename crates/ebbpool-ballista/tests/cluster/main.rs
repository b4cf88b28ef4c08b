//! Queries on a cluster whose executors each have one budget.

mod cache;
mod joins;
mod rig;
mod spills;
mod tables;

use anyhow::Result;
use ballista_executor::executor_process::ExecutorProcessConfig;
use datafusion::prelude::SessionContext;
use ebbpool::MIB;
use ebbpool_ballista::{Budget, SharedMemory};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::{Cluster, VCORES, free_ports};
use crate::spills::Spills;
use crate::tables::{answer, register, set, write};

#[tokio::test(flavor = "multi_thread")]
async fn joins_and_sorts_that_spill_give_the_answers_of_one_process() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let columns = "value as id, value * 7919 % 200003 as key, value * 31 % 1009 as a, -value as b";
    write(folder.path(), "t", columns, 200_000).await?;
    let local = SessionContext::new();
    register(&local, folder.path(), &["t"]).await?;

    let (mut cluster, spills) = (Cluster::start().await?, Spills::default());
    let budgets = [Budget::new(4 * MIB)?, Budget::new(4 * MIB)?];
    for budget in &budgets {
        let memory = SharedMemory::new(budget.clone()).with_cached_files(true);
        cluster.add_executor(|config| memory.install(spills.watch(config))).await?;
    }
    let remote = cluster.connect().await?;
    let sort_merge_joins = [
        "ballista.optimizer.broadcast_join_threshold_bytes = 0",
        "ballista.planner.adaptive.enabled = false",
    ];
    set(&remote, &sort_merge_joins).await?;
    register(&remote, folder.path(), &["t"]).await?;

    for sql in [
        "select * from t order by a, key",
        "select l.a, count(*), sum(l.b * r.a + r.b) from t l join t r on l.key = r.id \
         group by l.a order by l.a",
    ] {
        assert_eq!(answer(&remote, sql).await?.columns(), answer(&local, sql).await?.columns());
        assert!(spills.take() > 0, "{sql} did not spill");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_skewed_stage_spills_less_than_with_private_pools() -> Result<()> {
    const TOTAL: u64 = 64 * MIB;
    // Nine rows in ten have one key, so one of the window's tasks sorts nearly all of them.
    let columns = "case when value % 10 = 0 then value else 1 end as key, \
                   value * 7919 % 400009 as a, value as b, -value as c";
    let sql = "select sum(rank * b % 1000 + c) from \
               (select b, c, row_number() over (partition by key order by a) as rank from t)";
    let folder = tempfile::tempdir()?;
    write(folder.path(), "t", columns, 400_000).await?;

    let mut outcomes = Vec::new();
    for shared in [None, Some(SharedMemory::new(Budget::new(TOTAL)?))] {
        let (mut cluster, spills) = (Cluster::start().await?, Spills::default());
        let configure = |config| match shared {
            Some(memory) => memory.install(spills.watch(config)),
            None => ExecutorProcessConfig { memory_pool_size: Some(TOTAL), ..spills.watch(config) },
        };
        cluster.add_executor(configure).await?;
        let remote = cluster.connect().await?;
        // With DataFusion's 10 MiB a private pool of this size fails instead of spilling.
        set(&remote, &["datafusion.execution.sort_spill_reservation_bytes = 1048576"]).await?;
        // The adaptive planner sorts before the shuffle, where the rows are still spread evenly.
        set(&remote, &["ballista.planner.adaptive.enabled = false"]).await?;
        set(&remote, &["ballista.scheduler.max_partitions_per_task = 1"]).await?;
        register(&remote, folder.path(), &["t"]).await?;
        outcomes.push((answer(&remote, sql).await?, spills.take()));
    }
    let [(stock_answer, stock), (answer, shared)] = &outcomes[..] else { unreachable!() };
    println!("spilled with {VCORES} private pools: {stock} bytes; with one budget: {shared} bytes");
    assert_eq!(answer, stock_answer);
    assert!(shared < stock);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_scheduler_retries_a_task_that_is_crowded_out() -> Result<()> {
    let folder = tempfile::tempdir()?;
    write(folder.path(), "t", "value as a, -value as b", 100_000).await?;
    let budget = Budget::new(4 * MIB)?;
    let mut cluster = Cluster::start().await?;
    let memory = SharedMemory::new(budget.clone());
    cluster.add_executor(|config| memory.install(config)).await?;
    let remote = cluster.connect().await?;
    register(&remote, folder.path(), &["t"]).await?;

    let mut other = budget.manager().task("other").reservation("all");
    other.grow(4 * MIB)?;
    let error =
        answer(&remote, "select median(a), median(b) from t").await.unwrap_err().to_string();
    assert!(error.contains("failed 4 times") && error.contains("Largest holders"), "{error}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_binary_joins_a_cluster_and_runs_its_tasks() -> Result<()> {
    let folder = tempfile::tempdir()?;
    write(folder.path(), "t", "value", 1000).await?;
    let mut cluster = Cluster::start().await?;
    let [port, grpc_port, health_port] = free_ports()?;
    let _executor = tokio::process::Command::new(env!("CARGO_BIN_EXE_ebbpool-executor"))
        .args(["--budget=32m", "--bind-host=127.0.0.1", "--scheduler-host=127.0.0.1"])
        .arg(format!("--scheduler-port={}", cluster.port))
        .args([format!("--bind-port={port}"), format!("--bind-grpc-port={grpc_port}")])
        .args(["--id=the-one", &format!("--bind-health-port={health_port}")])
        .args(["--work-dir".as_ref(), folder.path().join("no/such/parent").as_os_str()])
        .env("RUST_LOG", "warn")
        .kill_on_drop(true)
        .spawn()?;
    cluster.wait_for_executors(1).await?;

    let (local, remote) = (SessionContext::new(), cluster.connect().await?);
    for context in [&local, &remote] {
        register(context, folder.path(), &["t"]).await?;
    }
    let sql = "select value % 7 as key, sum(value) from t group by key order by key";
    assert_eq!(answer(&remote, sql).await?.columns(), answer(&local, sql).await?.columns());

    for probe in ["healthz", "readyz"] {
        let mut connection = tokio::net::TcpStream::connect(("127.0.0.1", health_port)).await?;
        connection.write_all(format!("GET /{probe} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut response = String::new();
        connection.read_to_string(&mut response).await?;
        assert!(response.contains("200 OK"), "{probe}: {response}");
    }
    Ok(())
}
