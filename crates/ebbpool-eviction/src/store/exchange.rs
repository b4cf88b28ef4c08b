//! The usual insert into a full pool: a new key takes the place of the cache's next victims, in one
//! hold of the lock.
//!
//! Their bytes pass straight to the new block, as those of a replaced value do. The victims are the
//! ones that an eviction through the pool would choose.

use ebbpool_sync::{MutexGuard, contain};

use super::nesting::Nested;
use super::{Metadata, State, Store, Terms};
use crate::order::{Backing, Request, Selection, Victims};
use crate::table::KeyHash;
use crate::{BlockInfo, Expiry, Key, StorageLevel};

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    /// Stores `block` by an exchange, or else hands it back with nothing changed.
    #[inline]
    pub(crate) fn exchange(&self, block: (K, V), weight: u64, terms: &Terms) -> Option<(K, V)> {
        // A listener or the disk has to see a victim before its bytes are reused, and expired blocks
        // go first.
        if self.eviction_may_block
            || terms.level != StorageLevel::MemoryOnly
            || self.now_if_due().is_some()
        {
            return Some(block);
        }
        let Some(shortfall) = self.account.shortfall(weight) else { return Some(block) };
        let Some(_nested) = Nested::enter() else { return Some(block) };
        if terms.expiry != Expiry::NEVER || self.hooks.dataset_of.is_some() {
            let metadata = self.metadata(&block.0, weight, *terms);
            let Some(state) = self.lock_if_new(metadata.hash, &block.0) else { return Some(block) };
            return self.exchange_run(state, block, &metadata, shortfall);
        }

        let hash = self.table.hash(&block.0);
        let Some(mut state) = self.lock_if_new(hash, &block.0) else { return Some(block) };
        self.report_all_hits(&mut state);
        let State { order, ids, has_had_expiry, .. } = &mut *state;
        let victim =
            if *has_had_expiry { None } else { order.sole_victim((&self.table, ids), shortfall) };
        let Some((victim, evicted)) = victim else {
            let (level, dataset, lifetime) = (terms.level, None, None);
            let metadata = Metadata { hash, dataset, weight, level, lifetime };
            return self.exchange_run(state, block, &metadata, shortfall);
        };
        let Some(_exchange) = self.account.exchange(1, evicted, weight) else {
            order.unfreeze((&self.table, ids), &mut Victims::from_iter([victim]));
            return Some(block);
        };
        order.swap(victim.id(), evicted, BlockInfo::new(weight, hash.spread()));
        let old = self.table.swap(ids, victim, (hash, weight), block);
        state.count_eviction(evicted);
        drop(state);
        contain(|| drop(old));
        None
    }

    /// Takes the lock, if `key` has no value and none on its way.
    #[inline(always)]
    fn lock_if_new(&self, hash: KeyHash, key: &K) -> Option<MutexGuard<'_, State<K, V>>> {
        let mut state = self.state.lock_backing_off();
        let is_new = self.table.find(&state.ids, hash, key).is_none()
            && state.flights.find(hash, key).is_none()
            && state.pending.find(hash, key).is_none();
        is_new.then_some(state)
    }

    /// An exchange for any number of victims, which total at least `bytes`.
    #[inline(never)]
    fn exchange_run(
        &self,
        mut state: MutexGuard<'_, State<K, V>>,
        block: (K, V),
        metadata: &Metadata,
        bytes: u64,
    ) -> Option<(K, V)> {
        let request = Request { bytes, dataset: metadata.dataset, replaced: None };
        if state.order.limit(&request) < bytes {
            return Some(block);
        }
        let mut victims = Victims::new();
        let exchange = match self.select(&mut state, (&request, true), &mut victims) {
            Selection::Covered(evicted) => {
                self.account.exchange(victims.len() as u64, evicted, metadata.weight)
            }
            Selection::Partial { .. } | Selection::Short(_) => None,
        };
        let Some(_exchange) = exchange else {
            let State { order, ids, .. } = &mut *state;
            order.unfreeze((&self.table, ids), &mut victims);
            return Some(block);
        };
        let departures = victims.len() as u64;
        let link = |state: &mut _| _ = self.link(state, block, metadata, Backing::None, None);
        self.evict_all(state, &mut victims, false, link);
        self.compact_for_write(departures, None);
        None
    }
}
