//! Keeping the index of blocks on disk in step with the disk, the blocks in memory and the budget.
//!
//! The disk decides what it evicts, and tells the cache afterwards. So the index may hold a copy
//! that is gone, and a reader of that copy gets a miss. The disk's lock is taken inside the
//! cache's, and never the other way round.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ebbpool_disk::EvictionListener;
use ebbpool_pool::{Account, Demand, Purpose};
use ebbpool_sync::contain;
use smallvec::SmallVec;

use super::{Handle, State, Store};
use crate::charge::Charge;
use crate::expiry::{SharedLifetime, Time};
use crate::order::{Backing, Request};
use crate::table::{KeyHash, Pin};
use crate::tier::{Detached, DiskCopy, PinnedCopy};
use crate::{BlockId, Key, StorageLevel};

/// The most copies that are evicted before the lock is released.
pub(super) const BATCH: usize = 128;
/// The index is charged at most this part of the pool's storage.
const INDEX_SHARE: u64 = 2;
/// How many bytes are written ahead for each byte that is evicted without leave to write.
const WRITE_AHEAD: u64 = 2;

/// Copies on their way out of the lock. They go to [`drop_copies`].
pub(crate) type Copies<K, V> = SmallVec<[Detached<Arc<DiskCopy<K, V>>>; 1]>;

pub(crate) fn drop_copies<K, V>(copies: Copies<K, V>) {
    copies.into_iter().for_each(|copy| drop(copy.into_refund()));
}

