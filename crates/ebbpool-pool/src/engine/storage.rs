//! Charging caches, and evicting from them.

use std::ops::Deref;
use std::sync::{Arc, Weak};

use compact_str::CompactString;
use ebbpool_sync::atomic::Ordering::SeqCst;
use ebbpool_sync::atomic::fence;

use super::Engine;
use crate::error::Error;
use crate::ledger::{Alert, Side, Take};
use crate::stats::telemetry;
use crate::storage::{AccountState, Accounts, Eviction, OwnCache, Purpose, Reclaim};

/// Bytes that were evicted for one request. Dropping this frees whatever has not been used.
pub(super) struct Reclaimed<E: Deref<Target = Engine>> {
    engine: E,
    eviction: Eviction,
}

impl<E: Deref<Target = Engine>> Reclaimed<E> {
    pub(super) fn new(engine: E, eviction: Eviction) -> Self {
        Self { engine, eviction }
    }

    /// See [`Eviction::evict`].
    pub(super) fn evict(
        &mut self,
        bytes: u64,
        may_write: bool,
        own: Option<OwnCache<'_>>,
    ) -> Result<(), u64> {
        let Engine { accounts, ledger, config, .. } = &*self.engine;
        let evicted = self.eviction.evict((accounts, ledger), bytes, may_write, own)?;
        if evicted > 0 {
            telemetry::evicted(&config.name, evicted);
        }
        Ok(())
    }

    /// Takes the bytes off storage. The caller has to grant them or free them.
    pub(super) fn into_execution(mut self) -> u64 {
        let bytes = self.eviction.bytes();
        self.engine.ledger.remove_storage(bytes);
        self.eviction.spend(bytes);
        bytes
    }
}

impl<E: Deref<Target = Engine>> Drop for Reclaimed<E> {
    fn drop(&mut self) {
        self.engine.release_storage(self.eviction.bytes());
        if self.eviction.claimed() > 0 {
            self.engine.ledger.finish_evicting(self.eviction.claimed());
            if self.engine.ledger.synchronize().has(Alert::Waiters) {
                self.engine.review();
            }
        }
    }
}

impl Engine {
    pub(crate) fn open_account(
        &self,
        name: CompactString,
        cache: Weak<dyn Reclaim>,
    ) -> Arc<AccountState> {
        self.accounts.open(name, cache)
    }

    /// Frees whatever the account still holds.
    pub(crate) fn close_account(&self, account: &Arc<AccountState>) {
        self.accounts.close(account);
        self.finish_unroll(account, account.held_for(Purpose::Unroll));
        self.release_blocks(account, account.held());
    }

    #[inline]
    pub(crate) fn accounts(&self) -> &Accounts {
        &self.accounts
    }

    pub(crate) fn set_eviction_may_block(&self, account: &AccountState, may_block: bool) {
        self.accounts.set_may_block(account, may_block);
    }

    pub(crate) fn eviction_may_block(&self) -> bool {
        self.accounts.may_block()
    }

    /// Charges a cache from free memory, then by evicting, and then for a load by borrowing.
    pub(crate) fn charge(
        &self,
        own: OwnCache<'_>,
        bytes: u64,
        purpose: Purpose,
    ) -> Result<(), Error> {
        let mut reclaimed = Reclaimed::new(self, Eviction::default());
        let (mut evictable, mut borrows) = (u64::MAX, false);
        while let Err(room) = self.pay(bytes, &mut reclaimed.eviction, borrows) {
            let allowed = match purpose {
                Purpose::Block | Purpose::Load => u64::MAX,
                Purpose::Unroll => self.ledger.layout().unroll.saturating_sub(self.ledger.unroll()),
            };
            let short = u64::try_from(i128::from(bytes.min(allowed)) - room).unwrap_or(0);
            let stored = self.ledger.storage().saturating_sub(reclaimed.eviction.bytes());
            if (1..=evictable.min(stored)).contains(&short) {
                // A failure is not final: something else may have been freed meanwhile.
                evictable = reclaimed.evict(short, true, Some(own)).err().unwrap_or(evictable);
            } else if purpose == Purpose::Load && !borrows {
                borrows = true;
            } else {
                return Err(self.refuse_cache(own.0, bytes, room.try_into().unwrap_or(0)));
            }
        }
        self.credit(own.0, bytes, purpose);
        Ok(())
    }

