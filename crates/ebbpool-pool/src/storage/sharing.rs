//! Spreading one eviction over several caches, coldest blocks first.

use std::sync::Arc;

use ebbpool_sync::Round;
use ebbpool_sync::atomic::Ordering::SeqCst;
use ebbpool_sync::atomic::fence;
use smallvec::SmallVec;

use super::accounts::Member;
use super::ranking::{CacheId, LAST};
use super::reclaim::Progress;
use super::{AccountState, Accounts, Demand, Reclaim};
use crate::ledger::Ledger;

/// A cache yields at most this part of its bytes before it is compared with the others again.
const SLICES: u64 = 32;

/// The account that asks for room, and what evicts its blocks for this call.
pub(crate) type OwnCache<'a> = (&'a Arc<AccountState>, &'a dyn Reclaim);

/// One all-or-nothing eviction.
///
/// What the `own` cache answers holds only for this call, so it is kept out of the ranking.
pub(super) struct Sharing<'a> {
    pub(super) accounts: &'a Accounts,
    pub(super) ledger: &'a Ledger,
    pub(super) may_write: bool,
    pub(super) own: Option<OwnCache<'a>>,
    pub(super) progress: &'a mut Progress,
}

/// The cache that yields next.
enum Choice<'a> {
    Own(OwnCache<'a>),
    Other(Member),
}

impl Choice<'_> {
    fn parts(&self) -> (&AccountState, Option<&dyn Reclaim>) {
        match self {
            Self::Own((account, cache)) => (account, Some(*cache)),
            Self::Other(member) => (&member.account, member.cache.as_deref()),
        }
    }
}

impl<'a> Sharing<'a> {
    /// The error is the most that could have been evicted.
    #[inline]
    pub(super) fn evict(&mut self, bytes: u64) -> Result<(), u64> {
        match self.own {
            Some((account, cache)) if self.accounts.len() == 1 => {
                cache.evict(&mut self.demand(account, bytes))
            }
            _ => self.evict_by_rank(bytes),
        }
    }

    fn evict_by_rank(&mut self, bytes: u64) -> Result<(), u64> {
        // Pairs with the fence after an unpin: we see the block, or the unpinner sees our alert.
        fence(SeqCst);
        let goal = self.progress.bytes.saturating_add(bytes);
        let (mut is_counted, mut exhausted) = (false, SmallVec::<[CacheId; 4]>::new());
        while self.progress.bytes < goal && !self.progress.is_overtaken {
            let (choice, is_alone) = self.choose(&exhausted).ok_or(0_u64)?;
            let (account, cache) = choice.parts();
            let wanted = goal - self.progress.bytes;
            let slice =
                if is_alone { wanted } else { wanted.min(account.held().div_ceil(SLICES).max(1)) };
            // A cache's own eviction is all or nothing, so one that covers the rest needs no count.
            let mut outcome = Err(slice);
            if is_counted || slice == wanted {
                outcome = self.take(account, cache, slice);
            }
            let Err(there) = outcome else { continue };
            if self.accounts.len() == 1 {
                return Err(there);
            }
            if !std::mem::replace(&mut is_counted, true) {
                self.count(wanted)?;
                if slice < wanted {
                    continue;
                }
            }
            if self.take_all(account, cache, there.min(slice - 1)) == 0 {
                exhausted.push(account.id);
            }
        }
        Ok(())
    }

    /// Has a cache evict `bytes`. The error is what it has, which is less.
    fn take(
        &mut self,
        account: &AccountState,
        cache: Option<&dyn Reclaim>,
        bytes: u64,
    ) -> Result<(), u64> {
        let (held, before) = (account.held(), self.progress.bytes);
        let outcome = cache.ok_or(0_u64)?.evict(&mut self.demand(account, bytes));
        let evicted = self.progress.bytes - before;
        if evicted > 0 {
            account.age.note_eviction(evicted, held);
            // What it answered while victims were on their way out may have been too little.
            self.accounts.note_change(account);
        }
        if evicted > 0 || self.progress.is_overtaken {
            Ok(())
        } else {
            Err(outcome.err().unwrap_or(0))
        }
    }

    /// Evicts what a cache has, which is at most `bytes`. Returns 0 if that is nothing.
    fn take_all(
        &mut self,
        account: &AccountState,
        cache: Option<&dyn Reclaim>,
        mut bytes: u64,
    ) -> u64 {
        while bytes > 0
            && let Err(there) = self.take(account, cache, bytes)
        {
            bytes = there.min(bytes - 1);
        }
        bytes
    }

