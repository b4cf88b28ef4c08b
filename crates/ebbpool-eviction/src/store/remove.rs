//! Taking blocks out of the cache, and freeing them.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;

use ebbpool_sync::{MutexGuard, contain};

use super::flight::Flight;
use super::lock::Manner;
use super::{Location, Scan, State, Store};
use crate::order::BATCH;
use crate::table::{Access, Frozen, KeyHash, Pin, Unpinned};
use crate::tier::{Detached, DiskCopy};
use crate::{BlockId, Departure};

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
pub(super) struct Invalidated<K, V> {
    id: BlockId,
    block: Access<K, V>,
    weight: u64,
    why: Departure,
}

/// A block that has left the cache and is still charged. It goes to [`Store::dispose`].
#[must_use]
pub(super) struct Unlinked<K, V> {
    content: Content<K, V>,
    weight: u64,
    why: Departure,
}

impl<K, V> Unlinked<K, V> {
    fn content(&self) -> &(K, V) {
        match &self.content {
            Content::Owned(content) => content,
            Content::Pinned(pin) => pin.content(),
        }
    }
}

enum Content<K, V> {
    Owned((K, V)),
    Pinned(Pin<K, V>),
}

/// All that a key left behind, on its way out of the lock. It goes to [`Store::clean_up`].
#[must_use]
pub(super) struct Removed<K, V> {
    block: Option<Unlinked<K, V>>,
    _copy: Option<Detached<Arc<DiskCopy<K, V>>>>,
    _flight: Option<Flight<K, V>>,
}

