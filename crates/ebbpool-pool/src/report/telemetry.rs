//! The `tracing` events and `metrics` series. Each is sent from a slow path with no lock held,
//! and compiles to nothing without its feature.

#![cfg_attr(
    not(all(feature = "tracing", feature = "metrics")),
    allow(unused_variables, reason = "each sink uses its own part of the arguments")
)]

use std::time::Duration;

use crate::ErrorKind;
use crate::pool::Shared;
use crate::task::TaskState;

macro_rules! event {
    ($level:ident, $pool:expr, $($fields:tt)*) => {
        #[cfg(feature = "tracing")]
        contain(|| tracing::$level!(target: "ebbpool", pool = $pool.name.as_str(), $($fields)*));
    };
}

pub(crate) fn waiting(task: &TaskState, bytes: u64) {
    event!(debug, task.pool, task = task.name.as_str(), bytes, "waiting for memory");
    publish_gauges(&task.pool);
}

pub(crate) fn waited(task: &TaskState, time: Duration) {
    event!(debug, task.pool, task = task.name.as_str(), waited = ?time, "wait ended");
    count(&task.pool, "ebbpool_waits_total", 1);
    count(&task.pool, "ebbpool_waited_microseconds_total", time.as_micros() as u64);
}

pub(crate) fn spilled(task: &TaskState, consumer: &str, bytes: u64) {
    event!(debug, task.pool, task = task.name.as_str(), consumer, bytes, "spilled");
    count(&task.pool, "ebbpool_spills_total", 1);
    count(&task.pool, "ebbpool_spilled_bytes_total", bytes);
    publish_gauges(&task.pool);
}

#[inline]
pub(crate) fn evicted(pool: &Shared, bytes: u64) {
    event!(trace, pool, bytes, "evicted");
    count(pool, "ebbpool_evicted_bytes_total", bytes);
}

pub(crate) fn refused(pool: &Shared, requester: &str, bytes: u64, kind: ErrorKind) {
    event!(debug, pool, requester, bytes, ?kind, "refused");
    count(pool, "ebbpool_refusals_total", 1);
}

pub(crate) fn resized(pool: &Shared, budget: u64) {
    event!(info, pool, budget, "resized");
    publish_gauges(pool);
}

pub(crate) fn publish_gauges(pool: &Shared) {
    #[cfg(feature = "metrics")]
    {
        let usage = pool.ledger.usage();
        for (name, bytes) in [
            ("ebbpool_budget_bytes", usage.budget),
            ("ebbpool_execution_bytes", usage.execution),
            ("ebbpool_storage_bytes", usage.storage),
            ("ebbpool_debt_bytes", usage.debt),
        ] {
            contain(|| metrics::gauge!(name, "pool" => pool.name.to_string()).set(bytes as f64));
        }
    }
}

#[inline]
fn count(pool: &Shared, name: &'static str, amount: u64) {
    #[cfg(feature = "metrics")]
    contain(|| metrics::counter!(name, "pool" => pool.name.to_string()).increment(amount));
}

/// A sink's panic goes no further: the caller may be a `Drop`, or be carrying a grant.
#[cfg(any(feature = "tracing", feature = "metrics"))]
fn contain(send: impl FnOnce()) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(send));
}
