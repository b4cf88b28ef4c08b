//! Removing the values that the user's predicate rejects, and only those.

use std::sync::Arc;

use super::lock::Manner;
use super::{Handle, Location, Scan, Store};
use crate::tier::DiskCopy;
use crate::{Departure, Key};

/// How many blocks are pinned at a time.
const PINS: usize = 64;

struct Running<'a, K, V>(&'a Store<K, V>);

impl<'a, K, V> Running<'a, K, V> {
    fn new(store: &'a Store<K, V>) -> Self {
        store.state.lock().retains += 1;
        Self(store)
    }
}

impl<K, V> Drop for Running<'_, K, V> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.retains -= 1;
        state.past_retains += 1;
    }
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    /// Values move from being written to memory, and from there to disk, so in that order none
    /// slips past. None moves back while this runs.
    pub(crate) fn retain(&self, mut keep: impl FnMut(&K, Option<&V>) -> bool) {
        let _running = Running::new(self);
        self.retain_writes(|key| keep(key, None));

        let mut scan = Scan::new(self, &mut self.state.lock(), 0);
        let mut batch = Vec::new();
        while let Some(state) = scan.next_batch(PINS, &mut batch) {
            let blocks: Vec<_> = batch.drain(..).map(|id| self.pin(&state, id)).collect();
            drop(state);
            for block in blocks {
                if self.is_valid(&block, false) && !keep(Handle::key(&block), Some(&block)) {
                    self.remove_block(&block);
                }
            }
        }

        self.for_each_copy(|copy| {
            let (state, location) = self.lock_key(copy.hash, &copy.key, Manner::AfterOthers);
            drop(state);
            if location.block.is_none() && location.copy.is_some() && !keep(&copy.key, None) {
                self.discard(copy);
            }
        });
    }

    /// Cancels the loads and the pending writes of the keys that `keep` rejects.
    fn retain_writes(&self, mut keep: impl FnMut(&K) -> bool) {
        let state = self.state.lock();
        let flights: Vec<_> =
            state.flights.iter().map(|it| (it.key.clone(), it.flight_id)).collect();
        let pending: Vec<_> =
            state.pending.iter().map(|(key, writes)| (key.clone(), writes)).collect();
        drop(state);
        for (_, flight_id) in flights.into_iter().filter(|(key, _)| !keep(key)) {
            let ended = self.state.lock().flights.end(flight_id);
            drop(ended);
        }
        for (_, writes) in pending.into_iter().filter(|(key, _)| !keep(key)) {
            self.state.lock().pending.reject(writes);
        }
    }

    /// Removes a block and its copy, unless its key has a newer value.
    fn remove_block(&self, block: &Handle<K, V>) {
        let pin = Handle::pin(block);
        let (state, location) =
            self.lock_key(pin.header().hash(), Handle::key(block), Manner::AfterOthers);
        if location.block == Some(pin.id()) {
            self.remove_located(state, Location { pending: None, ..location }, Departure::Removed);
        }
    }

    /// Calls `visit` with no lock held.
    fn for_each_copy(&self, mut visit: impl FnMut(&Arc<DiskCopy<K, V>>)) {
        let mut next = Some(0);
        while let Some(first) = next {
            let copies;
            (copies, next) = self.state.lock_as(Manner::AfterOthers).disk_index.page(first);
            copies.iter().for_each(&mut visit);
        }
    }
}
