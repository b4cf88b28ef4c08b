//! Charging caches, and evicting from them.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use compact_str::CompactString;
use ebbpool_sync::atomic::Ordering::SeqCst;
use ebbpool_sync::atomic::fence;

use super::Engine;
use crate::error::Error;
use crate::lease::Revocation;
use crate::ledger::{Alert, Side, Take};
use crate::stats::telemetry;
use crate::storage::{AccountState, Accounts, Eviction, OwnCache, Purpose, Reclaim};

/// A thread spares leases this many times for each look at how long they have been spared.
const SPARINGS_PER_LOOK: u8 = 64;

thread_local! {
    static SPARINGS: Cell<u8> = const { Cell::new(0) };
}

/// How far a charge has had to go. Each is tried once eviction cannot make up what the last lacked.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Resort {
    /// The credit of work on other threads counts as used.
    SparingLeases,
    Exact,
    /// A load may use an earmark.
    Borrowing,
}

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
        let (mut evictable, mut resort) = (u64::MAX, Resort::SparingLeases);
        while let Err(room) = self.pay(bytes, &mut reclaimed.eviction, resort) {
            let allowed = match purpose {
                Purpose::Block | Purpose::Load => u64::MAX,
                Purpose::Unroll => self.ledger.layout().unroll.saturating_sub(self.ledger.unroll()),
            };
            let short = u64::try_from(i128::from(bytes.min(allowed)) - room).unwrap_or(0);
            let stored = self.ledger.storage().saturating_sub(reclaimed.eviction.bytes());
            if (1..=evictable.min(stored)).contains(&short) {
                // A failure is not final: something else may have been freed meanwhile.
                evictable = reclaimed.evict(short, true, Some(own)).err().unwrap_or(evictable);
            } else if resort == Resort::SparingLeases {
                resort = Resort::Exact;
            } else if resort == Resort::Exact && purpose == Purpose::Load {
                resort = Resort::Borrowing;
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
        let paid = self.pay(bytes, &mut Eviction::default(), Resort::Exact);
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
        self.note_gain(account);
    }

    /// [`note_evictable`](Self::note_evictable), for a caller that is ordered against evictions.
    #[inline]
    pub(super) fn note_gain(&self, account: &AccountState) {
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

    /// Revokes the leases that an eviction does not spare.
    #[inline]
    pub(super) fn revoke_before_evicting(&self) {
        if self.lease_threads.may_have_this_thread() {
            self.lock().revoke(Revocation::NotWorking);
        }
        if self.ledger.free(Side::Execution).has(Alert::Leases) {
            SPARINGS.set((SPARINGS.get() + 1) % SPARINGS_PER_LOOK);
            if SPARINGS.get() == 0 {
                self.lock().revoke_stale_leases();
            }
        }
    }

    /// Pays for `bytes` out of what was evicted and then out of free memory. If that falls short,
    /// nothing changes, and the error is what there was.
    fn pay(&self, bytes: u64, eviction: &mut Eviction, resort: Resort) -> Result<(), i128> {
        let (missing, borrows) =
            (bytes.saturating_sub(eviction.bytes()), resort == Resort::Borrowing);
        let (mut locked, mut has_revoked) = (None, false);
        loop {
            let free = self.ledger.free(Side::Storage);
            let mut room = i128::from(free.bytes()) + i128::from(eviction.bytes());
            let has_waiters = free.has(Alert::Waiters) && missing > 0;
            let lacks_credit = room < bytes.into() && free.has(Alert::Leases);
            if locked.is_none() && (has_waiters || (lacks_credit && resort >= Resort::Exact)) {
                locked.insert(self.lock()).revoke_leases();
                continue;
            }
            if locked.is_none() && lacks_credit && !std::mem::replace(&mut has_revoked, true) {
                self.revoke_before_evicting();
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
        self.refresh_gauges();
    }

    fn release_storage(&self, bytes: u64) {
        if bytes > 0 {
            self.ledger.remove_storage(bytes);
            if self.ledger.give(Side::Storage, bytes).has(Alert::Waiters) {
                self.review();
            }
            self.refresh_gauges();
        }
    }
}
