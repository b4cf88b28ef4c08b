use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Result, ensure};
use ebbpool_loom_tests::{Mutation, workspace};
use walkdir::WalkDir;

pub(crate) fn run(filter: &str) -> Result<()> {
    let name = |mutation: &Mutation| format!("{}::{}", mutation.topic, mutation.model);
    let mut mutations = Mutation::all()?;
    mutations.retain(|mutation| name(mutation).contains(filter));
    ensure!(!mutations.is_empty(), "no model matches {filter:?}");

    let copy = workspace().join("target/mutate");
    copy_sources(&copy)?;
    for mutation in &mutations {
        let output = check(&copy, mutation)?;
        let passed = String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed");
        ensure!(passed, "{} does not pass unbroken; run `cargo loom`", name(mutation));
    }

    let mut missed = 0;
    for mutation in &mutations {
        let file = copy.join(&mutation.file);
        fs::write(&file, mutation.faulty_text()?)?;
        let output = check(&copy, mutation)?;
        fs::write(&file, fs::read(workspace().join(&mutation.file))?)?;

        let ran = String::from_utf8_lossy(&output.stdout).contains("running 1 test");
        ensure!(ran, "a mutation does not build:\n{}", String::from_utf8_lossy(&output.stderr));
        missed += usize::from(output.status.success());
        let verdict = if output.status.success() { "MISSED" } else { "caught" };
        let line = mutation.find.trim().lines().next().unwrap_or_default();
        println!("{verdict}  {}: {line}", name(mutation));
    }
    ensure!(missed == 0, "{missed} of {} faults went unnoticed", mutations.len());
    println!("All {} faults were caught.", mutations.len());
    Ok(())
}

/// Runs the mutation's model on whatever is in `copy`.
fn check(copy: &Path, mutation: &Mutation) -> Result<Output> {
    let arguments = ["--test", &mutation.topic, "--", "--exact", &mutation.model];
    // The copy lies inside the workspace, so it has the same aliases.
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(copy).arg("loom").args(arguments).env("RUST_BACKTRACE", "0");
    Ok(cargo.output()?)
}

/// Writes only the files that differ, so that a second run rebuilds little, and removes those that
/// are gone.
fn copy_sources(copy: &Path) -> Result<()> {
    for root in ["Cargo.lock", "Cargo.toml", "README.md", "benches", "crates", "loom-tests"] {
        for entry in WalkDir::new(copy.join(root)).into_iter().flatten() {
            let source = workspace().join(entry.path().strip_prefix(copy)?);
            if entry.file_type().is_file() && !source.exists() {
                fs::remove_file(entry.path())?;
            }
        }
        for entry in WalkDir::new(workspace().join(root)) {
            let entry = entry?;
            let target = copy.join(entry.path().strip_prefix(workspace())?);
            if entry.file_type().is_file() {
                let bytes = fs::read(entry.path())?;
                if fs::read(&target).ok().as_ref() != Some(&bytes) {
                    fs::create_dir_all(target.parent().unwrap_or(copy))?;
                    fs::write(target, bytes)?;
                }
            }
        }
    }
    Ok(())
}