    /// The cache with the coldest block, and whether no other seems to have any.
    fn choose(&self, exhausted: &[CacheId]) -> Option<(Choice<'a>, bool)> {
        let own = self.own.filter(|(account, _)| !exhausted.contains(&account.id));
        let own = own.map(|own @ (account, cache)| (account.age.rank(cache.coldest()), own));
        let own_rank = own.map_or(LAST, |(rank, _)| rank);
        // An expired block makes its cache the coldest, without any call on it.
        let (mut round, mut has_expired) = (Round::default(), own_rank == 0);
        loop {
            let mut registry = self.accounts.registry.lock();
            let own_id = self.own.map(|(account, _)| account.id);
            if !has_expired && let Some(id) = registry.expiring.next(&mut round, own_id) {
                let member = registry.watch(id);
                drop(registry);
                has_expired = self.refresh(&member) == Some(0);
                continue;
            }
            let others = registry.ranking.coldest_first();
            let mut others = others.filter(|&(_, id)| !self.is_own(id) && !exhausted.contains(&id));
            let (first, second) = (others.next(), others.next());
            let Some((_, id)) = first.filter(|&(rank, _)| own.is_none() || rank < own_rank) else {
                return Some((Choice::Own(own?.1), first.is_none_or(|(rank, _)| rank == LAST)));
            };
            drop(others);
            let member = registry.watch(id);
            drop(registry);
            let rival = second.map_or(LAST, |(rank, _)| rank).min(own_rank);
            if (own.is_none() && second.is_none())
                || self.refresh(&member).is_none_or(|rank| rank <= rival)
            {
                return Some((Choice::Other(member), rival == LAST));
            }
        }
    }

    /// Asks a cache for its rank. `None` if the answer may be out of date already.
    fn refresh(&self, member: &Member) -> Option<u64> {
        let rank =
            member.cache.as_ref().map_or(LAST, |cache| member.account.age.rank(cache.coldest()));
        let asked = (member.account.id, member.version);
        self.accounts.registry.lock().ranking.set_rank(asked, rank).then_some(rank)
    }

    /// Checks that the caches could yield `bytes` between them. The error is the most that they could.
    fn count(&mut self, bytes: u64) -> Result<(), u64> {
        // The bytes of the caches whose answers the ranking does not keep.
        let mut unranked =
            self.own.map_or(0, |(account, cache)| cache.evictable(&self.demand(account, bytes)));
        for has_limit in [false, true] {
            let (mut found, mut first) = (unranked, 0);
            while found < bytes
                && let Some(member) = self.next_member(has_limit, first)
            {
                first = member.account.id + 1;
                let (evictable, is_kept) = self.ask(&member, bytes - found);
                found = found.saturating_add(evictable);
                unranked =
                    unranked.saturating_add(if is_kept || has_limit { 0 } else { evictable });
            }
            if found >= bytes {
                return Ok(());
            }
            let own = self.own.map(|(account, _)| account.id);
            let limited = self.accounts.registry.lock().ranking.limited_bytes(own);
            let most = if has_limit { found } else { unranked.saturating_add(limited) };
            if most < bytes {
                return Err(most);
            }
        }
        Ok(())
    }

    fn next_member(&self, has_limit: bool, first: CacheId) -> Option<Member> {
        let registry = self.accounts.registry.lock();
        let next = |first| registry.ranking.next(has_limit, first);
        let id =
            next(first).and_then(|id| if self.is_own(id) { next(id + 1) } else { Some(id) })?;
        Some(registry.watch(id))
    }

    /// What a cache could yield, exactly if it is less than `bytes`, and whether that is now its limit.
    fn ask(&mut self, member: &Member, bytes: u64) -> (u64, bool) {
        let Member { account, cache: Some(cache), version } = member else { return (0, false) };
        let evictable = cache.evictable(&self.demand(account, bytes));
        // Only a cache that ranks itself has promised to report every gain.
        let is_kept = evictable < bytes
            && (account.age.is_needless() || cache.coldest().is_some())
            && self.accounts.registry.lock().ranking.set_limit((account.id, *version), evictable);
        (evictable, is_kept)
    }

    fn is_own(&self, id: CacheId) -> bool {
        self.own.is_some_and(|(account, _)| account.id == id)
    }

    fn demand<'b>(&'b mut self, account: &'b AccountState, bytes: u64) -> Demand<'b> {
        let Self { ledger, may_write, .. } = *self;
        Demand { bytes, may_write, account, ledger, progress: self.progress }
    }
}
