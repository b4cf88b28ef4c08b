//! Hit ratios of ebbpool's evictors, of other caches, and of the best that is possible.
//!
//! `cargo bench -p ebbpool-benches --bench hit_ratio [-- FOLDER]`
//!
//! Each `.txt` or `.txt.xz` file in the folder is a trace with one key a line. Cargo runs this in
//! `benches/`, so give an absolute path. Without a folder the traces are generated.

mod caches;
mod traces;

use std::path::Path;

use self::caches::CACHES;
use self::traces::Trace;

/// Capacities, as percentages of a trace's distinct keys.
const CAPACITIES: [usize; 3] = [5, 10, 25];

type Ratios = [f64; CACHES.len()];

fn ratios(trace: &Trace, percent: usize) -> Ratios {
    let capacity = (trace.distinct * percent / 100).max(1);
    CACHES.map(|(_, hits)| 100.0 * hits(trace, capacity) as f64 / trace.keys.len() as f64)
}

fn mean(rows: &[Ratios]) -> Ratios {
    std::array::from_fn(|cache| rows.iter().map(|row| row[cache]).sum::<f64>() / rows.len() as f64)
}

fn print_row(name: &str, ratios: Ratios) {
    println!("| {name} | {} |", ratios.map(|ratio| format!("{ratio:.1}")).join(" | "));
}

fn main() -> anyhow::Result<()> {
    let traces = match std::env::args().skip(1).find(|argument| argument != "--bench") {
        Some(folder) => traces::read_folder(Path::new(&folder))?,
        None => traces::generated(),
    };

    println!("Hit ratio in %: the mean at capacities of {CAPACITIES:?}% of the distinct keys.\n");
    println!("| Trace | {} |", CACHES.map(|(name, _)| name).join(" | "));
    println!("| --- |{}", " --: |".repeat(CACHES.len()));
    let mut by_trace = Vec::new();
    for trace in &traces {
        let by_capacity = CAPACITIES.map(|percent| ratios(trace, percent));
        print_row(&trace.name, mean(&by_capacity));
        by_trace.push(by_capacity);
    }
    for (index, percent) in CAPACITIES.into_iter().enumerate() {
        let rows: Vec<_> = by_trace.iter().map(|by_capacity| by_capacity[index]).collect();
        print_row(&format!("All at {percent}%"), mean(&rows));
    }
    print_row("**Mean**", mean(by_trace.as_flattened()));
    Ok(())
}
