//! The pools that share a process's limit.

use ebbpool_pool::{PoolControl, Task};

use crate::attribution::TaskKey;

#[derive(Clone)]
pub(crate) struct Pools(pub(crate) Vec<PoolControl>);

impl Pools {
    /// What their tasks hold, and what their caches hold.
    pub(crate) fn charged(&self) -> (u64, u64) {
        let usages = self.0.iter().map(PoolControl::usage);
        usages.fold((0, 0), |sum, usage| (sum.0 + usage.execution, sum.1 + usage.storage))
    }

    /// Divides `room` evenly, except that no pool gets more than its own budget while another could
    /// use it.
    pub(crate) fn allow(&self, mut room: u64) {
        let mut pools: Vec<_> = self.0.iter().map(|pool| (pool.given_budget(), pool)).collect();
        pools.sort_by_key(|&(budget, _)| budget);
        for (index, &(budget, pool)) in pools.iter().enumerate() {
            let share = room / (pools.len() - index) as u64;
            pool.allow(share);
            room -= share.min(budget);
        }
    }

    /// Evicts until the pools together hold no more than `room`, or no cache can yield. That takes
    /// more than a low budget where tasks are in debt in one pool or region, and caches in another.
    /// Returns whether it has evicted anything.
    pub(crate) fn evict_to(&self, room: u64) -> bool {
        self.0.iter().fold(false, |has_evicted, pool| {
            let (execution, storage) = self.charged();
            pool.evict((execution + storage).saturating_sub(room)) || has_evicted
        })
    }

    /// Asks busy operators to pay any debt, and returns whether an idle one could pay some.
    pub(crate) fn ask_for_debt(&self) -> bool {
        self.0.iter().filter(|pool| pool.ask_for_debt()).count() > 0
    }

    pub(crate) fn spill_debt(&self) {
        self.0.iter().for_each(PoolControl::spill_debt);
    }

    pub(crate) fn publish_gauges(&self) {
        self.0.iter().for_each(PoolControl::publish_gauges);
    }

    pub(crate) fn key_of(&self, task: &Task) -> Option<TaskKey> {
        self.0.iter().enumerate().find_map(|(index, pool)| Some((index, pool.id_of(task)?)))
    }

    pub(crate) fn tasks(&self) -> impl Iterator<Item = TaskKey> {
        let pools = self.0.iter().enumerate();
        pools.flat_map(|(index, pool)| pool.tasks().into_iter().map(move |task| (index, task)))
    }

    /// What a task holds, or `None` if it has ended.
    pub(crate) fn held(&self, (pool, task): TaskKey) -> Option<u64> {
        self.0[pool].held(task)
    }

    pub(crate) fn stop(&self, (pool, task): TaskKey) {
        self.0[pool].stop(task);
    }
}
