use std::fmt;
use std::sync::{Arc, OnceLock};

use compact_str::CompactString;

use super::ErrorKind;
use crate::stats::{ByteSize, Holder, ProcessUsage, Usage};

/// What a refusal looks up only when it is read.
pub(crate) trait PoolReport: Send + Sync {
    fn name(&self) -> &str;

    fn top_holders(&self) -> Arc<[Holder]>;

    /// The policy as `Debug` shows it, if it has ever panicked.
    fn failed_policy(&self) -> Option<String>;
}

/// The figures behind a refused request.
pub(crate) struct Refusal {
    pub(crate) pool: Arc<dyn PoolReport>,
    /// The name of the task or cache that asked.
    pub(crate) name: CompactString,
    pub(crate) requester: Requester,
    pub(crate) bytes: u64,
    /// What the request could have had without evicting.
    pub(crate) available: u64,
    /// The most that its side of the pool can hold.
    pub(crate) region: u64,
    pub(crate) usage: Usage,
    pub(crate) process: Option<ProcessUsage>,
    pub(crate) holders: OnceLock<Arc<[Holder]>>,
    /// Whether they were looked up as the request was refused, rather than when they were first read.
    pub(crate) records_holders: bool,
}

pub(crate) enum Requester {
    Task {
        /// `None` for an admission.
        consumer: Option<CompactString>,
        held: u64,
        below_cap: u64,
        limit: u64,
        /// The consumers that were asked to spill and have not.
        awaited: Vec<CompactString>,
    },
    Cache,
}

impl Refusal {
    pub(super) fn holders(&self) -> &[Holder] {
        self.holders.get_or_init(|| self.pool.top_holders())
    }

    pub(super) fn describe(&self, kind: ErrorKind, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (requester, bytes) = (&self.name, ByteSize(self.bytes));
        match &self.requester {
            Requester::Task { consumer: Some(consumer), .. } => {
                write!(f, "{consumer:?} of task {requester:?} asked for {bytes}")?;
            }
            Requester::Task { .. } => write!(f, "task {requester:?} asked to start with {bytes}")?,
            Requester::Cache => write!(f, "cache {requester:?} asked for {bytes}")?,
        }
        let (reason, remedy) = self.explain(kind);
        let Usage { budget, execution, storage, debt, .. } = self.usage;
        let [budget, execution, storage] = [budget, execution, storage].map(ByteSize);
        write!(f, ", but {reason}. Of the {} pool's {budget}, ", self.pool.name())?;
        write!(f, "tasks hold {execution} and caches {storage}")?;
        if debt > 0 {
            write!(f, ", which is {} of debt", ByteSize(debt))?;
        }
        if let Some(process) = self.process.filter(|it| it.used > it.limit / 2) {
            let [limit, unreported] = [process.limit, process.unreported].map(ByteSize);
            write!(f, ". Of the process's limit of {limit}, unreported memory takes {unreported}")?;
        }
        let when = if self.records_holders { "" } else { " later, when this error was first read" };
        list(f, &format!(". Largest holders{when}: "), self.holders().iter())?;
        if let Requester::Task { awaited, .. } = &self.requester {
            let awaited = awaited.iter().map(|name| format!("{name:?}"));
            list(f, ". Asked to spill, with no answer: ", awaited)?;
        }
        if let Some(policy) = self.pool.failed_policy() {
            write!(f, ". The policy {policy} has panicked, and grants nothing then")?;
        }
        write!(f, ". {remedy}")
    }

    /// The bound that the request met, and the remedy.
    fn explain(&self, kind: ErrorKind) -> (String, &'static str) {
        let [available, region] = [self.available, self.region].map(ByteSize);
        let Requester::Task { held, below_cap, limit, .. } = self.requester else {
            return if kind == ErrorKind::OverBudget {
                let reason = format!("caches can hold only {region}");
                (reason, "Use smaller blocks, or raise the budget")
            } else {
                let reason = format!("only {available} was free, and too little could be evicted");
                (reason, "Do without the block, drop handles to others, or raise the budget")
            };
        };
        let [held, below_cap, limit] = [held, below_cap, limit].map(ByteSize);
        match kind {
            ErrorKind::OverBudget => {
                (format!("tasks can hold only {region}"), "Split the request, or raise the budget")
            }
            ErrorKind::OverLimit => (
                format!("the task holds {held} and its limit is {limit}"),
                "Spill, or raise the task's limit",
            ),
            ErrorKind::OverCap => (
                format!("the task holds {held} and its cap allows only {below_cap} more"),
                "Spill, run fewer tasks at once, or raise the budget",
            ),
            ErrorKind::Timeout => (
                format!("its deadline passed with only {available} available"),
                "Make the holders spillable, allow more time, or raise the budget",
            ),
            ErrorKind::Deadlock => (
                format!(
                    "only {available} was available and the holders of the rest were waiting too"
                ),
                "Release this task's memory and run it again, or raise the budget",
            ),
            ErrorKind::Cancelled => {
                ("the task has been cancelled".into(), "Drop its reservations to free their memory")
            }
            ErrorKind::SpillRequested => {
                ("nobody else is left to spill".into(), "Spill this operator, and ask again")
            }
            _ => (
                format!("only {available} was available to it"),
                "Spill, use a call that waits, or raise the budget",
            ),
        }
    }
}

/// Writes `items` after `lead`, or nothing if there are none.
fn list(
    f: &mut fmt::Formatter<'_>,
    lead: &str,
    items: impl Iterator<Item: fmt::Display>,
) -> fmt::Result {
    items
        .enumerate()
        .try_for_each(|(i, item)| write!(f, "{}{item}", if i == 0 { lead } else { ", " }))
}
