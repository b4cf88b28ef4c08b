//! Counting what happens, and reading it back as snapshots and errors.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use compact_str::CompactString;
use dashmap::DashMap;
use ebbpool_sync::{CachePadded, Mutex};

use super::{Engine, TaskState};
use crate::consumer::Consumer;
use crate::error::{Error, ErrorKind, PoolReport, Refusal, Requester};
use crate::stats::{
    ActivityStats, ConsumerSnapshot, Holder, Peak, ProcessUsage, Published, Snapshot, TaskSnapshot,
    telemetry,
};
use crate::storage::AccountState;

/// How many holders a refusal names.
const HOLDERS: usize = 5;
/// With more tasks than this, finding the top holders would cost far more than a refusal.
const FEW_TASKS: usize = 256;
/// The top holders among more reservations and caches than this are kept for a while. Otherwise a
/// crowd of waiters that fail together would each go through all the others.
const MANY_HOLDERS: usize = 1024;
const KEPT_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Reports {
    tasks: DashMap<u64, Weak<TaskState>, foldhash::fast::RandomState>,
    stats: CachePadded<ActivityStats>,
    peak_execution: Peak,
    peak_storage: Peak,
    published: Published,
    recent_holders: Mutex<Option<(Instant, Arc<[Holder]>)>>,
}

impl Reports {
    #[inline]
    pub(super) fn add_task(&self, task: &Arc<TaskState>) {
        self.tasks.insert(task.counter.id(), Arc::downgrade(task));
    }

    pub(super) fn remove_task(&self, id: u64) {
        self.tasks.remove(&id);
    }

    #[inline]
    pub(super) fn note_storage(&self, bytes: u64) {
        self.peak_storage.raise(bytes);
    }

    /// The tasks, oldest first. They are collected before any can be dropped, since the last
    /// owner of a task writes to the registry.
    fn live_tasks(&self) -> Vec<Arc<TaskState>> {
        let mut tasks: Vec<_> = self.tasks.iter().filter_map(|entry| entry.upgrade()).collect();
        tasks.sort_by_cached_key(|task| task.counter.id());
        tasks
    }
}

impl Engine {
    #[inline]
    pub(super) fn note_peaks(&self, task: &TaskState, held: u64, execution: u64) {
        task.peak.raise(held);
        self.reports.peak_execution.raise(execution);
    }

    /// Records the peaks reached inside a lease of `granted` bytes that is about to be returned.
    pub(super) fn note_lease_peaks(&self, task: &TaskState, consumer: &Consumer, granted: u64) {
        let idle = granted.saturating_sub(consumer.lease.peak());
        let (held, execution) = (task.counter.figures().held, self.ledger.load().0.execution);
        self.note_peaks(task, held.saturating_sub(idle), execution.saturating_sub(idle));
    }

    pub(super) fn note_sleep(&self, task: &TaskState, bytes: u64) {
        telemetry::waiting(&self.config.name, task.name(), bytes);
        self.publish_gauges();
    }

    pub(super) fn count_wait(&self, task: &TaskState, consumer: Option<&Consumer>, time: Duration) {
        self.stats(task, consumer).for_each(|stats| stats.count_wait(time));
        telemetry::waited(&self.config.name, task.name(), time);
    }

    pub(super) fn count_spill(&self, task: &TaskState, consumer: &Consumer, bytes: u64) {
        self.stats(task, Some(consumer)).for_each(|stats| stats.count_spill(bytes));
        telemetry::spilled(&self.config.name, task.name(), &consumer.name, bytes);
        self.publish_gauges();
    }

    pub(super) fn count_refusal(&self, task: &TaskState, consumer: Option<&Consumer>) {
        self.stats(task, consumer).for_each(ActivityStats::count_refusal);
    }

    pub(crate) fn publish_gauges(&self) {
        self.set_gauges(true);
    }

    /// Follows a change to the shared figures, with no lock held.
    #[inline]
    pub(super) fn refresh_gauges(&self) {
        self.set_gauges(false);
    }

    #[inline]
    fn set_gauges(&self, forced: bool) {
        if cfg!(feature = "metrics") {
            let publish = |usage| telemetry::gauges(&self.config.name, usage, self.process_usage());
            self.reports.published.refresh(forced, || self.ledger.usage(), publish);
        }
    }

    pub(crate) fn process_usage(&self) -> Option<ProcessUsage> {
        self.monitor().map(|monitor| monitor.usage())
    }

    pub(crate) fn task(&self, id: u64) -> Option<Arc<TaskState>> {
        self.reports.tasks.get(&id)?.upgrade()
    }

    pub(crate) fn task_ids(&self) -> Vec<u64> {
        self.reports.tasks.iter().map(|entry| *entry.key()).collect()
    }

