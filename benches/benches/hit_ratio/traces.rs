//! Sequences of requests, from files or generated.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::Hash;
use std::io::{self, BufReader};
use std::path::Path;

use anyhow::{Context, ensure};
use fastrand::Rng;
use lzma_rust2::XzReader;

/// From the number of a request to its key: a family of keys, and a member of it.
pub(crate) type Pattern = fn(&mut Rng, u64) -> (u64, u64);

pub(crate) struct Trace {
    pub(crate) name: String,
    /// Each is below `distinct`.
    pub(crate) keys: Vec<usize>,
    pub(crate) distinct: usize,
}

impl Trace {
    fn new(name: &str, keys: impl IntoIterator<Item = impl Hash + Eq>) -> Self {
        let mut numbers = HashMap::new();
        let number = |key| {
            let next = numbers.len();
            *numbers.entry(key).or_insert(next)
        };
        let keys = keys.into_iter().map(number).collect();
        Self { name: name.into(), keys, distinct: numbers.len() }
    }

    pub(crate) fn generate(name: &str, requests: u64, pattern: Pattern) -> Self {
        let mut rng = Rng::with_seed(1);
        Self::new(name, (0..requests).map(|step| pattern(&mut rng, step)))
    }
}

pub(crate) fn read_folder(folder: &Path) -> anyhow::Result<Vec<Trace>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))?;
    let mut traces = Vec::new();
    for entry in entries {
        let path = entry?.path();
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(name) = file_name.trim_end_matches(".xz").strip_suffix(".txt") else { continue };
        let text = read_text(&path).with_context(|| format!("cannot read {path:?}"))?;
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let trace = Trace::new(name, lines.filter(|line| !line.is_empty()));
        ensure!(trace.distinct > 0, "{path:?} has no keys; write one key a line");
        traces.push(trace);
    }
    ensure!(!traces.is_empty(), "{folder:?} has no .txt or .txt.xz files");
    traces.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(traces)
}

fn read_text(path: &Path) -> io::Result<String> {
    if path.extension().is_some_and(|extension| extension == "xz") {
        io::read_to_string(XzReader::new(BufReader::new(File::open(path)?), true))
    } else {
        fs::read_to_string(path)
    }
}

/// A rank below `keys`, by the continuous form of Zipf's law with exponent 0.9.
pub(crate) fn zipf(rng: &mut Rng, keys: u64) -> u64 {
    let top = ((keys + 1) as f64).powf(0.1);
    (1.0 + rng.f64() * (top - 1.0)).powi(10) as u64 - 1
}

/// Patterns that favour frequency, recency and neither.
pub(crate) fn generated() -> Vec<Trace> {
    let patterns: [(&str, Pattern); 7] = [
        ("Zipf", |rng, _| (0, zipf(rng, 50_000))),
        ("Zipf with scans", |rng, step| match step / 5000 % 4 {
            3 => (1, step),
            _ => (0, zipf(rng, 50_000)),
        }),
        ("Zipf beside a loop", |rng, step| match step % 2 {
            0 => (1, step / 2 % 4000),
            _ => (0, zipf(rng, 20_000)),
        }),
        ("Zipf that moves", |rng, step| (step / 40_000, zipf(rng, 20_000))),
        ("Newest first", |rng, step| (0, 20_000 + step / 8 - zipf(rng, 20_000))),
        ("Loop", |_, step| (0, step % 10_000)),
        ("Index and rows", |rng, step| (step % 2, rng.u64(..[1000, 20_000][step as usize % 2]))),
    ];
    patterns.map(|(name, pattern)| Trace::generate(name, 200_000, pattern)).into()
}
