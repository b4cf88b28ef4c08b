//! Reading back what criterion has measured.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::Value;

use crate::results_folder;

/// Where criterion keeps the samples and the history of a benchmark.
pub(crate) fn folder(topic: &str) -> PathBuf {
    results_folder().join("criterion").join(topic)
}

/// The median nanoseconds of each contender in `group` that has been timed `since` then.
pub(crate) fn medians(topic: &str, group: &str, since: SystemTime) -> HashMap<String, f64> {
    let median = |contender: PathBuf| {
        let read = |name| {
            let path = contender.join("new").join(name);
            let is_new = path.metadata().ok()?.modified().ok()? >= since;
            is_new.then(|| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok())?
        };
        let id = read("benchmark.json").filter(|id| id["group_id"] == group)?;
        let median = read("estimates.json")?["median"]["point_estimate"].as_f64()?;
        Some((id["function_id"].as_str()?.to_owned(), median))
    };
    children(&folder(topic)).flat_map(|group| children(&group)).filter_map(median).collect()
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
