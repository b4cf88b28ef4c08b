use std::cmp::Reverse;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use ebbpool_sync::Mutex;
use ebbpool_sync::atomic::Ordering::{Relaxed, SeqCst};
use ebbpool_sync::atomic::{AtomicUsize, fence};

use super::{AccountState, Purpose};
use crate::Evictions;
use crate::accounting::{InHand, Side};
use crate::pool::Shared;
use crate::report::telemetry;

/// How a cache gives memory back to its pool.
///
/// Both methods run on the thread that needs the room, with no lock of the pool held, and may
/// run on several threads at once. Do not call [`Account::charge`](crate::Account::charge) while
/// holding a lock that they take.
pub trait Reclaim: Send + Sync {
    /// How many bytes [`evict`](Self::evict) could free: exactly, if that is less than
    /// [`Demand::bytes`], and otherwise any estimate that is no less than the demand.
    ///
    /// It is called only when several caches share a pool; the one with the most yields first.
    fn evictable(&self, demand: &Demand<'_>) -> u64;

    /// Drops the shortest run of victims that totals [`Demand::bytes`], then reports them to
    /// [`Demand::repay`] and not to `Account::release`.
    ///
    /// # Errors
    ///
    /// If there is not that much, it evicts nothing and returns what there is.
    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64>;
}

/// What the pool asks of a [`Reclaim`].
pub struct Demand<'a> {
    bytes: u64,
    may_write: bool,
    account: &'a AccountState,
    repaid: &'a mut u64,
}

impl Demand<'_> {
    /// The least that is of any use.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether victims may be written to disk. If not, evict only blocks that need no I/O.
    #[inline]
    pub fn may_write(&self) -> bool {
        self.may_write
    }

    /// Hands the bytes of `blocks` dropped blocks straight to the request that needs them.
    ///
    /// # Panics
    ///
    /// If the cache's account holds fewer, before anything changes.
    #[track_caller]
    pub fn repay(&mut self, bytes: u64, blocks: u64) {
        self.account.debit(Purpose::Block, bytes);
        *self.repaid += bytes;
        self.account.counts.evictions.add(Evictions { blocks, bytes });
    }
}

impl std::fmt::Debug for Demand<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Demand")
            .field("bytes", &self.bytes)
            .field("may_write", &self.may_write)
            .finish()
    }
}

type Member = (Arc<AccountState>, Weak<dyn Reclaim>);

/// The caches of a pool.
#[derive(Default)]
pub(crate) struct Accounts {
    roll: Mutex<Roll>,
    /// Their number. Relaxed: a cache matters only once it has charged, which publishes it.
    count: AtomicUsize,
}

#[derive(Default, Clone)]
pub(crate) struct Roll {
    pub(crate) members: Arc<[Member]>,
    /// What was evicted from caches that have gone.
    pub(crate) past_evictions: Evictions,
}

impl Accounts {
    pub(crate) fn roll(&self) -> Roll {
        self.roll.lock().clone()
    }

    pub(super) fn add(&self, account: Arc<AccountState>, cache: Weak<dyn Reclaim>) {
        let mut roll = self.roll.lock();
        roll.members = roll.members.iter().cloned().chain([(account, cache)]).collect();
        self.count.store(roll.members.len(), Relaxed);
    }

    pub(super) fn remove(&self, account: &Arc<AccountState>) {
        let mut roll = self.roll.lock();
        let others = roll.members.iter().filter(|(member, _)| !Arc::ptr_eq(member, account));
        roll.members = others.cloned().collect();
        roll.past_evictions += account.counts.evictions.get();
        self.count.store(roll.members.len(), Relaxed);
    }
}

/// Bytes that were evicted for one request, and still count as storage so that nobody else can
/// take them. Dropping this frees whatever has not been used.
pub(crate) struct Proceeds<P: Deref<Target = Shared>> {
    pool: P,
    bytes: u64,
}

impl<P: Deref<Target = Shared>> Proceeds<P> {
    pub(crate) fn new(pool: P) -> Self {
        Self { pool, bytes: 0 }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Leaves `bytes` in storage for a new block.
    pub(super) fn spend(&mut self, bytes: u64) {
        self.bytes -= bytes;
    }

    pub(crate) fn into_execution(mut self) -> InHand {
        self.pool.ledger.storage().fetch_sub(self.bytes, Relaxed);
        std::mem::take(&mut self.bytes)
    }

    /// Evicts at least `bytes` across all caches, or else nothing. `own` is the account that
    /// asks, if one does, and its stand-in.
    ///
    /// A race can leave it with some but not all; the caller then asks for the rest. The error is
    /// what could have been evicted, and is below `bytes`.
    pub(crate) fn evict(
        &mut self,
        bytes: u64,
        may_write: bool,
        own: Option<(&Arc<AccountState>, &dyn Reclaim)>,
    ) -> Result<(), u64> {
        let before = self.bytes;
        let result = match own {
            Some((account, cache)) if self.pool.accounts.count.load(Relaxed) == 1 => {
                cache.evict(&mut self.demand(account, bytes, may_write))
            }
            _ => self.evict_from_all(bytes, may_write, own),
        };
        if self.bytes == before {
            return Err(result.err().unwrap_or(0).min(bytes - 1));
        }
        telemetry::evicted(&self.pool, self.bytes - before);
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
        let alive: Vec<_> = members
            .iter()
            .filter_map(|(account, cache)| Some((account, cache.upgrade()?)))
            .collect();
        let mut caches: Vec<(&AccountState, &dyn Reclaim, u64)> = Vec::with_capacity(alive.len());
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
        let goal = self.bytes + bytes;
        let mut found = 0;
        for (account, cache, evictable) in caches {
            let share = goal.saturating_sub(self.bytes).min(evictable);
            if share > 0
                && let Err(there) = cache.evict(&mut self.demand(account, share, may_write))
            {
                found = there.saturating_add(found);
            }
        }
        if self.bytes >= goal { Ok(()) } else { Err(found) }
    }

    fn demand<'a>(
        &'a mut self,
        account: &'a AccountState,
        bytes: u64,
        may_write: bool,
    ) -> Demand<'a> {
        Demand { bytes, may_write, account, repaid: &mut self.bytes }
    }
}

impl<P: Deref<Target = Shared>> Drop for Proceeds<P> {
    fn drop(&mut self) {
        self.pool.release_storage(self.bytes);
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
