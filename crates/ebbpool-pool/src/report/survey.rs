//! Finding out who holds the most.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use compact_str::CompactString;

use crate::ByteSize;
use crate::pool::Shared;

/// How many holders a refusal names.
const HOLDERS: usize = 5;
/// A survey of more reservations and caches than this is kept for a while. Otherwise a crowd of
/// waiters that fail together would each survey all the others.
const LARGE: usize = 1024;
const KEPT_FOR: Duration = Duration::from_millis(100);

/// A reservation or a cache that holds memory.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The task of a reservation; `None` for a cache.
    pub task: Option<String>,
    /// The name of the reservation or cache.
    pub name: String,
    /// What it holds.
    pub bytes: u64,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.task {
            Some(task) => write!(f, "{:?} of task {task:?} ({})", self.name, ByteSize(self.bytes)),
            None => write!(f, "cache {:?} ({})", self.name, ByteSize(self.bytes)),
        }
    }
}

/// The result of a large survey.
#[derive(Clone)]
pub(crate) struct Survey {
    ended: Instant,
    holders: Arc<[Holder]>,
}

impl Shared {
    pub(super) fn largest_holders(&self) -> Arc<[Holder]> {
        let last = self.last_survey.lock().clone();
        if let Some(recent) = last.filter(|last| last.ended.elapsed() < KEPT_FOR) {
            return recent.holders;
        }
        let mut all = Vec::new();
        for task in self.live_tasks() {
            all.extend(
                task.meters
                    .map(|meter| (meter.size(), Some(task.name.clone()), meter.name.clone())),
            );
        }
        let caches = self.accounts.roll().members;
        all.extend(caches.iter().map(|(cache, _)| (cache.held(), None, cache.name.clone())));
        let is_large = all.len() > LARGE;
        all.retain(|&(bytes, ..)| bytes > 0);
        all.sort_by_key(|&(bytes, ..)| Reverse(bytes));
        let holder = |(bytes, task, name): (u64, Option<CompactString>, CompactString)| Holder {
            task: task.map(String::from),
            name: name.into(),
            bytes,
        };
        let holders: Arc<[Holder]> = all.into_iter().take(HOLDERS).map(holder).collect();
        if is_large {
            *self.last_survey.lock() =
                Some(Survey { ended: Instant::now(), holders: holders.clone() });
        }
        holders
    }
}
