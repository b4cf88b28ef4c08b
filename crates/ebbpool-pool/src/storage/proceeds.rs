//! Evicting on behalf of one request.

use std::cmp::Reverse;
use std::ops::Deref;
use std::sync::Arc;

use ebbpool_sync::atomic::Ordering::{AcqRel, Relaxed, Release, SeqCst};
use ebbpool_sync::atomic::fence;
use smallvec::SmallVec;

use super::{AccountState, Demand, Reclaim};
use crate::accounting::{InHand, Ledger, Side};
use crate::pool::Shared;
use crate::report::telemetry;

/// Most pools have few caches, and an eviction should not allocate for them.
type Few<T> = SmallVec<[T; 4]>;

/// What an eviction has come to so far.
#[derive(Default)]
pub(super) struct Haul {
    /// The bytes of the victims that are gone.
    pub(super) bytes: u64,
    /// The storage that must still be there, with no other eviction's claim on it, for this one to
    /// start; 0 if nothing is protected.
    precondition: u64,
    /// What it has added to the ledger's `leaving`.
    leaving: u64,
    overtaken: bool,
}

impl Haul {
    #[inline]
    pub(super) fn confirm(&mut self, ledger: &Ledger, bytes: u64) -> bool {
        if self.precondition > 0 && !self.overtaken {
            let bytes = bytes.min(ledger.storage().load(Relaxed));
            // Acquire: an eviction that no longer counts here has been taken off storage.
            let others = ledger.leaving().fetch_add(bytes, AcqRel);
            let unclaimed = ledger.storage().load(Relaxed).saturating_sub(others);
            self.overtaken = self.leaving == 0 && unclaimed < self.precondition;
            self.leaving += bytes;
        }
        !self.overtaken
    }
}

/// Bytes that were evicted for one request, and still count as storage so that nobody else can
/// take them. Dropping this frees whatever has not been used.
pub(crate) struct Proceeds<P: Deref<Target = Shared>> {
    pool: P,
    haul: Haul,
}

impl<P: Deref<Target = Shared>> Proceeds<P> {
    pub(crate) fn new(pool: P) -> Self {
        Self { pool, haul: Haul::default() }
    }

    /// For an eviction of `bytes` that stands down if others have left it only `protected` storage.
    pub(crate) fn sparing(pool: P, protected: u64, bytes: u64) -> Self {
        let precondition = if protected > 0 { protected + bytes } else { 0 };
        Self { pool, haul: Haul { precondition, ..Haul::default() } }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.haul.bytes
    }

    /// Leaves `bytes` in storage for a new block.
    pub(super) fn spend(&mut self, bytes: u64) {
        self.haul.bytes -= bytes;
    }

    pub(crate) fn into_execution(mut self) -> InHand {
        self.pool.ledger.storage().fetch_sub(self.haul.bytes, Relaxed);
        std::mem::take(&mut self.haul.bytes)
    }

    /// Evicts at least `bytes` across all caches, or else nothing. `own` is the account that
    /// asks, if one does, and its stand-in.
    ///
    /// A race can leave it with less; the caller then asks for the rest. The error is
    /// what could have been evicted, and is below `bytes`.
    pub(crate) fn evict(
        &mut self,
        bytes: u64,
        may_write: bool,
        own: Option<(&Arc<AccountState>, &dyn Reclaim)>,
    ) -> Result<(), u64> {
        let before = self.haul.bytes;
        let result = match own {
            Some((account, cache)) if self.pool.accounts.len() == 1 => {
                cache.evict(&mut self.demand(account, bytes, may_write))
            }
            _ => self.evict_from_all(bytes, may_write, own),
        };
        if self.haul.overtaken {
            return Ok(());
        }
        if self.haul.bytes == before {
            return Err(result.err().unwrap_or(0).min(bytes - 1));
        }
        telemetry::evicted(&self.pool, self.haul.bytes - before);
        Ok(())
    }

    fn evict_from_all(
        &mut self,
        bytes: u64,
        may_write: bool,
        own: Option<(&Arc<AccountState>, &dyn Reclaim)>,
    ) -> Result<(), u64> {
        // Pairs with the fence in `notify_evictable`.
        fence(SeqCst);
        let members = self.pool.accounts.roll().members;
        let alive: Few<_> = members
            .iter()
            .filter_map(|(account, cache)| Some((account, cache.upgrade()?)))
            .collect();
        let mut caches: Few<(&AccountState, &dyn Reclaim, u64)> = Few::new();
        for (account, cache) in &alive {
            let stand_in = own.filter(|(own, _)| Arc::ptr_eq(own, account));
            let cache = stand_in.map_or(&**cache, |(_, stand_in)| stand_in);
            if alive.len() == 1 {
                return cache.evict(&mut self.demand(account, bytes, may_write));
            }
            caches.push((account, cache, cache.evictable(&self.demand(account, bytes, may_write))));
        }
        let total = caches.iter().map(|&(.., evictable)| evictable).fold(0, u64::saturating_add);
        if total < bytes {
            return Err(total);
        }
        caches.sort_by_key(|&(.., evictable)| Reverse(evictable));
        let goal = self.haul.bytes + bytes;
        let mut found = 0;
        for (account, cache, evictable) in caches {
            let share = goal.saturating_sub(self.haul.bytes).min(evictable);
            if share > 0
                && let Err(there) = cache.evict(&mut self.demand(account, share, may_write))
            {
                found = there.saturating_add(found);
            }
        }
        if self.haul.bytes >= goal { Ok(()) } else { Err(found) }
    }

    fn demand<'a>(
        &'a mut self,
        account: &'a AccountState,
        bytes: u64,
        may_write: bool,
    ) -> Demand<'a> {
        Demand { bytes, may_write, account, ledger: &self.pool.ledger, haul: &mut self.haul }
    }
}

impl<P: Deref<Target = Shared>> Drop for Proceeds<P> {
    fn drop(&mut self) {
        self.pool.release_storage(self.haul.bytes);
        if self.haul.leaving > 0 {
            self.pool.ledger.leaving().fetch_sub(self.haul.leaving, Release);
            self.pool.heed(self.pool.ledger.meet());
        }
    }
}

impl Shared {
    /// Pays as much debt as eviction can, from protected storage too.
    pub(crate) fn evict_debt(&self, may_write: bool) {
        let mut evictable = u64::MAX;
        loop {
            let debt = self.ledger.free(Side::Storage).bytes().min(0).unsigned_abs();
            let bytes = debt.min(evictable).min(self.ledger.storage().load(Relaxed));
            if bytes == 0 {
                return;
            }
            if let Err(found) = Proceeds::new(self).evict(bytes, may_write, None) {
                evictable = found;
            }
        }
    }
}
