//! Taking blocks out of the cache, and freeing them.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;

use super::{State, Store, Traces};
use crate::flight::Flight;
use crate::table::{Claim, Pin, Retired, Unpinned};
use crate::tier::DiskCopy;
use crate::{BlockId, Departure};
use ebbpool_sync::contain;

/// What [`Cache::try_remove`](crate::Cache::try_remove) found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use = "a pinned block is still there"]
pub enum Removal {
    /// The block was removed.
    Removed,
    /// The key had no block.
    Absent,
    /// A handle pins the block, so nothing has changed.
    Pinned,
}

/// A block that is still in the index, and nowhere else. It goes to [`Store::unlink`].
#[must_use]
pub(super) struct Leaving<K, V> {
    id: BlockId,
    block: Retired<K, V>,
    weight: u64,
    why: Departure,
}

/// A block that has left the cache and is still charged. It goes to [`Store::dispose`].
#[must_use]
pub(super) struct Departed<K, V> {
    content: Content<K, V>,
    weight: u64,
    why: Departure,
}

enum Content<K, V> {
    Owned((K, V)),
    Pinned(Pin<K, V>),
}

/// All that a key left behind, on its way out of the lock. It goes to [`Store::clean_up`].
#[must_use]
pub(super) struct Remains<K, V> {
    block: Option<Departed<K, V>>,
    _copy: Option<Arc<DiskCopy<K, V>>>,
    _flight: Option<Flight<K, V>>,
}

