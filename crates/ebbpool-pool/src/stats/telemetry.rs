//! The `tracing` events and `metrics` series. Each is sent from a slow path with no lock held,
//! and compiles to nothing without its feature.

#![cfg_attr(
    not(all(feature = "tracing", feature = "metrics")),
    allow(unused_variables, reason = "each sink uses its own part of the arguments")
)]

use std::fmt::Debug;
use std::time::Duration;

use super::{ProcessUsage, Usage};

/// A sink's panic goes no further: the caller may be a `Drop`, or be carrying a grant.
macro_rules! event {
    ($level:ident, $($fields:tt)*) => {
        #[cfg(feature = "tracing")]
        ebbpool_sync::contain(|| tracing::$level!(target: "ebbpool", $($fields)*));
    };
}

pub(crate) fn waiting(pool: &str, task: &str, bytes: u64) {
    event!(debug, pool, task, bytes, "waiting for memory");
}

pub(crate) fn waited(pool: &str, task: &str, time: Duration) {
    event!(debug, pool, task, waited = ?time, "wait ended");
    count(pool, "ebbpool_waits_total", 1);
    count(pool, "ebbpool_waited_microseconds_total", time.as_micros() as u64);
}

pub(crate) fn spilled(pool: &str, task: &str, consumer: &str, bytes: u64) {
    event!(debug, pool, task, consumer, bytes, "spilled");
    count(pool, "ebbpool_spills_total", 1);
    count(pool, "ebbpool_spilled_bytes_total", bytes);
}

#[inline]
pub(crate) fn evicted(pool: &str, bytes: u64) {
    event!(trace, pool, bytes, "evicted");
    count(pool, "ebbpool_evicted_bytes_total", bytes);
}

pub(crate) fn refused(pool: &str, requester: &str, bytes: u64, kind: impl Debug) {
    event!(debug, pool, requester, bytes, ?kind, "refused");
    count(pool, "ebbpool_refusals_total", 1);
}

pub(crate) fn resized(pool: &str, budget: u64) {
    event!(info, pool, budget, "resized");
}

pub(crate) fn stopped(pool: &str, task: &str, reason: impl Debug) {
    event!(warn, pool, task, ?reason, "stopped to keep the process within its limit");
    count(pool, "ebbpool_stopped_tasks_total", 1);
}

pub(crate) fn gauges(pool: &str, usage: Usage, process: Option<ProcessUsage>) {
    gauge(pool, "ebbpool_budget_bytes", usage.budget);
    gauge(pool, "ebbpool_execution_bytes", usage.execution);
    gauge(pool, "ebbpool_storage_bytes", usage.storage);
    gauge(pool, "ebbpool_debt_bytes", usage.debt);
    if let Some(process) = process {
        gauge(pool, "ebbpool_process_limit_bytes", process.limit);
        gauge(pool, "ebbpool_process_used_bytes", process.used);
        gauge(pool, "ebbpool_process_unreported_bytes", process.unreported);
    }
}

fn gauge(pool: &str, name: &'static str, bytes: u64) {
    #[cfg(feature = "metrics")]
    ebbpool_sync::contain(|| metrics::gauge!(name, "pool" => pool.to_owned()).set(bytes as f64));
}

#[inline]
fn count(pool: &str, name: &'static str, amount: u64) {
    #[cfg(feature = "metrics")]
    ebbpool_sync::contain(|| metrics::counter!(name, "pool" => pool.to_owned()).increment(amount));
}
