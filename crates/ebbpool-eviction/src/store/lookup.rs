//! Finding and pinning blocks in memory.

use std::borrow::Borrow;
use std::hash::Hash;

use super::{State, Store};
use crate::Handle;
use crate::hits::HitLog;
use crate::table::{InFlux, KeyHash};

impl<K, V> Store<K, V> {
    /// Pins `key`'s block, and records the hit or the miss.
    #[inline]
    pub(crate) fn get<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let log = self.logs.get_or_default();
        let found = self.pin(key, self.defers_hits);
        match &found {
            None => log.count_miss(),
            Some(_) if self.defers_hits => log.count_hit(),
            Some(block) => {
                if log.log_hit(Handle::pin(block).id()) {
                    self.offer_hits(log);
                }
            }
        }
        found
    }

    #[inline]
    pub(crate) fn pin<Q>(&self, key: &Q, mark_hit: bool) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.table.hash(key);
        if let Some(pin) = self.table.pin_guess(hash, mark_hit) {
            let guess = Handle::new(self, pin);
            if Handle::key(&guess).borrow() == key {
                return Some(guess);
            }
        }
        self.pin_indexed(hash, key, mark_hit)
    }

    #[inline(never)]
    fn pin_indexed<Q>(&self, hash: KeyHash, key: &Q, mark_hit: bool) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let pin = self.table.pin_key(hash, key, mark_hit).unwrap_or_else(|InFlux| {
            std::hint::cold_path();
            // The claim may be undone, or a new value may follow, so this is not yet a miss.
            let _settled = self.state.lock();
            self.table.pin_key(hash, key, mark_hit).expect("nothing is claimed outside the lock")
        });
        Some(Handle::new(self, pin?))
    }

    /// Tells the evictor of a thread's hits, unless that would mean waiting.
    #[cold]
    fn offer_hits(&self, log: &HitLog) {
        if let Some(mut state) = self.state.try_lock() {
            self.report(&mut state, log);
        }
    }

    /// Tells the evictor of this thread's hits, which came before the change that it is making.
    pub(super) fn report_own_hits(&self, state: &mut State<K, V>) {
        if !self.defers_hits {
            self.logs.get().inspect(|log| self.report(state, log));
        }
    }

    pub(super) fn report_all_hits(&self, state: &mut State<K, V>) {
        if !self.defers_hits {
            self.logs.iter().for_each(|log| self.report(state, log));
        }
    }

    fn report(&self, state: &mut State<K, V>, log: &HitLog) {
        log.drain(|block| state.order.touch(block, &self.table));
    }
}
