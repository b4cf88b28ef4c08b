//! The tables, and the answers that are not published. Both take far more memory than the queries may,
//! so another process makes them, once.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::answer::Answer;
use crate::data;
use crate::options::Options;
use crate::queries::Query;
use crate::rig::Rig;

/// Runs this program again with `--prepare`, if anything is missing.
pub(crate) fn ensure_prepared(options: &Options, folder: &Path, queries: &[Query]) -> Result<()> {
    if data::is_complete(folder) && unanswered(options, folder, queries).next().is_none() {
        return Ok(());
    }
    let mut command = Command::new(std::env::current_exe()?);
    let status = command.arg("--prepare").args(std::env::args_os().skip(1)).status()?;
    ensure!(status.success(), "preparing the tables and answers has failed ({status})");
    Ok(())
}

pub(crate) async fn prepare(options: &Options, folder: &Path, queries: &[Query]) -> Result<()> {
    data::generate(folder, options.scale)?;
    let rig = Rig::unbounded(options, folder).await?;
    for query in unanswered(options, folder, queries) {
        let trial = rig.run(query).await;
        trial.run.error.map_or(Ok(()), Err).context("the unbounded run failed")?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&trial.answer.to_json()?)?;
        file.persist(answer_path(folder, query))?;
    }
    Ok(())
}

/// What stock DataFusion has answered with no limit.
pub(crate) fn unbounded_answer(folder: &Path, query: Query) -> Result<Answer> {
    let path = answer_path(folder, query);
    let answer = fs::read(&path).map_err(Into::into).and_then(|json| Answer::from_json(&json));
    answer.with_context(|| format!("cannot read {}; delete it", path.display()))
}

fn unanswered(options: &Options, folder: &Path, queries: &[Query]) -> impl Iterator<Item = Query> {
    let unpublished =
        queries.iter().filter(|query| query.published_answer(options.scale).is_none());
    unpublished.copied().filter(move |&query| !answer_path(folder, query).exists())
}

/// Another version may hash rows differently.
fn answer_path(folder: &Path, query: Query) -> PathBuf {
    folder.join(format!("{}-{}.answer", query.name(), datafusion::DATAFUSION_VERSION))
}
