//! Putting blocks into the cache.

use std::ops::Deref;
use std::sync::Arc;

use ebbpool_pool::Account;

use super::locate::Locked;
use super::pending::Status;
use super::remove::Invalidated;
use super::{Copies, Manner, State, Store, WriteId, drop_copies};
use crate::charge::Charge;
use crate::expiry::Lifetime;
use crate::order::Backing;
use crate::table::KeyHash;
use crate::tier::{DiskCopy, Tier};
use crate::weigh::overhead;
use crate::{BlockId, CacheError, Departure, Expiry, InsertError, Key, StorageLevel};

/// How many blocks of a cache may weigh nothing. Any more are charged their bookkeeping, or else
/// nothing would limit their number.
const WEIGHTLESS_BLOCKS: u64 = 64;

/// What must hold for a write to take effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Precondition {
    None,
    /// The key has no value.
    Absent,
    /// The write, which began earlier, has not been cancelled.
    Pending(WriteId),
}

/// Where, and for how long, a writer wants its blocks kept.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) level: StorageLevel,
    pub(crate) expiry: Expiry,
}

/// What is known of a block before it is stored.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Metadata {
    pub(crate) hash: KeyHash,
    pub(crate) dataset: Option<u64>,
    pub(crate) weight: u64,
    pub(crate) level: StorageLevel,
    pub(crate) lifetime: Option<Lifetime>,
}

impl Metadata {
    pub(crate) fn backing(&self) -> Backing {
        if self.level == StorageLevel::MemoryOnly { Backing::None } else { Backing::Unwritten }
    }
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    #[inline]
    pub(crate) fn check_level(&self, level: StorageLevel) -> Result<(), CacheError> {
        if level == StorageLevel::MemoryOnly { Ok(()) } else { self.tier().map(drop) }
    }

    #[inline(always)]
    pub(crate) fn metadata(
        &self,
        key: &K,
        weight: u64,
        Terms { level, expiry }: Terms,
    ) -> Metadata {
        let (hash, dataset) = (self.table.hash(key), self.dataset_of(key));
        Metadata { hash, dataset, weight, level, lifetime: expiry.start(self.clock()) }
    }

    /// What a block is charged if its writer says that it weighs `weight`.
    #[inline]
    pub(crate) fn charged_weight(&self, key: &K, weight: u64) -> u64 {
        let is_too_many = weight == 0 && self.state.lock().order.weightless >= WEIGHTLESS_BLOCKS;
        if is_too_many { overhead::<K, V>(key) } else { weight }
    }

    /// Stores a block wherever its level allows, and returns whether it did. It is paid for from
    /// `charge`, which grows if it must.
    #[inline(never)]
    pub(crate) fn insert(
        &self,
        (key, value): (K, V),
        (weight, terms): (u64, Terms),
        precondition: Precondition,
        charge: &mut Charge<impl Deref<Target = Account>>,
    ) -> Result<bool, InsertError<V>> {
        if matches!(precondition, Precondition::Pending(_))
            && self.lock_for_write((self.table.hash(&key), &key), precondition).is_none()
        {
            // Before anything is evicted for it.
            return Ok(false);
        }
        self.expire_a_few();
        let (weight, level) = (self.charged_weight(&key, weight), terms.level);
        if let Err(error) = self.check_level(level) {
            return Err(InsertError::new(value, error));
        }
        let metadata = self.metadata(&key, weight, terms);
        let (key, value) = match level {
            StorageLevel::DiskOnly => (key, value),
            _ => match self.insert_in_memory((key, value), &metadata, precondition, charge) {
                Ok(stored) => return Ok(stored),
                Err((block, _)) if level == StorageLevel::MemoryAndDisk => block,
                Err(((_, value), error)) => return Err(InsertError::new(value, error)),
            },
        };
        let _old = self.pin_copy(metadata.hash, &key);
        let write = |tier: &Tier<V>| {
            tier.write((key, metadata.hash), &value, (weight, level, metadata.lifetime))
        };
        match self.tier().and_then(write) {
            Ok(copy) => Ok(self.insert_on_disk(copy, precondition)),
            Err(error) => Err(InsertError::new(value, error)),
        }
    }

