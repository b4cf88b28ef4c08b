//! Spark's rules and an LRU cache behind one mutex: the obvious way to share a budget.

use std::sync::Mutex;

use ebbpool::{Claim, Load, Policy, Unified};
use lru::LruCache;

pub(crate) struct Locked(Mutex<State>);

struct State {
    load: Load,
    /// What each task holds.
    tasks: Vec<u64>,
    blocks: LruCache<u64, u64>,
}

impl Locked {
    pub(crate) fn new(budget: u64, tasks: usize) -> Self {
        let layout = Unified::default().layout(budget);
        let load = Load { layout, execution: 0, storage: 0, weight: 0 };
        Self(Mutex::new(State { load, tasks: vec![0; tasks], blocks: LruCache::unbounded() }))
    }

    pub(crate) fn try_grow(&self, task: usize, bytes: u64) -> bool {
        let mut state = self.0.lock().unwrap();
        let weight = state.load.weight + u64::from(state.tasks[task] == 0);
        let terms = Unified::default().terms(&Load { weight, ..state.load }, &Claim::new(bytes));
        let granted =
            state.tasks[task] + bytes <= terms.cap && state.make_room(bytes, terms.protected);
        if granted {
            state.load.weight = weight;
            state.load.execution += bytes;
            state.tasks[task] += bytes;
        }
        granted
    }

    pub(crate) fn shrink(&self, task: usize, bytes: u64) {
        let mut state = self.0.lock().unwrap();
        state.tasks[task] -= bytes;
        state.load.execution -= bytes;
        state.load.weight -= u64::from(state.tasks[task] == 0);
    }

    pub(crate) fn insert(&self, key: u64, bytes: u64) -> bool {
        let mut state = self.0.lock().unwrap();
        let fits = state.make_room(bytes, 0);
        if fits {
            state.load.storage += bytes;
            state.load.storage -= state.blocks.put(key, bytes).unwrap_or(0);
        }
        fits
    }
}

impl State {
    fn make_room(&mut self, bytes: u64, protected: u64) -> bool {
        let Load { layout, execution, storage, .. } = self.load;
        if execution + storage.min(protected) + bytes > layout.budget() {
            return false;
        }
        while execution + self.load.storage + bytes > layout.budget() {
            self.load.storage -= self.blocks.pop_lru().expect("storage is all blocks").1;
        }
        true
    }
}