    pub(crate) fn charge_if_free(
        &self,
        account: &AccountState,
        bytes: u64,
        purpose: Purpose,
    ) -> bool {
        let paid = self.pay(bytes, &mut Eviction::default(), false);
        paid.map(|()| self.credit(account, bytes, purpose)).is_ok()
    }

    #[track_caller]
    pub(crate) fn release_blocks(&self, account: &AccountState, bytes: u64) {
        account.debit(Purpose::Block, bytes);
        self.release_storage(bytes);
    }

    #[track_caller]
    pub(crate) fn finish_unroll(&self, account: &AccountState, bytes: u64) {
        account.debit(Purpose::Unroll, bytes);
        self.ledger.remove_unroll(bytes);
        account.credit(Purpose::Block, bytes);
    }

    /// Follows up a block's becoming evictable: it may pay debt, or serve a waiter.
    #[inline]
    pub(crate) fn note_evictable(&self, account: &AccountState) {
        // Pairs with the fence before an eviction: that sees the block, or we see why it was tried.
        fence(SeqCst);
        self.accounts.note_gain(account);
        if self.ledger.free(Side::Storage).debt() > 0 {
            self.evict_debt(false);
        }
        if self.ledger.free(Side::Execution).has(Alert::Waiters) {
            self.lock().queue().note_unpin();
        }
    }

    /// Pays as much debt as eviction can, from protected storage too.
    #[cold]
    pub(super) fn evict_debt(&self, may_write: bool) {
        let mut evictable = u64::MAX;
        loop {
            let debt = self.ledger.free(Side::Storage).debt();
            let bytes = debt.min(evictable).min(self.ledger.storage());
            if bytes == 0 {
                return;
            }
            if let Err(found) =
                Reclaimed::new(self, Eviction::default()).evict(bytes, may_write, None)
            {
                evictable = found;
            }
        }
    }

    /// Evicts `bytes`, or as many as it can, without I/O. Returns whether there were any.
    pub(crate) fn evict_up_to(&self, bytes: u64) -> bool {
        let evict = |bytes| Reclaimed::new(self, Eviction::default()).evict(bytes, false, None);
        let bytes = bytes.min(self.ledger.storage());
        bytes > 0 && evict(bytes).err().is_none_or(|found| found > 0 && evict(found).is_ok())
    }

    /// Pays for `bytes` out of what was evicted and then out of free memory, using an earmark if it
    /// `borrows`. If that falls short, nothing changes, and the error is what there was.
    fn pay(&self, bytes: u64, eviction: &mut Eviction, borrows: bool) -> Result<(), i128> {
        let missing = bytes.saturating_sub(eviction.bytes());
        let mut locked = None;
        loop {
            let free = self.ledger.free(Side::Storage);
            let mut room = i128::from(free.bytes()) + i128::from(eviction.bytes());
            let has_waiters = free.has(Alert::Waiters) && missing > 0;
            if locked.is_none() && (has_waiters || (room < bytes.into() && free.has(Alert::Leases)))
            {
                locked.insert(self.lock()).revoke_leases();
                continue;
            }
            if let Some(locked) = locked.as_mut().filter(|_| has_waiters) {
                let pool = self.figures_to_evict(self.ledger.load().0, free);
                room -= i128::from(locked.queue().kept_from_storage(&pool, borrows));
                if borrows {
                    locked.queue().note_load(&pool);
                }
            }
            if room < bytes.into() {
                return Err(room);
            }
            if missing == 0 {
                eviction.spend(bytes);
                return Ok(());
            }
            let take = Take { locked: locked.is_some(), leaving: 0 };
            if self.ledger.take(Side::Storage, missing, take) {
                eviction.spend(bytes - missing);
                self.reports.note_storage(self.ledger.add_storage(missing));
                // More storage may lower every cap. Letting go of the lock checks that too.
                let alerts = self.ledger.synchronize();
                if locked.is_none() {
                    self.after_rise(alerts);
                }
                return Ok(());
            }
        }
    }

    fn credit(&self, account: &AccountState, bytes: u64, purpose: Purpose) {
        account.credit(purpose, bytes);
        if purpose == Purpose::Unroll {
            self.ledger.add_unroll(bytes);
        }
    }

    fn release_storage(&self, bytes: u64) {
        if bytes > 0 {
            self.ledger.remove_storage(bytes);
            if self.ledger.give(Side::Storage, bytes).has(Alert::Waiters) {
                self.review();
            }
        }
    }
}
