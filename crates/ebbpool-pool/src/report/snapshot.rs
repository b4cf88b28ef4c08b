use std::sync::Arc;

use super::telemetry;
use crate::pool::Shared;
use crate::task::TaskState;
use crate::{Activity, Evictions, Mode, Pool, Usage};

/// A pool with its tasks, reservations and caches. It displays as a table. Sizes are in bytes.
///
/// A reservation's peak is exact. The peak of a task or pool with several busy reservations may
/// include idle credit that they held in reserve, usually under 16 MiB each.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The pool's name.
    pub name: String,
    /// Where its memory is allocated.
    pub mode: Mode,
    /// Its policy, as `Debug` shows it.
    pub policy: String,
    /// Its current figures.
    pub usage: Usage,
    /// The most that tasks have held.
    pub peak_execution: u64,
    /// The most that caches have held.
    pub peak_storage: u64,
    /// The total over all its tasks, past and present.
    pub activity: Activity,
    /// The total over all its caches, past and present.
    pub evictions: Evictions,
    /// The living tasks, oldest first.
    pub tasks: Vec<TaskSnapshot>,
    /// The living caches, oldest first.
    pub caches: Vec<CacheSnapshot>,
}

/// One task in a [`Snapshot`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TaskSnapshot {
    /// The task's name.
    pub name: String,
    /// What its reservations hold.
    pub bytes: u64,
    /// The most that they have held.
    pub peak: u64,
    /// Its hard limit, if it has one.
    pub limit: Option<u64>,
    /// Its weight.
    pub weight: u64,
    /// How many of its requests are spilling others or waiting now.
    pub waiting: u32,
    /// The total over all its reservations, past and present.
    pub activity: Activity,
    /// Its living reservations.
    pub consumers: Vec<ConsumerSnapshot>,
}

/// One reservation in a [`Snapshot`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ConsumerSnapshot {
    /// The reservation's name.
    pub name: String,
    /// What it holds.
    pub bytes: u64,
    /// The most that it has held.
    pub peak: u64,
    /// What has happened to it.
    pub activity: Activity,
}

/// One cache in a [`Snapshot`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct CacheSnapshot {
    /// The cache's name.
    pub name: String,
    /// What it is charged.
    pub bytes: u64,
    /// The most that it has been charged.
    pub peak: u64,
    /// What the pool has taken from it.
    pub evictions: Evictions,
}

impl Snapshot {
    pub(crate) fn take(pool: &Pool) -> Self {
        let usage = pool.usage();
        let pool = &pool.0;
        telemetry::publish_gauges(pool);
        let roll = pool.accounts.roll();
        let mut evictions = roll.past_evictions;
        let caches: Vec<_> = (roll.members.iter())
            .map(|(cache, _)| CacheSnapshot {
                name: cache.name.to_string(),
                bytes: cache.held(),
                peak: cache.counts.peak.get(),
                evictions: cache.counts.evictions.get(),
            })
            .inspect(|cache| evictions += cache.evictions)
            .collect();
        Self {
            name: pool.name.to_string(),
            mode: pool.mode,
            policy: format!("{:?}", pool.policy),
            usage,
            peak_execution: pool.peak_execution.get(),
            peak_storage: pool.peak_storage.get(),
            activity: pool.tally.get(),
            evictions,
            tasks: pool.live_tasks().iter().map(|task| TaskSnapshot::take(task)).collect(),
            caches,
        }
    }
}

impl TaskSnapshot {
    fn take(task: &TaskState) -> Self {
        let consumers = task.meters.map(|meter| ConsumerSnapshot {
            name: meter.name.to_string(),
            bytes: meter.size(),
            peak: meter.peak(),
            activity: meter.tally.get(),
        });
        let bytes = consumers.iter().map(|consumer| consumer.bytes).fold(0, u64::saturating_add);
        Self {
            name: task.name.to_string(),
            bytes,
            peak: task.peak.get().max(bytes),
            limit: Some(task.limit).filter(|&limit| limit < u64::MAX),
            weight: task.weight,
            waiting: task.waiters.load(std::sync::atomic::Ordering::Relaxed),
            activity: task.tally.get(),
            consumers,
        }
    }
}

impl Shared {
    /// The tasks, oldest first. They are collected before any can be dropped, since the last
    /// owner of a task writes to the registry.
    pub(super) fn live_tasks(&self) -> Vec<Arc<TaskState>> {
        let mut tasks: Vec<_> = self.tasks.iter().filter_map(|entry| entry.upgrade()).collect();
        tasks.sort_by_cached_key(|task| task.id);
        tasks
    }
}
