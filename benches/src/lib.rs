//! The harness of ebbpool's benchmarks: contenders side by side, and a table of their ratios.
//!
//! A contender is a closure that performs a given number of operations and returns how long they
//! took. Criterion times each one, and the figures are its medians.
//!
//! ```no_run
//! use std::hint::black_box;
//!
//! use ebbpool_benches::{Table, on_threads};
//!
//! let mut table = Table::new("arithmetic");
//! table
//!     .row("halving, 2 threads")
//!     .contender("shift", |ops| on_threads(2, ops, |_| |i| _ = black_box(i) >> black_box(1)))
//!     .contender("divide", |ops| on_threads(2, ops, |_| |i| _ = black_box(i) / black_box(2)))
//!     .time();
//! table.row("size").figures("B", [("u32", 4.0), ("u64", 8.0)]);
//! table.finish();
//! ```
//!
//! `cargo bench -p ebbpool-benches --bench TOPIC -- REGEX` runs the rows whose names match.

#![forbid(unsafe_code)]

mod estimates;
mod result;
mod table;
mod threads;

pub use result::{Figure, Outcome, markdown, results_folder};
pub use table::{Row, Table};
pub use threads::{on_threads, pin_to_core, thread_counts, timed};
