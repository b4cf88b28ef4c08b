//! Going through all the blocks in memory, a few at a time.

use ebbpool_sync::MutexGuard;

use super::lock::Manner;
use super::{State, Store};
use crate::BlockId;

/// Visits once each block that is cached from its start to its end. Blocks keep their ids meanwhile.
pub(crate) struct Scan<'a, K, V> {
    store: &'a Store<K, V>,
    /// The indices that remain. They wrap round at `lap`.
    next: usize,
    end: usize,
    lap: usize,
}

impl<'a, K, V> Scan<'a, K, V> {
    /// Starts at the index `first`, and comes round to it again.
    pub(crate) fn new(store: &'a Store<K, V>, state: &mut State<K, V>, first: usize) -> Self {
        state.ids.pause_compaction();
        let lap = state.ids.end();
        Self { store, next: first, end: first + lap, lap }
    }

    /// Takes the lock, and appends up to `limit` blocks to `batch`. `None` once there are no more.
    pub(crate) fn next_batch(
        &mut self,
        limit: usize,
        batch: &mut impl Extend<BlockId>,
    ) -> Option<MutexGuard<'a, State<K, V>>> {
        if self.next == self.end {
            return None;
        }
        let state = self.store.state.lock_as(Manner::AfterOthers);
        let offset = self.next - self.next % self.lap;
        let stop = self.end.min(offset + self.lap);
        let blocks = state.order.blocks_from(self.next - offset);
        let blocks = blocks.take_while(|block| offset + block.index() < stop).take(limit);
        let mut found = 0;
        batch.extend(
            blocks.inspect(|block| (found, self.next) = (found + 1, offset + block.index() + 1)),
        );
        if found < limit {
            self.next = stop;
        }
        Some(state)
    }
}

impl<K, V> Drop for Scan<'_, K, V> {
    fn drop(&mut self) {
        let mut state = self.store.state.lock();
        self.store.table.resume_compaction(&mut state.ids);
        // That includes what other scans have left, if this one kept them from compacting.
        let departures = state.ids.backlog();
        drop(state);
        self.store.compact(departures);
    }
}