impl<K: Key, V: Send + Sync + 'static> EvictionListener for Store<K, V> {
    fn evicted(&self, tag: u32) {
        let mut gone = Copies::new();
        self.forget_evicted(&mut self.state.lock(), tag.into(), &mut gone);
        drop_copies(gone);
    }

    fn expire(&self) -> bool {
        self.expire_copies()
    }
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    /// Pins the copy of a key that is being replaced, so that the new value's write does not evict
    /// it and then fail.
    pub(crate) fn pin_copy(&self, hash: KeyHash, key: &K) -> Option<PinnedCopy<K, V>> {
        let copy = self.state.lock().disk_index.find(hash, key);
        PinnedCopy::new(copy?)
    }

    /// Charges for a place in the index, as far as it can, evicting if it must.
    pub(crate) fn charge_for(&self, copy: &DiskCopy<K, V>) -> Charge<&Account> {
        self.expire_copies();
        let mut charge = Charge::new(&*self.account, Purpose::Block);
        let limit = self.pool.layout().storage / INDEX_SHARE;
        if !copy.is_exempt && self.state.lock().disk_index.charged_bytes() < limit {
            _ = charge.grow(copy.index_bytes, &self.excluding(None, None));
        }
        charge
    }

    /// Adds the copy of a key that has none, and whose block in memory is `resident`. The caller
    /// then [settles](Self::settle_index) the index.
    pub(crate) fn add_copy(
        &self,
        state: &mut State<K, V>,
        copy: Arc<DiskCopy<K, V>>,
        resident: Option<BlockId>,
        gone: &mut Copies<K, V>,
    ) {
        self.note_disk_use();
        self.forget_evicted(state, copy.hash, gone);
        // A block that is written ahead may be evicted, and so written, at the same time.
        let is_second = resident.is_some_and(|id| state.order.backing(id) == Backing::Written);
        let is_cleared = resident.is_some_and(|id| state.order.is_being_cleared(id));
        // If the disk evicts the copy after this check, the listener will find it in the index.
        if is_second || is_cleared || copy.block.is_evicted() {
            gone.push(state.disk_index.remove(copy));
        } else {
            state.has_had_expiry |= copy.lifetime().is_some();
            state.disk_index.add(copy);
            self.announce_copy_expiry(state);
            resident.inspect(|&id| state.order.set_backing(id, Backing::Written));
        }
    }

    /// Pays what the index owes out of `funds`, which the account holds, and returns what it paid.
    /// If they fall short it evicts the coldest copies, but never the last.
    pub(crate) fn settle_index(
        &self,
        state: &mut State<K, V>,
        funds: u64,
        gone: &mut Copies<K, V>,
    ) -> u64 {
        let paid = state.disk_index.pay(funds);
        self.evict_owed(state, (1, None), gone);
        paid
    }

    /// [`settle_index`](Self::settle_index) out of the bytes that a victim has `freed`.
    ///
    /// Memory is short, so the index grows only while it is smaller than the blocks in memory, and
    /// otherwise shrinks. A quarter of the bytes is always left for the request, so blocks that are
    /// hardly larger than their place in the index do not make it grow.
    pub(super) fn settle_index_with_victim(
        &self,
        state: &mut State<K, V>,
        freed: u64,
        gone: &mut Copies<K, V>,
    ) -> u64 {
        let may_grow = state.disk_index.charged_bytes() <= state.order.bytes;
        let paid = self.settle_index(state, if may_grow { freed / 4 * 3 } else { 0 }, gone);
        if !may_grow && state.disk_index.len() > 1 {
            self.evict_copy(state, gone);
        }
        paid
    }

    /// Writes a block that is in memory. A failure, or a panic in the key's code, gives `None`.
    pub(super) fn write_resident(&self, pin: &Pin<K, V>) -> Option<Arc<DiskCopy<K, V>>> {
        let ((key, value), header) = (pin.content(), pin.header());
        let lifetime =
            header.expires().then(|| self.table.with_lifetime(pin.id(), SharedLifetime::get));
        let metadata = (header.weight(), StorageLevel::MemoryAndDisk, lifetime);
        let write = || self.tier()?.write((key.clone(), header.hash()), value, metadata);
        contain(write)?.ok()
    }

    /// Returns whether a victim has to be written first. If it has a copy, that becomes the only one.
    #[inline]
    pub(super) fn needs_write(&self, state: &State<K, V>, victim: BlockId) -> bool {
        match state.order.backing(victim) {
            Backing::None => false,
            Backing::Unwritten => true,
            Backing::Written => !self.rely_on_copy(state, victim),
        }
    }

    /// Makes a victim's copy the only one. Returns false if the disk has evicted it.
    #[inline(never)]
    fn rely_on_copy(&self, state: &State<K, V>, victim: BlockId) -> bool {
        // Without the key: taking another's copy for ours costs at most a miss.
        let mut has_copy = false;
        state.disk_index.search(self.table.header(&state.ids, victim).hash(), |copy| {
            copy.block.set_redundant(false);
            has_copy |= !copy.block.is_evicted();
            false
        });
        has_copy
    }

    /// Notes that a request which may not write has evicted a block that may go to disk.
    ///
    /// More such requests are likely, and they drop what has no copy. So for a while blocks are
    /// written as soon as they are stored.
    pub(super) fn expect_drops(&self, state: &mut State<K, V>, weight: u64) {
        let bytes = state.write_ahead.saturating_add(weight.saturating_mul(WRITE_AHEAD));
        state.write_ahead = bytes.min(self.pool.layout().storage);
    }

    /// Gives a copy to a block that has just been stored.
    #[cold]
    pub(crate) fn write_ahead(&self, block: &Handle<K, V>) {
        let pin = Handle::pin(block);
        let Some(copy) = self.write_resident(pin) else { return };
        let (mut charge, mut gone) = (self.charge_for(&copy), Copies::new());
        let mut state = self.state.lock();
        if pin.header().is_live() {
            self.add_copy(&mut state, copy, Some(pin.id()), &mut gone);
            charge.spend(self.settle_index(&mut state, charge.bytes(), &mut gone));
        } else {
            gone.push(state.disk_index.remove(copy));
        }
        drop(state);
        drop_copies(gone);
        self.account.notify_evictable();
    }

    /// Notes that a block has been written or read, which keeps the index warm.
    pub(crate) fn note_disk_use(&self) {
        self.tier.as_ref().inspect(|tier| tier.last_use.store(self.account.now(), Relaxed));
    }

    /// The time by which the index competes with other caches' blocks, if `request` can take any of
    /// it. A byte of it keeps many bytes of blocks, so it ages that many times more slowly.
    pub(super) fn index_rank(&self, state: &State<K, V>, request: &Request) -> Option<u64> {
        let tier = self.tier.as_ref().filter(|_| state.evictable_index_bytes(request) > 0)?;
        let now = self.account.now();
        let age = now.saturating_sub(tier.last_use.load(Relaxed));
        Some((now - age / state.disk_index.leverage()).max(1))
    }

    /// Evicts copies until the index is charged `bytes` less, for a request that the blocks in
    /// memory cannot meet. Returns the bytes that were freed, which are still charged: none if the
    /// pool does not confirm them. The error is all that the index could give.
    #[cold]
    pub(super) fn shrink_index(
        &self,
        bytes: u64,
        request: &Request,
        demand: &mut Demand<'_>,
    ) -> Result<u64, u64> {
        let Some(tier) = &self.tier else { return Err(0) };
        let now = self.now_if_copy_due();
        let mut state = self.state.lock();
        let evictable = state.evictable_index_bytes(request);
        if evictable < bytes {
            return Err(evictable);
        }
        if !demand.confirm(bytes) {
            return Ok(0);
        }
        // The index owes these bytes from now on, so no other request can count on them.
        let mut taken = state.disk_index.borrow_back(bytes);
        loop {
            let mut gone = Copies::new();
            let has_more = self.evict_owed(&mut state, (0, now), &mut gone);
            drop(state);
            drop_copies(gone);
            if !has_more {
                break;
            }
            state = self.state.lock();
        }
        if demand.may_write() {
            tier.area.trim();
        }
        taken.spend(bytes);
        Ok(bytes)
    }

    /// Evicts a batch of copies, until the index owes nothing or has only `kept` left. Copies that
    /// readers have pinned stay owed, and those that have expired by `now` go first. Returns whether
    /// another batch is needed.
    fn evict_owed(
        &self,
        state: &mut State<K, V>,
        (kept, now): (usize, Option<Time>),
        gone: &mut Copies<K, V>,
    ) -> bool {
        (0..BATCH).all(|_| {
            let index = &state.disk_index;
            index.owed_bytes() > 0
                && index.len() > kept
                && (now.is_some_and(|now| self.expire_copy(state, now, gone))
                    || self.evict_copy(state, gone))
        })
    }

    /// Evicts this cache's coldest copy, unless all are pinned. It does no I/O.
    fn evict_copy(&self, state: &mut State<K, V>, gone: &mut Copies<K, V>) -> bool {
        let tag = self.tier.as_ref().and_then(|tier| tier.area.evict_one());
        tag.inspect(|&tag| self.forget_evicted(state, tag.into(), gone)).is_some()
    }

    /// Removes the copies with this hash that the disk has evicted.
    fn forget_evicted(&self, state: &mut State<K, V>, hash: KeyHash, gone: &mut Copies<K, V>) {
        let evicted = |state: &State<K, V>| {
            state.disk_index.search(hash, |copy| copy.block.is_evicted()).cloned()
        };
        while let Some(copy) = evicted(state) {
            let resident = self.resident(state, &copy);
            state.disk_evictions += 1;
            gone.push(state.forget_copy(copy, resident));
        }
    }

    /// The block in memory of a copy's key.
    pub(super) fn resident(&self, state: &State<K, V>, copy: &DiskCopy<K, V>) -> Option<BlockId> {
        contain(|| self.table.find(&state.ids, copy.hash, &copy.key)).flatten()
    }
}

