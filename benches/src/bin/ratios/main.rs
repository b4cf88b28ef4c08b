//! `cargo ratios`: runs every benchmark, prints the headline rows, and plots them.
//!
//! `cargo ratios --saved` runs nothing, and shows the latest results of each benchmark.

mod plot;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use ebbpool_benches::{Outcome, markdown, results_folder};

/// The benchmarks that set ebbpool beside a peer, in the order of the table.
const TOPICS: [&str; 6] = ["reserve", "spark", "adapter", "cache", "disk", "command"];

fn main() -> Result<()> {
    let folder = results_folder();
    let saved = |topic| folder.join(format!("{topic}.json"));
    match std::env::args().nth(1).as_deref() {
        Some("--saved") => {}
        Some(other) => bail!("unknown argument {other:?}; the only one is --saved"),
        None => {
            TOPICS.iter().for_each(|topic| _ = fs::remove_file(saved(topic)));
            let bench = ["bench", "--package", "ebbpool-benches", "--all-features"];
            ensure!(
                Command::new(env!("CARGO")).args(bench).status()?.success(),
                "a benchmark failed"
            );
        }
    }

    let mut rows: Vec<Outcome> = Vec::new();
    for path in TOPICS.iter().map(saved).filter(|path| path.exists()) {
        let outcomes: Vec<Outcome> = serde_json::from_slice(&fs::read(path)?)?;
        rows.extend(outcomes.into_iter().filter(|outcome| outcome.is_headline));
    }
    ensure!(!rows.is_empty(), "no results are saved; run `cargo ratios` first");
    println!("\n{}", markdown(&rows));

    let picture = folder.canonicalize()?.join("ratios.svg");
    plot::draw(&rows, &picture).context("cannot draw the plot")?;
    println!("The plot is in {}", picture.display());
    Ok(())
}
