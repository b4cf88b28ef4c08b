//! What the plans in one budget know of each other.

use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ebbpool::{Pool, Task};
use tokio::time::{Instant, sleep, timeout};

use crate::pool::{CROWD_PART, TaskPool};

/// The budget is booked in this many parts, so that it can be resized.
const PLACES: u64 = 1024;
/// Should admitted plans be waiting for this one, it must not wait for them for ever.
const ADMISSION_LIMIT: Duration = Duration::from_secs(300);
/// How a rerun waits for the queries that are already returning rows.
const DRAIN_POLL: Duration = Duration::from_millis(5);
const DRAIN_STALL: Duration = Duration::from_secs(2);
const DRAIN_LIMIT: Duration = Duration::from_secs(60);
const END_POLL: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(crate) struct Traffic {
    /// A pool of bookings, not of bytes. Admission to the budget itself would evict cached blocks
    /// for a minimum that most queries never reach, and for the whole budget before each rerun.
    places: Pool,
    /// Relaxed: these name queries and show progress, and publish nothing.
    pub(crate) queries: AtomicU64,
    pub(crate) batches: AtomicU64,
}

impl Traffic {
    pub(crate) fn new() -> Self {
        let places = Pool::builder(PLACES).name("admission").deadline(Duration::MAX).build();
        let places = places.expect("so small a budget is valid");
        Self { places, queries: AtomicU64::new(0), batches: AtomicU64::new(0) }
    }

    pub(crate) async fn book(&self, bytes: u64, budget: u64) -> Option<Task> {
        if bytes == 0 {
            return None;
        }
        let places = (u128::from(bytes) * u128::from(PLACES)).div_ceil(budget.into()) as u64;
        let booking = self.places.task_builder("plan").admit(places);
        timeout(ADMISSION_LIMIT, booking).await.ok()?.ok()
    }

    /// Waits for the queries that are returning rows to give their memory back.
    ///
    /// They advance only as their rows are read, and the reader may be waiting for us. So this
    /// gives up when nothing moves, which it has to poll for.
    pub(crate) async fn drain(&self, pool: &Pool) {
        let start = Instant::now();
        let (mut last_seen, mut last_moved) = (None, start);
        while last_moved.elapsed() < DRAIN_STALL && start.elapsed() < DRAIN_LIMIT {
            let usage = pool.usage();
            if usage.execution <= usage.budget / CROWD_PART {
                return;
            }
            let seen = Some((usage.execution, self.batches.load(Relaxed)));
            if seen != last_seen {
                (last_seen, last_moved) = (seen, Instant::now());
            }
            sleep(DRAIN_POLL).await;
        }
    }
}

/// Waits for the last of a failed attempt's operators, whose Tokio tasks end at their next poll.
/// What they hold without a reservation would otherwise count against the next attempt.
pub(crate) async fn wait_for_end(attempt: &Weak<TaskPool>) {
    let start = Instant::now();
    while attempt.strong_count() > 0 && start.elapsed() < DRAIN_STALL {
        sleep(END_POLL).await;
    }
}