impl<K, V> State<K, V> {
    /// Takes an evicted copy out of the index. Its key's block in memory is `resident`.
    pub(super) fn forget_copy(
        &mut self,
        copy: Arc<DiskCopy<K, V>>,
        resident: Option<BlockId>,
    ) -> Detached<Arc<DiskCopy<K, V>>> {
        if let Some(id) = resident.filter(|&id| self.order.backing(id) == Backing::Written) {
            self.order.set_backing(id, Backing::Unwritten);
        }
        self.disk_index.remove(copy)
    }

    /// What a request can take from the index. A block of a dataset leaves it as much as the blocks
    /// in memory have, since the rest of that dataset is on disk.
    pub(super) fn evictable_index_bytes(&self, request: &Request) -> u64 {
        let kept = if request.dataset.is_some() { self.order.bytes } else { 0 };
        self.disk_index.charged_bytes().saturating_sub(kept)
    }

    /// Whether a block that is being stored should be written at once.
    #[inline]
    pub(crate) fn takes_write_ahead(&mut self, block: BlockId, weight: u64) -> bool {
        let wanted = self.write_ahead > 0 && self.order.backing(block) == Backing::Unwritten;
        if wanted {
            self.write_ahead = self.write_ahead.saturating_sub(weight.max(1));
        }
        wanted
    }

    /// Notes that a block has been read back into memory. Its copy is then the first to go when the
    /// disk is full, unless blocks are being written ahead and would be dropped without one.
    pub(crate) fn mark_redundant(&self, copy: &DiskCopy<K, V>) {
        copy.block.set_redundant(self.write_ahead == 0);
    }
}
