//! Evicting on behalf of one request, from all caches together.

use std::cmp::Reverse;
use std::sync::Arc;

use ebbpool_sync::atomic::Ordering::SeqCst;
use ebbpool_sync::atomic::fence;
use smallvec::SmallVec;

use super::reclaim::Progress;
use super::{AccountState, Accounts, Demand, Reclaim};
use crate::ledger::Ledger;

/// Most pools have few caches, and an eviction should not allocate for them.
type Few<T> = SmallVec<[T; 4]>;

/// The account that asks for room, and what evicts its blocks for this call.
pub(crate) type OwnCache<'a> = (&'a Arc<AccountState>, &'a dyn Reclaim);

/// The evictions for one request. The evicted bytes still count as storage, so that nobody else
/// can take them.
#[derive(Default)]
pub(crate) struct Eviction(Progress);

impl Eviction {
    /// For an eviction of `bytes` that stands down if others have left it only `protected` storage.
    pub(crate) fn sparing(protected: u64, bytes: u64) -> Self {
        let precondition = if protected > 0 { protected + bytes } else { 0 };
        Self(Progress { precondition, ..Progress::default() })
    }

    /// What has been evicted and not used.
    #[inline]
    pub(crate) fn bytes(&self) -> u64 {
        self.0.bytes
    }

    #[inline]
    pub(crate) fn spend(&mut self, bytes: u64) {
        self.0.bytes -= bytes;
    }

    /// What it has claimed with [`Ledger::start_evicting`].
    #[inline]
    pub(crate) fn claimed(&self) -> u64 {
        self.0.claimed
    }

    /// Evicts at least `bytes` across all caches, or else nothing, and returns how many.
    ///
    /// A race can leave it with less; the caller then asks for the rest. The error is what could
    /// have been evicted, and is below `bytes`.
    pub(crate) fn evict(
        &mut self,
        (accounts, ledger): (&Accounts, &Ledger),
        bytes: u64,
        may_write: bool,
        own: Option<OwnCache<'_>>,
    ) -> Result<u64, u64> {
        let before = self.0.bytes;
        let result = match own {
            Some((account, cache)) if accounts.len() == 1 => cache.evict(&mut Demand {
                bytes,
                may_write,
                account,
                ledger,
                progress: &mut self.0,
            }),
            _ => self.evict_from_all((accounts, ledger), bytes, may_write, own),
        };
        match self.0.bytes - before {
            0 if !self.0.is_overtaken => Err(result.err().unwrap_or(0).min(bytes - 1)),
            evicted => Ok(evicted),
        }
    }

    fn evict_from_all(
        &mut self,
        (accounts, ledger): (&Accounts, &Ledger),
        bytes: u64,
        may_write: bool,
        own: Option<OwnCache<'_>>,
    ) -> Result<(), u64> {
        // Pairs with the fence after an unpin: we see the block, or the unpinner sees our alert.
        fence(SeqCst);
        let (members, progress) = (accounts.members(), &mut self.0);
        let alive: Few<_> = members
            .iter()
            .filter_map(|(account, cache)| Some((account, cache.upgrade()?)))
            .collect();
        let mut caches: Few<(&AccountState, &dyn Reclaim, u64)> = Few::new();
        for (account, cache) in &alive {
            let stand_in = own.filter(|(own, _)| Arc::ptr_eq(own, account));
            let cache = stand_in.map_or(&**cache, |(_, stand_in)| stand_in);
            let mut demand = Demand { bytes, may_write, account, ledger, progress };
            if alive.len() == 1 {
                return cache.evict(&mut demand);
            }
            caches.push((account, cache, cache.evictable(&demand)));
        }
        let total = caches.iter().map(|&(.., evictable)| evictable).fold(0, u64::saturating_add);
        if total < bytes {
            return Err(total);
        }
        caches.sort_by_key(|&(.., evictable)| Reverse(evictable));
        let goal = progress.bytes + bytes;
        let mut found = 0;
        for (account, cache, evictable) in caches {
            let bytes = goal.saturating_sub(progress.bytes).min(evictable);
            if bytes > 0
                && let Err(there) =
                    cache.evict(&mut Demand { bytes, may_write, account, ledger, progress })
            {
                found = there.saturating_add(found);
            }
        }
        if progress.bytes >= goal { Ok(()) } else { Err(found) }
    }
}
