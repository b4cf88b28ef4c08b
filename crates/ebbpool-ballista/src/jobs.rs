use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_core::JobId;
use dashmap::DashMap;
use ebbpool_datafusion::ObjectVersions;

/// An executor is not told when a job ends, so it forgets one that has had no task for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

/// The versions of the objects that each job's tasks have read on this executor.
#[derive(Debug, Default)]
pub(crate) struct Jobs(DashMap<JobId, (Arc<ObjectVersions>, Instant)>);

impl Jobs {
    /// Those of `job`, which is not idle while they are held.
    pub(crate) fn versions(&self, job: &JobId) -> Arc<ObjectVersions> {
        self.0.retain(|_, (versions, last_used)| {
            Arc::strong_count(versions) > 1 || last_used.elapsed() < IDLE_LIMIT
        });
        let entry = self.0.entry(job.clone()).or_insert_with(|| (Arc::default(), Instant::now()));
        Arc::clone(&entry.0)
    }

    pub(crate) fn task_ended(&self, job: &JobId) {
        self.0.alter(job, |_, (versions, _)| (versions, Instant::now()));
    }
}
