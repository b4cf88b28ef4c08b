//! What the plans in one budget know of each other, so that one can wait for the others.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ebbpool::process::ProcessUsage;
use ebbpool::{Pool, Task, TaskBuilder};
use futures::future::{Either, select};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep, timeout};

use crate::pool::{CROWD_PART, TaskPool};

/// Queries that are returning rows advance only as those are read, and the reader may be waiting
/// for us. So a wait ends when nothing has moved for this long, which it has to poll for.
const STALL: Duration = Duration::from_secs(2);
const STALL_POLL: Duration = Duration::from_millis(5);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const END_POLL: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(crate) struct Traffic {
    /// Relaxed: these name queries and show progress, and publish nothing.
    pub(crate) queries: AtomicU64,
    pub(crate) batches: AtomicU64,
    /// Each plan has a clone until its first row. Such a plan advances by itself.
    pub(crate) starting: Arc<()>,
    /// The same for the queries that are known to be large, and their queue.
    large: Arc<()>,
    next_large: Mutex<()>,
    /// Queries that run again take turns. Others do not wait for them.
    turn: Arc<Mutex<()>>,
}

impl Traffic {
    /// A task that has waited in the pool's queue for `minimum`, unless that would never come.
    pub(crate) async fn admit(
        &self,
        pool: &Pool,
        task: impl Fn() -> TaskBuilder,
        minimum: u64,
    ) -> Task {
        if minimum > 0 {
            let (admitted, stalled) = (task().admit(minimum), self.wait(pool, || false));
            if let Either::Left((Ok(task), _)) = select(pin!(admitted), pin!(stalled)).await {
                return task;
            }
        }
        task().build()
    }

    /// Waits until the process has `bytes` for each large query, this one included, or runs no other.
    /// Each has buffers that it does not report, which would leave too little for them all.
    pub(crate) async fn join_large(&self, pool: &Pool, bytes: u64) -> Arc<()> {
        let _first = self.next_large.lock().await;
        let has_room = || {
            let count = Arc::strong_count(&self.large) as u64;
            let room = |it: ProcessUsage| it.limit.saturating_sub(it.headroom + it.unreported);
            count == 1 || pool.process_usage().is_none_or(|process| room(process) / count >= bytes)
        };
        self.wait(pool, has_room).await;
        Arc::clone(&self.large)
    }

    /// Waits until no other query is running again, and the rest have given their memory back.
    pub(crate) async fn take_turn(&self, pool: &Pool) -> Option<OwnedMutexGuard<()>> {
        let turn = timeout(LONGEST_WAIT, Arc::clone(&self.turn).lock_owned()).await.ok();
        self.wait(pool, || pool.usage().execution <= pool.usage().budget / CROWD_PART).await;
        turn
    }

    async fn wait(&self, pool: &Pool, is_over: impl Fn() -> bool) {
        let start = Instant::now();
        let (mut last_seen, mut last_moved) = (None, start);
        while !is_over() && last_moved.elapsed() < STALL && start.elapsed() < LONGEST_WAIT {
            let seen = Some((pool.usage().execution, self.batches.load(Relaxed)));
            if seen != last_seen || Arc::strong_count(&self.starting) > 1 {
                (last_seen, last_moved) = (seen, Instant::now());
            }
            sleep(STALL_POLL).await;
        }
    }
}

/// Waits for the last of a failed attempt's operators, whose Tokio tasks end at their next poll.
/// What they hold without a reservation would otherwise count against the next attempt.
pub(crate) async fn wait_for_end(attempt: &Weak<TaskPool>) {
    let start = Instant::now();
    while attempt.strong_count() > 0 && start.elapsed() < STALL {
        sleep(END_POLL).await;
    }
}
