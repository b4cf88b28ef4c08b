use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use compact_str::CompactString;
use ebbpool_policy::Offer;

use crate::accounting::Meter;
use crate::pool::Shared;
use crate::task::TaskState;
use crate::{ByteSize, ErrorKind, Holder, Usage};

/// With more tasks than this, a survey would cost far more than the refusal.
const QUICK_SURVEY_TASKS: usize = 256;

/// The figures behind a refused request.
pub(crate) struct Refusal {
    pub(super) pool: Arc<Shared>,
    /// The task or cache that asked.
    pub(super) requester: CompactString,
    pub(super) bytes: u64,
    side: Party,
    /// What the request could have had without evicting.
    available: u64,
    usage: Usage,
    /// The consumers that were asked to spill and have not.
    pub(crate) awaited: Vec<CompactString>,
    holders: OnceLock<Arc<[Holder]>>,
}

enum Party {
    Task { consumer: Option<CompactString>, held: u64, below_cap: u64, limit: u64 },
    Cache,
}

impl Refusal {
    pub(crate) fn of_task(
        task: &TaskState,
        meter: Option<&Meter>,
        bytes: u64,
        offer: &Offer,
    ) -> Self {
        let side = Party::Task {
            consumer: meter.map(|meter| meter.name.clone()),
            held: task.holding.load().bytes(),
            below_cap: offer.within_cap(u64::MAX),
            limit: task.limit,
        };
        let available = offer.free.min(offer.below_limit);
        Self { side, ..Self::of_cache(&task.pool, task.name.clone(), bytes, available) }
    }

    pub(crate) fn of_cache(
        pool: &Arc<Shared>,
        name: CompactString,
        bytes: u64,
        available: i128,
    ) -> Self {
        Self {
            pool: pool.clone(),
            requester: name,
            bytes,
            side: Party::Cache,
            available: available.try_into().unwrap_or(0),
            usage: pool.ledger.usage(),
            awaited: Vec::new(),
            holders: OnceLock::new(),
        }
    }

    pub(super) fn is_quick_to_survey(&self) -> bool {
        self.pool.tasks.len() <= QUICK_SURVEY_TASKS
    }

    pub(super) fn holders(&self) -> &[Holder] {
        self.holders.get_or_init(|| self.pool.largest_holders())
    }

    pub(super) fn describe(&self, kind: ErrorKind, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (requester, bytes) = (&self.requester, ByteSize(self.bytes));
        match &self.side {
            Party::Task { consumer: Some(consumer), .. } => {
                write!(f, "{consumer:?} of task {requester:?} asked for {bytes}")?;
            }
            Party::Task { .. } => write!(f, "task {requester:?} asked to start with {bytes}")?,
            Party::Cache => write!(f, "cache {requester:?} asked for {bytes}")?,
        }
        let (reason, remedy) = self.explain(kind);
        let Usage { budget, execution, storage, debt, .. } = self.usage;
        let [budget, execution, storage] = [budget, execution, storage].map(ByteSize);
        write!(f, ", but {reason}. Of the {} pool's {budget}, ", self.pool.name)?;
        write!(f, "tasks hold {execution} and caches {storage}")?;
        if debt > 0 {
            write!(f, ", which is {} of debt", ByteSize(debt))?;
        }
        list(f, ". Largest holders: ", self.holders().iter())?;
        let awaited = self.awaited.iter().map(|name| format!("{name:?}"));
        list(f, ". Asked to spill, with no answer: ", awaited)?;
        if self.pool.policy_panicked.load(Relaxed) {
            write!(f, ". The policy {:?} has panicked, and grants nothing then", self.pool.policy)?;
        }
        write!(f, ". {remedy}")
    }

    /// The bound that the request met, and the remedy.
    fn explain(&self, kind: ErrorKind) -> (String, &'static str) {
        let available = ByteSize(self.available);
        let layout = self.pool.ledger.layout();
        let Party::Task { held, below_cap, limit, .. } = self.side else {
            return if kind == ErrorKind::OverBudget {
                let reason = format!("caches can hold only {}", ByteSize(layout.storage));
                (reason, "Use smaller blocks, or raise the budget")
            } else {
                let reason = format!("only {available} was free, and too little could be evicted");
                (reason, "Do without the block, drop handles to others, or raise the budget")
            };
        };
        let [held, below_cap, limit] = [held, below_cap, limit].map(ByteSize);
        match kind {
            ErrorKind::OverBudget => (
                format!("tasks can hold only {}", ByteSize(layout.execution)),
                "Split the request, or raise the budget",
            ),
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
                format!("only {available} was available and every holder was waiting too"),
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
