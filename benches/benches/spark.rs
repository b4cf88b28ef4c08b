//! `acquire` and release beside real Spark, with the same budget and requests as `Bench.java`.
//!
//! Spark needs a JDK and a large download, so this runs only with `EBBPOOL_SPARK=1`.

use std::hint::black_box;
use std::process::{Command, Stdio};

use ebbpool::{GIB, KIB, MemoryManager};
use ebbpool_benches::{Table, on_threads};

const REQUEST: u64 = 4 * KIB;
const PAIRS: u64 = 20_000_000;

/// Nanoseconds a pair at 1, 2, 8 and 64 threads.
fn spark() -> Vec<f64> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/spark/run.sh");
    let run = Command::new("bash").args([script, "bench"]).stderr(Stdio::inherit()).output();
    let report = String::from_utf8(run.expect("bash is installed").stdout).unwrap();
    let row = report.lines().find_map(|line| line.strip_prefix("execution acquire + release"));
    let row = row.expect("Spark's benchmark failed; see benches/spark/README.md");
    row.split_whitespace().map(|figure| figure.parse().unwrap()).collect()
}

fn ebbpool(threads: usize) -> f64 {
    let manager = MemoryManager::new(GIB).unwrap();
    let mut times: [_; 5] = std::array::from_fn(|_| {
        on_threads(threads, PAIRS, |_| {
            let mut memory = manager.task("query").reservation("sort");
            memory.acquire(REQUEST).unwrap();
            move |_| {
                let granted = black_box(&mut memory).acquire(black_box(REQUEST)).unwrap();
                assert_eq!(granted, REQUEST);
                black_box(&mut memory).shrink(granted);
            }
        })
    });
    times.sort();
    times[2].as_nanos() as f64 / PAIRS as f64
}

fn main() {
    if std::env::var_os("EBBPOOL_SPARK").is_none() {
        return println!("Set EBBPOOL_SPARK=1 to compare with Spark.");
    }
    let mut table = Table::new("spark");
    let rows = [(1, "1 thread", 15.0, 40.0), (2, "2 threads", 50.0, 200.0)];
    for ((threads, label, must, aim), spark) in rows.into_iter().zip(spark()) {
        let row = table.row(format!("`acquire` and release, {label}")).goal(must, aim);
        row.figures("ns", [("ebbpool", ebbpool(threads)), ("Spark", spark)]);
    }
    table.finish();
}