impl<K, V> Store<K, V> {
    pub(crate) fn remove<Q>(&self, key: &Q, even_if_pinned: bool) -> Removal
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (mut state, mut location) = self.lock_key(self.table.hash(key), key, Manner::Plain);
        let outcome = if location.is_stored() { Removal::Removed } else { Removal::Absent };
        if even_if_pinned {
            self.remove_located(state, location, Departure::Removed);
            return outcome;
        }
        let frozen = location.block.map(|block| self.table.freeze(&state.ids, block, false));
        let Ok(frozen) = frozen.transpose() else { return Removal::Pinned };
        let invalidated =
            frozen.map(|frozen| self.invalidate_frozen(&mut state, frozen, Departure::Removed));
        // As in Spark, a block that is being unrolled is in use.
        location.pending = None;
        let removed = self.remove_key(&mut state, invalidated, location);
        drop(state);
        self.release(self.clean_up(removed));
        outcome
    }

    /// Removes the value of which this is a copy, unless its key has a newer one.
    pub(crate) fn discard(&self, copy: &Arc<DiskCopy<K, V>>)
    where
        K: Eq,
    {
        let (state, location) = self.lock_key(copy.hash, &copy.key, Manner::Plain);
        if location.copy.as_ref().is_some_and(|current| Arc::ptr_eq(current, copy)) {
            let location = Location { flight: None, pending: None, ..location };
            self.remove_located(state, location, Departure::Removed);
        }
    }

    /// Removes everything that was there at the start, a batch at a time. `closing` is for when
    /// the last clone of the cache drops.
    pub(crate) fn clear(&self, closing: bool) {
        let mut state = self.state.lock();
        let generation = state.order.next_generation();
        let (copies, flights) = (state.disk_index.clear(), state.flights.end_all());
        state.pending.reject_all();
        let mut scan = Scan::new(self, &mut state, 0);
        drop(state);
        contain(|| drop(flights));
        drop(copies.into_refund());

        let (mut batch, mut unlinked) = (Vec::new(), Vec::new());
        while let Some(mut state) = scan.next_batch(BATCH, &mut batch) {
            batch.retain(|&block| state.order.is_before(block, generation));
            for block in batch.drain(..) {
                let invalidated = self.invalidate(&mut state, block, Departure::Removed);
                unlinked.push(self.unlink(&mut state, invalidated));
            }
            drop(state);
            self.release(unlinked.drain(..).map(|block| self.dispose(block)).sum());
        }
        drop(scan);
        if closing {
            let mut state = self.state.lock();
            state.closed = true;
            let _last_reference = state.finished();
            drop(state);
        }
    }

    /// Removes all that is at `location`, and releases the lock.
    pub(super) fn remove_located(
        &self,
        mut state: MutexGuard<'_, State<K, V>>,
        location: Location<K, V>,
        why: Departure,
    ) {
        let invalidated = location.block.map(|block| self.invalidate(&mut state, block, why));
        let removed = self.remove_key(&mut state, invalidated, location);
        drop(state);
        self.release(self.clean_up(removed));
    }

    /// The first step of a departure: the block can no longer be pinned or chosen.
    pub(super) fn invalidate(
        &self,
        state: &mut State<K, V>,
        block: BlockId,
        why: Departure,
    ) -> Invalidated<K, V> {
        let invalidated = self.table.invalidate(&state.ids, block);
        self.untrack(state, block, invalidated, why)
    }

    /// [`invalidate`](Self::invalidate), for a block that has been frozen.
    #[inline]
    pub(super) fn invalidate_frozen(
        &self,
        state: &mut State<K, V>,
        frozen: Frozen,
        why: Departure,
    ) -> Invalidated<K, V> {
        self.untrack(state, frozen.id(), Access::Frozen(frozen), why)
    }

    #[inline(always)]
    fn untrack(
        &self,
        state: &mut State<K, V>,
        id: BlockId,
        block: Access<K, V>,
        why: Departure,
    ) -> Invalidated<K, V> {
        let weight = self.table.header(&state.ids, id).weight();
        state.order.remove(id, weight, why);
        state.expirations += u64::from(why == Departure::Expired);
        if why == Departure::Evicted {
            state.count_eviction(weight);
        }
        Invalidated { id, block, weight, why }
    }

    /// The second step: the block leaves the index.
    #[inline(always)]
    pub(super) fn unlink(
        &self,
        state: &mut State<K, V>,
        invalidated: Invalidated<K, V>,
    ) -> Unlinked<K, V> {
        let content = match invalidated.block {
            Access::Frozen(frozen) => Content::Owned(self.table.take(&mut state.ids, frozen)),
            Access::Pinned(pin) => {
                self.table.unlink(&mut state.ids, invalidated.id);
                Content::Pinned(pin)
            }
        };
        Unlinked { content, weight: invalidated.weight, why: invalidated.why }
    }

    /// Removes all that a key has. `invalidated` is its block in memory.
    pub(super) fn remove_key(
        &self,
        state: &mut State<K, V>,
        invalidated: Option<Invalidated<K, V>>,
        location: Location<K, V>,
    ) -> Removed<K, V> {
        location.pending.inspect(|&writes| state.pending.supersede(writes));
        Removed {
            block: invalidated.map(|invalidated| self.unlink(state, invalidated)),
            _copy: location.copy.map(|copy| state.disk_index.remove(copy)),
            _flight: location.flight.and_then(|flight_id| state.flights.end(flight_id)),
        }
    }

    /// [`dispose`](Self::dispose), for all that a key left behind.
    #[must_use]
    pub(super) fn clean_up(&self, mut removed: Removed<K, V>) -> u64 {
        let freed = removed.block.take().map_or(0, |block| self.dispose(block));
        contain(|| drop(removed));
        self.compact(1);
        freed
    }

    /// The last step, outside the lock: tells the listener, and drops the value unless it has
    /// handles. Returns the bytes that were freed, which are still charged.
    #[must_use]
    #[inline]
    pub(super) fn dispose(&self, block: Unlinked<K, V>) -> u64 {
        if let Some(listener) = &self.hooks.listener {
            let (key, value) = block.content();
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
    #[inline]
    pub(super) fn count_eviction(&mut self, weight: u64) {
        self.evictions += 1;
        self.evicted_bytes = self.evicted_bytes.saturating_add(weight);
    }

    /// The copy on disk of a block that has just left memory.
    pub(super) fn copy_of(
        &self,
        hash: KeyHash,
        block: &Unlinked<K, V>,
    ) -> Option<Arc<DiskCopy<K, V>>>
    where
        K: Eq,
    {
        contain(|| self.disk_index.find(hash, &block.content().0))?
    }

    /// Gives up the store's reference to itself, once no handle can need it.
    fn finished(&mut self) -> Option<Arc<Store<K, V>>> {
        self.keep_alive.take_if(|_| self.closed && self.ids.len() == 0)
    }
}