    /// The counters that one event goes into.
    fn stats<'a>(
        &'a self,
        task: &'a TaskState,
        consumer: Option<&'a Consumer>,
    ) -> impl Iterator<Item = &'a ActivityStats> {
        [&*self.reports.stats, &task.stats].into_iter().chain(consumer.map(|it| &it.stats))
    }

    #[cold]
    pub(super) fn refuse_cache(&self, account: &AccountState, bytes: u64, available: u64) -> Error {
        let too_large = bytes > self.layout().storage;
        let kind = if too_large { ErrorKind::OverBudget } else { ErrorKind::Exhausted };
        self.refuse(kind, (&account.name, Requester::Cache), bytes, available, false)
    }

    /// A caller that `has_no_fallback` will unwind, freeing memory on the way, so the holders are
    /// recorded now.
    pub(super) fn refuse(
        &self,
        kind: ErrorKind,
        (name, requester): (&str, Requester),
        bytes: u64,
        available: u64,
        has_no_fallback: bool,
    ) -> Error {
        telemetry::refused(&self.config.name, name, bytes, kind);
        let records_holders = match kind {
            ErrorKind::Timeout | ErrorKind::Deadlock => true,
            ErrorKind::SpillRequested | ErrorKind::Cancelled => false,
            _ => has_no_fallback && self.reports.tasks.len() <= FEW_TASKS,
        };
        let holders = if records_holders { self.top_holders().into() } else { OnceLock::new() };
        let (layout, usage) = (self.layout(), self.ledger.usage());
        let region =
            if matches!(requester, Requester::Cache) { layout.storage } else { layout.execution };
        let (pool, name, process) = (self.share(), name.into(), self.process_usage());
        Error::refusal(
            kind,
            Refusal {
                pool,
                name,
                requester,
                bytes,
                available,
                region,
                usage,
                process,
                holders,
                records_holders,
            },
        )
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let usage = self.usage();
        self.publish_gauges();
        let (caches, evictions) = self.accounts.snapshot();
        Snapshot {
            name: self.config.name.to_string(),
            mode: self.config.mode,
            policy: format!("{:?}", self.policy()),
            usage,
            process: self.process_usage(),
            peak_execution: self.reports.peak_execution.get(),
            peak_storage: self.reports.peak_storage.get(),
            activity: self.reports.stats.get(),
            evictions,
            tasks: self.reports.live_tasks().iter().map(|task| task.snapshot()).collect(),
            caches,
        }
    }
}

impl TaskState {
    fn snapshot(&self) -> TaskSnapshot {
        let consumers = self.consumers.map(|consumer| ConsumerSnapshot {
            name: consumer.name.to_string(),
            bytes: consumer.lease.size(),
            peak: consumer.lease.peak(),
            activity: consumer.stats.get(),
        });
        let bytes = consumers.iter().map(|consumer| consumer.bytes).fold(0, u64::saturating_add);
        let figures = self.counter.figures();
        TaskSnapshot {
            name: self.name().to_owned(),
            bytes,
            peak: self.peak.get().max(bytes),
            unreported: self.engine.monitor().map_or(0, |it| it.unreported(self.id())),
            limit: Some(figures.limit).filter(|&limit| limit < u64::MAX),
            weight: figures.weight,
            waiting: self.waiters.load(Relaxed),
            activity: self.stats.get(),
            consumers,
        }
    }
}

impl PoolReport for Engine {
    fn name(&self) -> &str {
        &self.config.name
    }

    fn top_holders(&self) -> Arc<[Holder]> {
        let recent = self.reports.recent_holders.lock().clone();
        if let Some((_, holders)) = recent.filter(|(found, _)| found.elapsed() < KEPT_FOR) {
            return holders;
        }
        let mut all: Vec<(u64, Option<CompactString>, CompactString)> = Vec::new();
        for task in self.reports.live_tasks() {
            all.extend(
                task.consumers
                    .map(|it| (it.lease.size(), Some(task.name().into()), it.name.clone())),
            );
        }
        all.extend(
            self.accounts.snapshot().0.into_iter().map(|it| (it.bytes, None, it.name.into())),
        );
        let are_many = all.len() > MANY_HOLDERS;
        all.retain(|&(bytes, ..)| bytes > 0);
        all.sort_by_key(|&(bytes, ..)| Reverse(bytes));
        let holders: Arc<[Holder]> = (all.into_iter().take(HOLDERS))
            .map(|(bytes, task, name)| Holder {
                task: task.map(String::from),
                name: name.into(),
                bytes,
            })
            .collect();
        if are_many {
            *self.reports.recent_holders.lock() = Some((Instant::now(), holders.clone()));
        }
        holders
    }

    fn failed_policy(&self) -> Option<String> {
        self.rules.has_panicked().then(|| format!("{:?}", self.policy()))
    }
}
