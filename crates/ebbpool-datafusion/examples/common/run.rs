use std::io::{Write, stdout};
use std::sync::Arc;

use anyhow::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_plan::ExecutionPlan;
use serde_json::{Value, json};

/// What became of one query.
#[derive(Debug, Default)]
pub(crate) struct Run {
    pub(crate) error: Option<anyhow::Error>,
    pub(crate) seconds: f64,
    pub(crate) spilled: usize,
    pub(crate) attempts: usize,
}

impl Run {
    pub(super) fn add_metrics(&mut self, plans: &[Arc<dyn ExecutionPlan>]) {
        let mut attempts = 1;
        for plan in plans {
            let _ = plan.apply(|operator| {
                let metrics = operator.metrics().unwrap_or_default();
                self.spilled += metrics.spilled_bytes().unwrap_or(0);
                attempts =
                    attempts.max(metrics.sum_by_name("attempts").map_or(0, |n| n.as_usize()));
                Ok(TreeNodeRecursion::Continue)
            });
        }
        self.attempts += attempts;
    }

    /// Prints one line, with the bytes `fetched` from a store if those were counted.
    pub(crate) fn print(&self, query: &str, fetched: Option<u64>, json: bool) -> Result<()> {
        let Self { seconds, spilled, attempts, .. } = self;
        let error = self.error.as_ref().map(message);
        if json {
            let mut line = json!({
                "query": query, "ok": error.is_none(), "error": error,
                "seconds": seconds, "attempts": attempts, "spilled": spilled,
            });
            if let Some(fetched) = fetched {
                line["fetched"] = Value::from(fetched);
            }
            return Ok(writeln!(stdout(), "{line}")?);
        }
        let verdict = if error.is_none() { "ok" } else { "FAILED" };
        let fetched =
            fetched.map_or_else(String::new, |bytes| format!(" {:>5} MiB fetched", bytes >> 20));
        writeln!(
            stdout(),
            "{query:<4} {verdict:<7}{seconds:>7.2} s {:>6} MiB spilled{fetched}  attempts: {attempts}",
            spilled >> 20,
        )?;
        error.iter().for_each(|error| eprintln!("{query}: {error}"));
        Ok(())
    }
}

/// The error and its causes, but for those that DataFusion's message has in it already.
fn message(error: &anyhow::Error) -> String {
    error.chain().skip(1).map(ToString::to_string).fold(error.to_string(), |message, cause| {
        if message.contains(&cause) { message } else { format!("{message}: {cause}") }
    })
}
