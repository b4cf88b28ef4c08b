//! Putting blocks into the cache.

use std::ops::Deref;

use ebbpool_pool::Account;

use super::remove::Leaving;
use super::{State, Store, backoff};
use crate::order::Backing;
use crate::room::Room;
use crate::table::{Glance, KeyHash};
use crate::tier::DiskCopy;
use crate::{BlockId, CacheError, Departure, InsertError, Key, StorageLevel};

/// What an insert does if its key has a block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfPresent {
    Replace,
    Keep,
}

/// What is known of a block before it is stored.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) hash: KeyHash,
    pub(crate) dataset: Option<u64>,
    pub(crate) weight: u64,
    pub(crate) level: StorageLevel,
}

impl Arrival {
    pub(crate) fn backing(&self) -> Backing {
        if self.level == StorageLevel::MemoryOnly { Backing::None } else { Backing::Unwritten }
    }
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    #[inline]
    pub(crate) fn arrival(
        &self,
        key: &K,
        weight: u64,
        level: StorageLevel,
    ) -> Result<Arrival, CacheError> {
        if level != StorageLevel::MemoryOnly {
            self.tier()?;
        }
        Ok(Arrival { hash: self.table.hash(key), dataset: self.dataset_of(key), weight, level })
    }

    /// Stores a block wherever its level allows, and returns whether it did. It is paid for from
    /// `room`, which grows if it must.
    pub(crate) fn insert(
        &self,
        (key, value): (K, V),
        (weight, level): (u64, StorageLevel),
        if_present: IfPresent,
        room: &mut Room<impl Deref<Target = Account>>,
    ) -> Result<bool, InsertError<V>> {
        let arrival = match self.arrival(&key, weight, level) {
            Ok(arrival) => arrival,
            Err(error) => return Err(InsertError::new(value, error)),
        };
        let (key, value) = match level {
            StorageLevel::DiskOnly => (key, value),
            _ => match self.insert_in_memory((key, value), &arrival, if_present, room) {
                Ok(stored) => return Ok(stored),
                Err((block, _)) if level == StorageLevel::MemoryAndDisk => block,
                Err(((_, value), error)) => return Err(InsertError::new(value, error)),
            },
        };
        match self.tier().and_then(|tier| tier.write(&value, weight)) {
            Ok(part) => {
                Ok(self.shelve(DiskCopy::whole(key, arrival.hash, level, part), if_present))
            }
            Err(error) => Err(InsertError::new(value, error)),
        }
    }

    /// Makes `copy` the only value of its key, and returns whether it did.
    pub(crate) fn shelve(&self, copy: DiskCopy<K, V>, if_present: IfPresent) -> bool {
        let hash = self.table.hash(&copy.key);
        let mut state = self.state.lock();
        let traces = self.trace(&mut state, hash, &copy.key);
        if if_present == IfPresent::Keep && traces.is_stored() {
            return false;
        }
        let retired = traces.block.map(|old| self.retire(&mut state, old, Departure::Replaced));
        let remains = self.forget(&mut state, retired, traces);
        state.shelf.add(copy);
        drop(state);
        self.release(self.clean_up(remains));
        true
    }

    /// An unpinned old value counts as room: only the difference is charged, and the old value's
    /// bytes pass to the new one in the step that swaps them. A refusal has touched neither.
    #[inline]
    fn insert_in_memory(
        &self,
        block: (K, V),
        arrival: &Arrival,
        if_present: IfPresent,
        room: &mut Room<impl Deref<Target = Account>>,
    ) -> Result<bool, ((K, V), ebbpool_pool::Error)> {
        let Arrival { hash, weight, dataset, .. } = *arrival;
        let mut needed = if matches!(self.table.glance(hash), Glance::Absent) { weight } else { 0 };
        let mut old = None;
        loop {
            if let Err(error) = room.grow_to(needed, &self.sparing(dataset, old)) {
                return Err((block, error));
            }

            let mut state = backoff::lock(&self.state);
            let traces = self.trace(&mut state, hash, &block.0);
            if if_present == IfPresent::Keep && traces.is_stored() {
                return Ok(false);
            }
            old = traces.block;
            let leaving = match self.displace(&mut state, old, weight.saturating_sub(room.bytes()))
            {
                Ok(leaving) => leaving,
                Err(credit) => {
                    needed = weight - credit;
                    continue;
                }
            };

            let inherited = room.spend(weight);
            self.link(&mut state, block, arrival, arrival.backing(), old);
            if traces.is_stored() || traces.flight.is_some() {
                let remains = self.forget(&mut state, leaving, traces);
                drop(state);
                self.release(self.clean_up(remains) - inherited);
            } else {
                drop(state);
            }
            self.account.notify_evictable();
            return Ok(true);
        }
    }

    /// Retires a key's `old` block if that frees the bytes `missing` for its new one. Otherwise
    /// returns what it would free, which is less.
    #[inline]
    fn displace(
        &self,
        state: &mut State<K, V>,
        old: Option<BlockId>,
        missing: u64,
    ) -> Result<Option<Leaving<K, V>>, u64> {
        if missing == 0 {
            return Ok(old.map(|old| self.retire(state, old, Departure::Replaced)));
        }
        let old = old.ok_or(0_u64)?;
        let claim = self.table.claim(&state.ids, old, false).map_err(|_| 0_u64)?;
        let weight = self.table.header(old).weight();
        if weight < missing {
            self.table.unclaim(claim);
            return Err(weight);
        }
        Ok(Some(self.withdraw(state, claim, Departure::Replaced)))
    }

    /// Adds a block that has been paid for to the index and the order.
    #[inline]
    pub(crate) fn link(
        &self,
        state: &mut State<K, V>,
        block: (K, V),
        arrival: &Arrival,
        backing: Backing,
        replaces: Option<BlockId>,
    ) -> BlockId {
        self.report_own_hits(state);
        let (id, header) =
            self.table.link(&mut state.ids, (arrival.hash, arrival.weight), block, replaces);
        state.order.insert(id, header, arrival.dataset, backing);
        id
    }
}
