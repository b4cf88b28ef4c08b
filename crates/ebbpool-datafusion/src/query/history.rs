use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricsSet;
use ebbpool_sync::Mutex;

use crate::shape::operators;

/// What a query's attempts have done so far. Clones share it.
#[derive(Debug, Clone, Default)]
pub(super) struct History(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    attempts: usize,
    ended: MetricsSet,
    running: Option<Arc<dyn ExecutionPlan>>,
}

impl History {
    pub(super) fn attempts(&self) -> usize {
        self.0.lock().attempts
    }

    pub(super) fn metrics(&self) -> MetricsSet {
        let state = self.0.lock();
        let running = state.running.iter().flat_map(operators).filter_map(|node| node.metrics());
        let mut all = state.ended.clone();
        running.for_each(|set| set.iter().for_each(|metric| all.push(Arc::clone(metric))));
        all
    }

    pub(super) fn count_attempt(&self) {
        self.0.lock().attempts += 1;
    }

    /// Follows the metrics of `plan` until the guard is dropped.
    pub(super) fn watch(&self, plan: Arc<dyn ExecutionPlan>) -> Watch {
        self.0.lock().running = Some(plan);
        Watch(self.clone())
    }
}

#[must_use = "the plan's metrics are final as soon as this is dropped"]
pub(super) struct Watch(History);

impl Drop for Watch {
    /// Lets go of the plan, which owns memory such as the build sides of its joins.
    fn drop(&mut self) {
        let ended = self.0.metrics();
        let mut state = self.0.0.lock();
        (state.ended, state.running) = (ended, None);
    }
}
