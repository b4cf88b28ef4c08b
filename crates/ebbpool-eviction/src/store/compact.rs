//! Driving the table's compaction, and keeping the order in step with it.

use super::lock::Manner;
use super::{State, Store};
use crate::BlockId;

impl<K, V> Store<K, V> {
    /// Shrinks the tables if they have become sparse, with work in proportion to the `departures`
    /// that the caller has caused.
    #[inline]
    pub(super) fn compact(&self, departures: u64) {
        self.compact_for_write(departures, None);
        self.free_empty_tables();
    }

    /// [`compact`](Self::compact), if a block is about to be stored. The block `kept` does not change
    /// its id.
    #[inline]
    pub(super) fn compact_for_write(&self, departures: u64, kept: Option<BlockId>) {
        /// A step moves up to 64 blocks, so this keeps well ahead.
        const DEPARTURES_PER_STEP: u64 = 16;
        for _ in
            (0..=departures / DEPARTURES_PER_STEP).take_while(|_| self.table.needs_compaction())
        {
            self.compact_step(kept);
        }
    }

    #[cold]
    fn compact_step(&self, kept: Option<BlockId>) {
        let mut state = self.state.lock_as(Manner::AfterOthers);
        // The logs name blocks by the ids that they have now.
        self.report_all_hits(&mut state);
        let State { ids, order, .. } = &mut *state;
        let garbage =
            self.table.compact(ids, |from, to| Some(from) != kept && order.rename(from, to));
        drop(state);
        self.table.free(garbage);
    }
}
