//! What each cache of a pool is charged.

use std::sync::atomic::{AtomicBool, AtomicUsize as Counter};
use std::sync::{Arc, Weak};

use compact_str::CompactString;
use ebbpool_sync::atomic::Ordering::Relaxed;
use ebbpool_sync::atomic::{AtomicU64, AtomicUsize};
use ebbpool_sync::{CachePadded, Mutex};

use super::Reclaim;
use crate::stats::{CacheSnapshot, EvictionStats, Evictions, Peak};

/// What storage memory is charged for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A block whose size is known.
    Block,
    /// A block that is still being built. The `Static` policy limits what these may evict.
    Unroll,
    /// A block that a reader needs now. It is charged as a [`Block`](Self::Block), but if nothing
    /// can be evicted for it, it may borrow bytes that are earmarked for a waiting request.
    Load,
}

pub(crate) struct AccountState {
    pub(crate) name: CompactString,
    may_block: AtomicBool,
    counts: CachePadded<Counts>,
}

/// Relaxed throughout: these only guard against a cache's miscounts and feed reports.
#[derive(Default)]
struct Counts {
    blocks: AtomicU64,
    unroll: AtomicU64,
    peak: Peak,
    evictions: EvictionStats,
}

impl AccountState {
    pub(crate) fn held(&self) -> u64 {
        self.held_for(Purpose::Block) + self.held_for(Purpose::Unroll)
    }

    pub(crate) fn held_for(&self, purpose: Purpose) -> u64 {
        self.counter(purpose).load(Relaxed)
    }

    /// # Panics
    ///
    /// If fewer than `bytes` are held for `purpose`, before anything changes.
    #[track_caller]
    pub(crate) fn debit(&self, purpose: Purpose, bytes: u64) {
        let debit = |held: u64| held.checked_sub(bytes);
        if let Err(held) = self.counter(purpose).fetch_update(Relaxed, Relaxed, debit) {
            panic!("cache {:?} gave back {bytes} B but was charged only {held} B", self.name);
        }
    }

    pub(crate) fn credit(&self, purpose: Purpose, bytes: u64) {
        self.counter(purpose).fetch_add(bytes, Relaxed);
        self.counts.peak.raise(self.held());
    }

    pub(super) fn count_evictions(&self, evictions: Evictions) {
        self.counts.evictions.add(evictions);
    }

    fn counter(&self, purpose: Purpose) -> &AtomicU64 {
        match purpose {
            Purpose::Block | Purpose::Load => &self.counts.blocks,
            Purpose::Unroll => &self.counts.unroll,
        }
    }
}

type Member = (Arc<AccountState>, Weak<dyn Reclaim>);

/// The registry of a pool's caches.
#[derive(Default)]
pub(crate) struct Accounts {
    /// The caches, and what was evicted from those that have gone.
    members: Mutex<(Arc<[Member]>, Evictions)>,
    /// Their number. Relaxed: a cache matters only once it has charged, which publishes it.
    len: AtomicUsize,
    /// How many of them may block when they evict.
    blocking: Counter,
}

impl Accounts {
    pub(crate) fn open(&self, name: CompactString, cache: Weak<dyn Reclaim>) -> Arc<AccountState> {
        let (may_block, counts) = Default::default();
        let account = Arc::new(AccountState { name, may_block, counts });
        self.set_may_block(&account, true);
        let (members, _) = &mut *self.members.lock();
        *members = members.iter().cloned().chain([(account.clone(), cache)]).collect();
        self.len.store(members.len(), Relaxed);
        account
    }

    pub(crate) fn close(&self, account: &Arc<AccountState>) {
        self.set_may_block(account, false);
        let (members, past_evictions) = &mut *self.members.lock();
        let others = members.iter().filter(|(member, _)| !Arc::ptr_eq(member, account));
        *members = others.cloned().collect();
        *past_evictions += account.counts.evictions.get();
        self.len.store(members.len(), Relaxed);
    }

    pub(crate) fn set_may_block(&self, account: &AccountState, may_block: bool) {
        if account.may_block.swap(may_block, Relaxed) != may_block {
            self.blocking.fetch_add(if may_block { 1 } else { usize::MAX }, Relaxed);
        }
    }

    pub(crate) fn may_block(&self) -> bool {
        self.blocking.load(Relaxed) > 0
    }

    /// Each cache, and all that has been evicted from any, past or present.
    pub(crate) fn snapshot(&self) -> (Vec<CacheSnapshot>, Evictions) {
        let (members, mut evictions) = self.members.lock().clone();
        let caches = members.iter().map(|(account, _)| CacheSnapshot {
            name: account.name.to_string(),
            bytes: account.held(),
            peak: account.counts.peak.get(),
            evictions: account.counts.evictions.get(),
        });
        (caches.inspect(|cache| evictions += cache.evictions).collect(), evictions)
    }

    pub(super) fn members(&self) -> Arc<[Member]> {
        self.members.lock().0.clone()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }
}
