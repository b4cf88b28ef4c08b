//! Telling the pool what could be evicted, without evicting it.

use ebbpool_sync::MutexGuard;

use super::{Manner, Scan, State, Store};
use crate::Key;
use crate::order::{BATCH, Request, Selection, Victims};

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    /// See [`Reclaim::coldest`](ebbpool_pool::Reclaim::coldest). Only an expired block gives 0.
    pub(super) fn coldest(&self, request: &Request) -> u64 {
        let now = self.now_if_due();
        let mut state = self.state.lock();
        if now.is_some_and(|now| self.next_expired(&mut state, now, &mut { BATCH }).is_some()) {
            return 0;
        }
        while state.order.limit(request) > 0 {
            let mut victims = Victims::new();
            let selection = self.select(&mut state, (request, true), &mut victims);
            let first = victims.first().map(|victim| victim.id());
            let State { order, ids, .. } = &mut *state;
            order.unfreeze((&self.table, ids), &mut victims);
            match (first, selection) {
                (Some(victim), _) => return order.coldest(victim, (&self.table, ids)).max(1),
                (None, Selection::Partial { .. }) => drop(state),
                (None, _) => break,
            }
            state = self.state.lock_as(Manner::AfterOthers);
        }
        self.index_rank(&state, request).unwrap_or(u64::MAX)
    }

    /// The bytes in memory that `request` could take: exactly, if they are too few.
    pub(super) fn evictable_bytes(&self, request: &Request) -> u64 {
        let mut state = self.state.lock();
        while state.order.limit(request) > 0 {
            let mut victims = Victims::new();
            let selection = self.select(&mut state, (request, false), &mut victims);
            let first = victims.first().map_or(0, |victim| victim.id().index());
            let State { order, ids, .. } = &mut *state;
            order.unfreeze((&self.table, ids), &mut victims);
            match selection {
                Selection::Covered(bytes) | Selection::Short(bytes) => return bytes,
                Selection::Partial { has_parked: false, .. } => {
                    return self.count(state, request, first);
                }
                Selection::Partial { .. } => drop(state),
            }
            state = self.state.lock_as(Manner::AfterOthers);
        }
        0
    }

    /// [`evictable_bytes`](Self::evictable_bytes) for a request of more than a batch. It starts at
    /// the index `first`, near which there are likely to be victims.
    #[cold]
    fn count(
        &self,
        mut state: MutexGuard<'_, State<K, V>>,
        request: &Request,
        first: usize,
    ) -> u64 {
        let (mut scan, gains) =
            (Scan::new(self, &mut state, first), state.order.last_refusal.gains);
        drop(state);
        let (mut found, mut batch) = (0_u64, Vec::new());
        while found < request.bytes
            && let Some(state) = scan.next_batch(BATCH, &mut batch)
        {
            let bytes = |block| state.order.evictable((&self.table, &state.ids), request, block);
            found = batch.drain(..).map(bytes).fold(found, u64::saturating_add);
        }
        let mut state = self.state.lock();
        if found < request.bytes {
            state.order.last_refusal.remember(request, found, gains);
        }
        // Blocks that came in behind the scan count too.
        found.saturating_add(state.order.last_refusal.inserted_since(gains))
    }
}