impl<K, V> Store<K, V> {
    pub(crate) fn remove<Q>(&self, key: &Q, even_if_pinned: bool) -> Removal
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.table.hash(key);
        let mut state = self.state.lock();
        let traces = self.trace(&mut state, hash, key);
        let outcome = if traces.is_stored() { Removal::Removed } else { Removal::Absent };
        let retired = match traces.block {
            Some(block) if !even_if_pinned => match self.table.claim(&state.ids, block, false) {
                Ok(claim) => Some(self.withdraw(&mut state, claim, Departure::Removed)),
                Err(_) => return Removal::Pinned,
            },
            block => block.map(|block| self.retire(&mut state, block, Departure::Removed)),
        };
        let remains = self.forget(&mut state, retired, traces);
        drop(state);
        self.release(self.clean_up(remains));
        outcome
    }

    /// Removes the key of a copy that cannot be read, unless it has a newer value.
    pub(crate) fn discard(&self, copy: &Arc<DiskCopy<K, V>>)
    where
        K: Hash + Eq,
    {
        let hash = self.table.hash(&copy.key);
        let mut state = self.state.lock();
        let traces = Traces { flight: None, ..self.trace(&mut state, hash, &copy.key) };
        if traces.copy.as_ref().is_some_and(|current| Arc::ptr_eq(current, copy)) {
            let retired =
                traces.block.map(|block| self.retire(&mut state, block, Departure::Removed));
            let remains = self.forget(&mut state, retired, traces);
            drop(state);
            self.release(self.clean_up(remains));
        }
    }

    /// Removes everything in one step. `closing` is for when the last clone of the cache drops.
    pub(crate) fn clear(&self, closing: bool) {
        let mut state = self.state.lock();
        let blocks: Vec<_> = state.order.blocks_from(0).collect();
        let depart = |block| {
            let leaving = self.retire(&mut state, block, Departure::Removed);
            self.unlink(&mut state, leaving)
        };
        let departed: Vec<_> = blocks.into_iter().map(depart).collect();
        let _shelf = std::mem::take(&mut state.shelf);
        let _flights = state.flights.end_all();
        state.closed |= closing;
        let _last_reference = state.finished();
        drop(state);

        self.release(departed.into_iter().map(|block| self.dispose(block)).sum());
    }

    /// The first step of a departure: the block can no longer be pinned or chosen.
    pub(super) fn retire(
        &self,
        state: &mut State<K, V>,
        block: BlockId,
        why: Departure,
    ) -> Leaving<K, V> {
        let retired = self.table.retire(&state.ids, block);
        self.leaving(state, block, retired, why)
    }

    /// [`retire`](Self::retire), for a block that has been claimed.
    #[inline]
    pub(super) fn withdraw(
        &self,
        state: &mut State<K, V>,
        claim: Claim,
        why: Departure,
    ) -> Leaving<K, V> {
        self.leaving(state, claim.id(), Retired::Claimed(claim), why)
    }

    #[inline]
    fn leaving(
        &self,
        state: &mut State<K, V>,
        id: BlockId,
        block: Retired<K, V>,
        why: Departure,
    ) -> Leaving<K, V> {
        let weight = self.table.header(id).weight();
        state.order.remove(id, weight, why);
        if why == Departure::Evicted {
            state.evictions += 1;
            state.evicted_bytes = state.evicted_bytes.saturating_add(weight);
        }
        Leaving { id, block, weight, why }
    }

    /// The second step: the block leaves the index.
    #[inline]
    pub(super) fn unlink(&self, state: &mut State<K, V>, leaving: Leaving<K, V>) -> Departed<K, V> {
        let content = match leaving.block {
            Retired::Claimed(claim) => Content::Owned(self.table.take(&mut state.ids, claim)),
            Retired::Orphaned(pin) => {
                self.table.unlink(&mut state.ids, leaving.id);
                Content::Pinned(pin)
            }
        };
        Departed { content, weight: leaving.weight, why: leaving.why }
    }

    /// Erases a key's traces. `leaving` is its block in memory.
    pub(super) fn forget(
        &self,
        state: &mut State<K, V>,
        leaving: Option<Leaving<K, V>>,
        traces: Traces<K, V>,
    ) -> Remains<K, V> {
        Remains {
            block: leaving.map(|leaving| self.unlink(state, leaving)),
            _copy: traces.copy.inspect(|copy| state.shelf.remove(copy)),
            _flight: traces.flight.and_then(|ticket| state.flights.end(ticket)),
        }
    }

    /// [`dispose`](Self::dispose), for all that a key left behind.
    #[must_use]
    pub(super) fn clean_up(&self, mut remains: Remains<K, V>) -> u64 {
        let freed = remains.block.take().map_or(0, |block| self.dispose(block));
        contain(|| drop(remains));
        freed
    }

    /// The last step, outside the lock: tells the listener, and drops the value unless it has
    /// handles. Returns the bytes that were freed, which are still charged.
    #[must_use]
    #[inline]
    pub(super) fn dispose(&self, block: Departed<K, V>) -> u64 {
        if let Some(listener) = &self.hooks.listener {
            let (key, value) = match &block.content {
                Content::Owned(content) => content,
                Content::Pinned(pin) => pin.content(),
            };
            contain(|| listener(key, value, block.why));
        }
        match block.content {
            Content::Owned(content) => {
                contain(|| drop(content));
                block.weight
            }
            Content::Pinned(pin) => self.unpin(pin),
        }
    }

    /// Returns the bytes that were freed, which are still charged.
    #[must_use]
    pub(super) fn unpin(&self, pin: Pin<K, V>) -> u64 {
        pin.release().map_or_else(|pin| self.unpin_watched(pin), |()| 0)
    }

    /// Drops what may be the last pin of a watched block. Returns the bytes that were freed, which
    /// are still charged.
    #[cold]
    #[must_use]
    pub(crate) fn unpin_watched(&self, pin: Pin<K, V>) -> u64 {
        let (block, weight) = (pin.id(), pin.header().weight());
        let mut state = self.state.lock();
        match self.table.unpin(&mut state.ids, pin) {
            Unpinned::StillPinned => 0,
            Unpinned::Evictable => {
                state.order.available(block);
                drop(state);
                // An eviction wanted this block, and its requester may be asleep by now.
                self.account.notify_evictable();
                0
            }
            Unpinned::Freed(content) => {
                let _last_reference = state.finished();
                drop(state);
                contain(|| drop(content));
                weight
            }
        }
    }
}

impl<K, V> State<K, V> {
    /// Gives up the store's reference to itself, once no handle can need it.
    fn finished(&mut self) -> Option<Arc<Store<K, V>>> {
        self.keep_alive.take_if(|_| self.closed && self.ids.all_vacant())
    }
}
