//! From keys to their copies on disk, and the memory that this takes.

use std::borrow::Borrow;
use std::sync::Arc;

use ebbpool_pool::{Account, Purpose};
use ebbpool_sync::contain;

use super::copy::DiskCopy;
use super::deadlines::CopyDeadlines;
use super::shards::{Hashed, Shards};
use crate::charge::Charge;
use crate::table::KeyHash;

impl<K, V> Hashed for Arc<DiskCopy<K, V>> {
    fn key_hash(&self) -> KeyHash {
        self.hash
    }
}

/// Copies that have left the index. Drop this outside the lock: it drops their keys, frees their
/// space on disk, and then returns what they were charged.
#[must_use]
pub(crate) struct Detached<T> {
    copies: T,
    refund: Charge<Arc<Account>>,
}

impl<T> Detached<T> {
    /// Drops the copies. Returns the bytes that were freed, which are still charged.
    pub(crate) fn into_refund(self) -> Charge<Arc<Account>> {
        let Self { copies, refund } = self;
        contain(|| drop(copies));
        refund
    }
}

/// The blocks on disk. A key's copy leaves when the key is removed or replaced, or the disk evicts
/// the copy.
///
/// The index's memory is exempt, charged or owed. Its cache pays what is owed, or evicts copies.
pub(crate) struct DiskIndex<K, V> {
    copies: Shards<Arc<DiskCopy<K, V>>>,
    pub(crate) deadlines: CopyDeadlines<K, V>,
    disk_bytes: u64,
    /// What the blocks would be charged in memory.
    weight: u128,
    memory_bytes: u64,
    exempt_bytes: u64,
    charge: Charge<Arc<Account>>,
}

impl<K, V> DiskIndex<K, V> {
    pub(crate) fn new(account: Arc<Account>) -> Self {
        let charge = Charge::new(account, Purpose::Block);
        Self {
            copies: Shards::default(),
            deadlines: CopyDeadlines::default(),
            disk_bytes: 0,
            weight: 0,
            memory_bytes: 0,
            exempt_bytes: 0,
            charge,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.copies.len()
    }

    /// What the copies take of the disk's quota.
    pub(crate) fn disk_bytes(&self) -> u64 {
        self.disk_bytes
    }

    pub(crate) fn charged_bytes(&self) -> u64 {
        self.charge.bytes()
    }

    pub(crate) fn owed_bytes(&self) -> u64 {
        self.memory_bytes - self.exempt_bytes - self.charge.bytes()
    }

    /// How many bytes of blocks each byte of the index stands for: at least 1.
    pub(crate) fn leverage(&self) -> u64 {
        let leverage = self.weight / u128::from(self.memory_bytes.max(1));
        u64::try_from(leverage).unwrap_or(u64::MAX).max(1)
    }

    /// Takes over what it owes out of `funds`, which the account holds. Returns how much it took.
    pub(crate) fn pay(&mut self, funds: u64) -> u64 {
        let paid = funds.min(self.owed_bytes());
        self.charge.take_over(paid);
        paid
    }

    /// Gives up `bytes` of its charge, and owes them.
    pub(crate) fn borrow_back(&mut self, bytes: u64) -> Charge<Arc<Account>> {
        self.charge.split(bytes)
    }

    /// Some copies whose hashes are `first` or more, and the `first` of the next page.
    pub(crate) fn page(&self, first: u32) -> (Vec<Arc<DiskCopy<K, V>>>, Option<u32>) {
        let (copies, next) = self.copies.page(first);
        (copies.cloned().collect(), next)
    }

    #[inline]
    pub(crate) fn find<Q>(&self, hash: KeyHash, key: &Q) -> Option<Arc<DiskCopy<K, V>>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.copies.find(hash, |copy| copy.key.borrow() == key).cloned()
    }

    /// The first copy that has this hash and passes the test.
    #[inline]
    pub(crate) fn search(
        &self,
        hash: KeyHash,
        mut test: impl FnMut(&DiskCopy<K, V>) -> bool,
    ) -> Option<&Arc<DiskCopy<K, V>>> {
        self.copies.find(hash, |copy| test(copy))
    }

    pub(crate) fn has(&self, copy: &DiskCopy<K, V>) -> bool {
        self.search(copy.hash, |other| std::ptr::eq(other, copy)).is_some()
    }

    /// Adds the copy of a key that has none.
    pub(crate) fn add(&mut self, copy: Arc<DiskCopy<K, V>>) {
        self.disk_bytes += copy.block.stored_len();
        self.weight += u128::from(copy.weight);
        self.memory_bytes += copy.index_bytes;
        self.exempt_bytes += if copy.is_exempt { copy.index_bytes } else { 0 };
        copy.lifetime().inspect(|lifetime| self.deadlines.set(&copy, lifetime.get().deadline));
        self.copies.insert(copy);
    }

    pub(crate) fn remove(&mut self, copy: Arc<DiskCopy<K, V>>) -> Detached<Arc<DiskCopy<K, V>>> {
        if self.copies.remove(copy.hash, |other| Arc::ptr_eq(other, &copy)).is_some() {
            self.deadlines.remove(&copy);
            self.disk_bytes -= copy.block.stored_len();
            self.weight -= u128::from(copy.weight);
            self.memory_bytes -= copy.index_bytes;
        }
        self.detach(copy)
    }

    /// Removes every copy in one short step.
    pub(crate) fn clear(&mut self) -> Detached<impl Sized + use<K, V>> {
        (self.disk_bytes, self.weight, self.memory_bytes) = (0, 0, 0);
        let copies = (std::mem::take(&mut self.deadlines), std::mem::take(&mut self.copies));
        self.detach(copies)
    }

    /// Whichever copies have left, the exemption stays with those that remain.
    fn detach<T>(&mut self, copies: T) -> Detached<T> {
        self.exempt_bytes = self.exempt_bytes.min(self.memory_bytes);
        let surplus = self.charge.bytes().saturating_sub(self.memory_bytes - self.exempt_bytes);
        Detached { copies, refund: self.charge.split(surplus) }
    }
}
