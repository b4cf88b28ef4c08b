//! `acquire` and release beside real Spark, with the same budget and requests as `Bench.java`.
//!
//! Spark needs a JDK and a large download, so this runs only with `EBBPOOL_SPARK=1`.

use std::hint::black_box;
use std::process::{Command, Stdio};
use std::time::Duration;

use ebbpool::{GIB, KIB, MemoryManager};
use ebbpool_benches::{Table, on_threads};

const REQUEST: u64 = 4 * KIB;

/// Nanoseconds a pair at 1, 2, 8 and 64 threads.
fn spark() -> Vec<f64> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/spark/run.sh");
    let run = Command::new("bash").args([script, "bench"]).stderr(Stdio::inherit()).output();
    let report = String::from_utf8(run.expect("bash is installed").stdout).unwrap();
    let row = report.lines().find_map(|line| line.strip_prefix("execution acquire + release"));
    let row = row.expect("Spark's benchmark failed; see benches/spark/README.md");
    row.split_whitespace().map(|figure| figure.parse().unwrap()).collect()
}

fn ebbpool(threads: usize, ops: u64) -> Duration {
    let manager = MemoryManager::new(GIB).unwrap();
    on_threads(threads, ops, |_| {
        let mut memory = manager.task("query").reservation("sort");
        memory.acquire(REQUEST).unwrap();
        move |_| {
            let granted = black_box(&mut memory).acquire(black_box(REQUEST)).unwrap();
            assert_eq!(granted, REQUEST);
            black_box(&mut memory).shrink(granted);
        }
    })
}

fn main() {
    if std::env::var_os("EBBPOOL_SPARK").is_none() {
        return println!("Set EBBPOOL_SPARK=1 to compare with Spark.");
    }
    let mut table = Table::new("spark");
    for ((threads, label), spark) in [(1, "1 thread"), (2, "2 threads")].into_iter().zip(spark()) {
        table
            .row(format!("`acquire` and release, {label}"))
            .contender("ebbpool", |ops| ebbpool(threads, ops))
            .outside("Spark", spark)
            .headline()
            .time();
    }
    table.finish();
}
