//! Choosing the task that fails so that the process lives.

use std::time::{Duration, Instant};

use super::pools::Pools;
use crate::attribution::{Attribution, TaskKey};
use crate::limit::Limit;

/// A task that has been stopped has this long to let go before another is.
const GRACE: Duration = Duration::from_secs(1);

/// The task that was stopped last.
#[derive(Default)]
pub(super) struct Stopping(Option<(TaskKey, Instant)>);

impl Stopping {
    pub(super) fn stop(&mut self, task: TaskKey, pools: &Pools) {
        pools.stop(task);
        self.0 = Some((task, Instant::now()));
    }

    pub(super) fn is_unwinding(&self, pools: &Pools) -> bool {
        self.0.is_some_and(|(task, since)| since.elapsed() < GRACE && pools.held(task).is_some())
    }
}

/// The task to stop, given that caches have yielded what they can.
///
/// It is the likeliest to hold unreported memory, if the process is close to its limit or if tasks
/// have left each other no budget to work in. If no task has much, it is the one that holds the most.
/// A task so small that its end would not help is never stopped.
pub(super) fn victim(
    (limit, used, unreported): (Limit, u64, u64),
    is_spilling: bool,
    attribution: &Attribution,
    pools: &Pools,
) -> Option<TaskKey> {
    let helps = limit.headroom / 2;
    let suspect = attribution.suspect().filter(|suspect| suspect.blame >= helps);
    if used <= limit.stop_level() {
        let leaves_no_budget = unreported + limit.least_budget() > limit.target();
        return suspect
            .filter(|it| leaves_no_budget && it.blame_of_all >= limit.bytes / 4)
            .map(|it| it.task);
    }
    if suspect.is_some() || is_spilling {
        return suspect.map(|suspect| suspect.task);
    }
    let running = pools.tasks().filter(|&task| attribution.overrun(task).is_none());
    let (held, task) = running.filter_map(|task| Some((pools.held(task)?, task))).max()?;
    (held >= helps.max(unreported / 4)).then_some(task)
}
