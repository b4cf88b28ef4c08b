//! Putting blocks into the cache.

use std::ops::Deref;

use ebbpool_pool::Account;

use super::remove::Invalidated;
use super::{State, Store, backoff};
use crate::charge::Charge;
use crate::order::Backing;
use crate::table::{KeyHash, Probe};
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
pub(crate) struct Metadata {
    pub(crate) hash: KeyHash,
    pub(crate) dataset: Option<u64>,
    pub(crate) weight: u64,
    pub(crate) level: StorageLevel,
}

impl Metadata {
    pub(crate) fn backing(&self) -> Backing {
        if self.level == StorageLevel::MemoryOnly { Backing::None } else { Backing::Unwritten }
    }
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    #[inline]
    pub(crate) fn metadata(
        &self,
        key: &K,
        weight: u64,
        level: StorageLevel,
    ) -> Result<Metadata, CacheError> {
        if level != StorageLevel::MemoryOnly {
            self.tier()?;
        }
        Ok(Metadata { hash: self.table.hash(key), dataset: self.dataset_of(key), weight, level })
    }

    /// Stores a block wherever its level allows, and returns whether it did. It is paid for from
    /// `charge`, which grows if it must.
    pub(crate) fn insert(
        &self,
        (key, value): (K, V),
        (weight, level): (u64, StorageLevel),
        if_present: IfPresent,
        charge: &mut Charge<impl Deref<Target = Account>>,
    ) -> Result<bool, InsertError<V>> {
        let metadata = match self.metadata(&key, weight, level) {
            Ok(metadata) => metadata,
            Err(error) => return Err(InsertError::new(value, error)),
        };
        let (key, value) = match level {
            StorageLevel::DiskOnly => (key, value),
            _ => match self.insert_in_memory((key, value), &metadata, if_present, charge) {
                Ok(stored) => return Ok(stored),
                Err((block, _)) if level == StorageLevel::MemoryAndDisk => block,
                Err(((_, value), error)) => return Err(InsertError::new(value, error)),
            },
        };
        match self.tier().and_then(|tier| tier.write(&value, weight)) {
            Ok(part) => {
                Ok(self
                    .insert_on_disk(DiskCopy::whole(key, metadata.hash, level, part), if_present))
            }
            Err(error) => Err(InsertError::new(value, error)),
        }
    }

    /// Makes `copy` the only value of its key, and returns whether it did.
    pub(crate) fn insert_on_disk(&self, copy: DiskCopy<K, V>, if_present: IfPresent) -> bool {
        let hash = self.table.hash(&copy.key);
        let mut state = self.state.lock();
        let location = self.locate(&mut state, hash, &copy.key);
        if if_present == IfPresent::Keep && location.is_stored() {
            return false;
        }
        let invalidated =
            location.block.map(|old| self.invalidate(&mut state, old, Departure::Replaced));
        let removed = self.remove_key(&mut state, invalidated, location);
        state.disk_index.add(copy);
        drop(state);
        self.release(self.clean_up(removed));
        true
    }

    /// An unpinned old value counts as room: only the difference is charged, and the old value's
    /// bytes pass to the new one in the step that swaps them. A refusal has touched neither.
    #[inline]
    fn insert_in_memory(
        &self,
        block: (K, V),
        metadata: &Metadata,
        if_present: IfPresent,
        charge: &mut Charge<impl Deref<Target = Account>>,
    ) -> Result<bool, ((K, V), ebbpool_pool::Error)> {
        let Metadata { hash, weight, dataset, .. } = *metadata;
        let mut needed = if matches!(self.table.probe(hash), Probe::Absent) { weight } else { 0 };
        let mut old = None;
        loop {
            if let Err(error) = charge.grow_to(needed, &self.excluding(dataset, old)) {
                return Err((block, error));
            }

            let mut state = backoff::lock(&self.state);
            let location = self.locate(&mut state, hash, &block.0);
            if if_present == IfPresent::Keep && location.is_stored() {
                return Ok(false);
            }
            old = location.block;
            let invalidated =
                match self.displace(&mut state, old, weight.saturating_sub(charge.bytes())) {
                    Ok(invalidated) => invalidated,
                    Err(credit) => {
                        needed = weight - credit;
                        continue;
                    }
                };

            let inherited = charge.spend(weight);
            self.link(&mut state, block, metadata, metadata.backing(), old);
            if location.is_stored() || location.flight.is_some() {
                let removed = self.remove_key(&mut state, invalidated, location);
                drop(state);
                self.release(self.clean_up(removed) - inherited);
            } else {
                drop(state);
            }
            // First, so that the block is not evicted for a debt that the surplus pays.
            charge.shrink_to(0);
            self.account.notify_evictable();
            return Ok(true);
        }
    }

    /// Invalidates a key's `old` block if that frees the bytes `missing` for its new one. Otherwise
    /// returns what it would free, which is less.
    #[inline]
    fn displace(
        &self,
        state: &mut State<K, V>,
        old: Option<BlockId>,
        missing: u64,
    ) -> Result<Option<Invalidated<K, V>>, u64> {
        if missing == 0 {
            return Ok(old.map(|old| self.invalidate(state, old, Departure::Replaced)));
        }
        let old = old.ok_or(0_u64)?;
        let frozen = self.table.freeze(&state.ids, old, false).map_err(|_| 0_u64)?;
        let weight = self.table.header(old).weight();
        if weight < missing {
            self.table.unfreeze(frozen);
            return Err(weight);
        }
        Ok(Some(self.invalidate_frozen(state, frozen, Departure::Replaced)))
    }

    /// Adds a block that has been paid for to the index and the order.
    #[inline]
    pub(crate) fn link(
        &self,
        state: &mut State<K, V>,
        block: (K, V),
        metadata: &Metadata,
        backing: Backing,
        replaces: Option<BlockId>,
    ) -> BlockId {
        self.report_own_hits(state);
        let (id, header) =
            self.table.link(&mut state.ids, (metadata.hash, metadata.weight), block, replaces);
        state.order.insert(id, header, metadata.dataset, backing);
        id
    }
}