    /// Makes `copy` the only value of its key, and returns whether it did.
    pub(crate) fn insert_on_disk(
        &self,
        copy: Arc<DiskCopy<K, V>>,
        precondition: Precondition,
    ) -> bool {
        let (mut charge, mut gone) = (self.charge_for(&copy), Copies::new());
        let locked = self.lock_for_write((copy.hash, &copy.key), precondition);
        let Some((mut state, location)) = locked else { return false };
        let invalidated =
            location.block.map(|old| self.invalidate(&mut state, old, Departure::Replaced));
        let removed = self.remove_key(&mut state, invalidated, location);
        self.add_copy(&mut state, copy, None, &mut gone);
        charge.spend(self.settle_index(&mut state, charge.bytes(), &mut gone));
        drop(state);
        drop_copies(gone);
        self.release(self.clean_up(removed));
        self.account.notify_evictable();
        true
    }

    /// [`lock_key`](Self::lock_key), if `precondition` holds. A write that was rejected removes the
    /// value that it would have replaced.
    #[inline(always)]
    fn lock_for_write(
        &self,
        (hash, key): (KeyHash, &K),
        precondition: Precondition,
    ) -> Option<Locked<'_, K, V>> {
        let (state, mut location) = self.lock_key(hash, key, Manner::Plain);
        let holds = match precondition {
            Precondition::None => true,
            Precondition::Absent => !location.is_stored(),
            Precondition::Pending(write) => {
                location.pending = Some(write.earlier());
                let status = state.pending.status(write);
                if status == Status::Rejected {
                    self.remove_located(state, location, Departure::Removed);
                    return None;
                }
                status == Status::Valid
            }
        };
        holds.then_some((state, location))
    }

    /// An unpinned old value counts as room: only the difference is charged, and the old value's
    /// bytes pass to the new one in the step that swaps them. A refusal has touched neither.
    #[inline]
    fn insert_in_memory(
        &self,
        block: (K, V),
        metadata: &Metadata,
        precondition: Precondition,
        charge: &mut Charge<impl Deref<Target = Account>>,
    ) -> Result<bool, ((K, V), ebbpool_pool::Error)> {
        let Metadata { hash, weight, dataset, .. } = *metadata;
        let mut needed = if self.table.is_absent(self.table.reader(), hash) { weight } else { 0 };
        let mut old = None;
        loop {
            if let Err(error) = charge.grow_to(needed, &self.excluding(dataset, old)) {
                return Err((block, error));
            }

            let locked = self.lock_for_write((hash, &block.0), precondition);
            let Some((mut state, location)) = locked else { return Ok(false) };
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
            let id = self.link(&mut state, block, metadata, metadata.backing(), old);
            let write_ahead = state.takes_write_ahead(id, weight).then(|| self.pin(&state, id));
            if location.is_stored() || location.flight.is_some() || location.pending.is_some() {
                let removed = self.remove_key(&mut state, invalidated, location);
                drop(state);
                self.release(self.clean_up(removed) - inherited);
            } else {
                drop(state);
            }
            // First, so that the block is not evicted for a debt that the surplus pays.
            charge.shrink_to(0);
            self.account.notify_evictable();
            write_ahead.inspect(|block| self.write_ahead(block));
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
        let weight = self.table.header(&state.ids, old).weight();
        if weight < missing {
            self.table.unfreeze(&state.ids, frozen);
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
        state.order.now = self.account.tick();
        let Metadata { hash, dataset, weight, lifetime, .. } = *metadata;
        let id = self.table.link(&mut state.ids, (hash, weight, lifetime), block, replaces);
        state.order.insert(id, self.table.header(&state.ids, id), dataset, backing);
        lifetime.inspect(|lifetime| self.schedule_expiry(state, id, lifetime.deadline));
        id
    }
}
