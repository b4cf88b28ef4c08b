//! `cargo mutate [FILTER]`: checks that each model fails when the line that it guards is broken.
//!
//! The faults go into a copy of the workspace under `target/`. `FILTER` picks the mutations whose
//! `topic::model` contains it.

#[cfg(ebbpool_loom)]
fn main() {}

#[cfg(not(ebbpool_loom))]
fn main() -> anyhow::Result<()> {
    runner::run(&std::env::args().nth(1).unwrap_or_default())
}

#[cfg(not(ebbpool_loom))]
mod runner;
