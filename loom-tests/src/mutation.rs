//! The faults that the models have to notice, as `mutations/` lists them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

/// One edit to the shipped code, and the model that it makes fail.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mutation {
    /// The file in `tests/` that has the model, which is named as the list is.
    #[serde(skip)]
    pub topic: String,
    /// The name of the model.
    pub model: String,
    /// The file to edit, from the root of the workspace.
    pub file: PathBuf,
    /// Text that occurs in it once.
    pub find: String,
    replace: String,
}

#[derive(Deserialize)]
struct List {
    mutation: Vec<Mutation>,
}

/// The root of the workspace.
pub fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

impl Mutation {
    /// Every mutation, by topic.
    ///
    /// # Errors
    ///
    /// If a list cannot be read.
    pub fn all() -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (topic, text) in files("mutations")? {
            let list: List = basic_toml::from_str(&text).with_context(|| topic.clone())?;
            all.extend(list.mutation.into_iter().map(|one| Self { topic: topic.clone(), ..one }));
        }
        Ok(all)
    }

    /// The text of the file with the fault in it.
    ///
    /// # Errors
    ///
    /// If the file no longer has the text to replace, or has it twice.
    pub fn faulty_text(&self) -> Result<String> {
        let text = fs::read_to_string(workspace().join(&self.file))?;
        let count = text.matches(&self.find).count();
        ensure!(count == 1, "{:?} has {:?} {count} times, not once", self.file, self.find);
        Ok(text.replace(&self.find, &self.replace))
    }
}

/// The stem and the text of each file in one of this package's folders.
fn files(folder: &str) -> Result<Vec<(String, String)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(workspace().join("loom-tests").join(folder))? {
        let path = entry?.path();
        if let Some(stem) = path.file_stem().filter(|_| path.is_file()) {
            files.push((stem.to_string_lossy().into(), fs::read_to_string(&path)?));
        }
    }
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_model_has_a_mutation_and_every_mutation_still_applies() {
        let mut models = BTreeSet::new();
        for (topic, text) in files("tests").unwrap() {
            let names = text.split("#[test]\nfn ").skip(1).filter_map(|rest| rest.split_once('('));
            models.extend(names.map(|(name, _)| (topic.clone(), name.to_owned())));
        }
        let mutations = Mutation::all().unwrap();
        mutations.iter().for_each(|mutation| drop(mutation.faulty_text().unwrap()));
        assert_eq!(models, mutations.into_iter().map(|m| (m.topic, m.model)).collect());
    }
}
