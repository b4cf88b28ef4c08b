//! Charging for the memory that a cache takes however few blocks it has.
//!
//! A pool's first caches are exempt, and so is a cache that is given only exact weights, whose user
//! answers for the bookkeeping.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ebbpool_pool::{Account, Purpose};

use super::Store;
use crate::Key;
use crate::charge::Charge;

/// What a cache takes once it has been used. It is charged until the cache is dropped.
const EMPTY_BYTES: u64 = 6 << 10;
/// The first page of each of its tables, and of its evictor's. They are freed when its last block leaves.
const TABLE_BYTES: u64 = 10 << 10;
/// The exempt caches take this part of the pool's storage...
const EXEMPT_SHARE: u64 = 32;
/// ...or are this many, if that is more.
const EXEMPT_CACHES: u64 = 8;
/// Empty caches cannot be evicted, so they are charged at most this part of the pool's storage.
const EMPTY_SHARE: u64 = 2;

pub(super) struct Footprint {
    /// What the cache is charged when it is empty, or `None` if it is exempt.
    empty_bytes: Option<u64>,
    /// Relaxed: it is written under the cache's lock, and only spares taking that.
    is_paid: AtomicBool,
}

impl Footprint {
    pub(super) fn of(account: &Account) -> Self {
        let (storage, earlier) = (account.pool().layout().storage, account.index() as u64);
        let exempt = EXEMPT_CACHES.max(storage / EXEMPT_SHARE / (EMPTY_BYTES + TABLE_BYTES));
        let empty_bytes = earlier.checked_sub(exempt).map(|charged| {
            if charged < storage / EMPTY_SHARE / EMPTY_BYTES { EMPTY_BYTES } else { 0 }
        });
        Self { empty_bytes, is_paid: AtomicBool::new(false) }
    }
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    #[inline]
    pub(crate) fn owes_footprint(&self) -> bool {
        self.footprint.empty_bytes.is_some() && !self.footprint.is_paid.load(Relaxed)
    }

    /// Call it before storing a block that is charged its bookkeeping. It may evict, but not from
    /// the `key`'s dataset, and a refusal does not stop the write.
    #[inline]
    pub(crate) fn pay_footprint(&self, key: &K) {
        if self.owes_footprint() {
            self.charge_footprint(self.dataset_of(key));
        }
    }

    #[cold]
    fn charge_footprint(&self, dataset: Option<u64>) {
        let bytes = self.footprint.empty_bytes.unwrap_or(0) + TABLE_BYTES;
        let missing = bytes - self.state.lock().footprint.bytes();
        let mut charge = Charge::new(&*self.account, Purpose::Block);
        if charge.grow(missing, &self.excluding(dataset, None)).is_ok() {
            let mut state = self.state.lock();
            let paid = missing.min(bytes - state.footprint.bytes());
            charge.spend(paid);
            state.footprint.take_over(paid);
            self.footprint.is_paid.store(state.footprint.bytes() == bytes, Relaxed);
        }
    }
}

impl<K, V> Store<K, V> {
    /// Frees the tables and returns their charge, if they are charged and have no block.
    #[inline]
    pub(super) fn free_empty_tables(&self) {
        if self.footprint.is_paid.load(Relaxed) {
            self.free_charged_tables();
        }
    }

    #[cold]
    fn free_charged_tables(&self) {
        let mut state = self.state.lock();
        let Some(garbage) = self.table.detach_if_empty(&mut state.ids) else { return };
        state.order.free_tables();
        let surplus =
            state.footprint.bytes().saturating_sub(self.footprint.empty_bytes.unwrap_or(0));
        let _refund = state.footprint.split(surplus);
        self.footprint.is_paid.store(false, Relaxed);
        drop(state);
        self.table.free(garbage);
    }
}
