//! What each cache of a pool is charged.

use std::sync::atomic::{AtomicBool as PlainBool, AtomicU64 as PlainU64, AtomicUsize as Counter};
use std::sync::{Arc, Weak};
use std::time::Instant;

use compact_str::CompactString;
use ebbpool_sync::atomic::Ordering::{Relaxed, SeqCst};
use ebbpool_sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use ebbpool_sync::{CachePadded, ExpiryQueue, Mutex};
use slab::Slab;

use super::Reclaim;
use super::age::AgeEstimate;
use super::ranking::{CacheId, Ranking, Version};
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
    pub(crate) id: CacheId,
    may_block: PlainBool,
    /// Whether the ranking has to hear of the next gain. Written under the registry's lock.
    is_watched: AtomicBool,
    pub(super) age: AgeEstimate,
    counts: CachePadded<Counts>,
}

/// Relaxed throughout: these only guard against a cache's miscounts and feed reports.
#[derive(Default)]
struct Counts {
    blocks: AtomicU64,
    unroll: AtomicU64,
    peak: Peak,
    evictions: EvictionStats,
    /// The evictions in exchanges, which are counted under the cache's lock.
    exchanges: EvictionStats,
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

    #[inline]
    pub(crate) fn count_exchange(&self, victims: Evictions) {
        self.counts.exchanges.add_as_owner(victims);
    }

    fn evictions(&self) -> Evictions {
        let mut evictions = self.counts.evictions.get();
        evictions += self.counts.exchanges.get();
        evictions
    }

    fn counter(&self, purpose: Purpose) -> &AtomicU64 {
        match purpose {
            Purpose::Block | Purpose::Load => &self.counts.blocks,
            Purpose::Unroll => &self.counts.unroll,
        }
    }
}

/// A cache, as an eviction sees it.
pub(super) struct Member {
    pub(super) account: Arc<AccountState>,
    /// `None` if it is being dropped.
    pub(super) cache: Option<Arc<dyn Reclaim>>,
    pub(super) version: Version,
}

#[derive(Default)]
pub(super) struct Registry {
    members: Slab<(Arc<AccountState>, Weak<dyn Reclaim>)>,
    pub(super) ranking: Ranking,
    pub(super) expiring: ExpiryQueue,
    /// What was evicted from the caches that have gone.
    past_evictions: Evictions,
}

impl Registry {
    /// A cache that is about to be asked something. From now on its next gain changes its version.
    pub(super) fn watch(&self, id: CacheId) -> Member {
        let (account, cache) = &self.members[id];
        account.is_watched.store(true, Relaxed);
        // Pairs with the fence before `note_gain`: our question sees the gain, or it sees the flag.
        fence(SeqCst);
        Member {
            account: account.clone(),
            cache: cache.upgrade(),
            version: self.ranking.version(id),
        }
    }
}

/// The registry of a pool's caches.
#[derive(Default)]
pub(crate) struct Accounts {
    /// No cache is called, or dropped, under this lock.
    pub(super) registry: Mutex<Registry>,
    /// Their number. Relaxed: a cache matters only once it has charged, which publishes it.
    len: AtomicUsize,
    /// How many of them may block when they evict.
    blocking: Counter,
    /// Counts the uses of all their blocks. Relaxed: it only decides what is evicted.
    clock: CachePadded<PlainU64>,
}

impl Accounts {
    pub(crate) fn open(&self, name: CompactString, cache: Weak<dyn Reclaim>) -> Arc<AccountState> {
        let (may_block, is_watched, age, counts) = Default::default();
        let mut registry = self.registry.lock();
        let id = registry.members.vacant_key();
        let account = Arc::new(AccountState { name, id, may_block, is_watched, age, counts });
        self.set_may_block(&account, true);
        registry.members.insert((account.clone(), cache));
        registry.ranking.add(id);
        self.len.store(registry.members.len(), Relaxed);
        account
    }

    pub(crate) fn close(&self, account: &AccountState) {
        self.set_may_block(account, false);
        let mut registry = self.registry.lock();
        account.is_watched.store(false, Relaxed);
        registry.members.remove(account.id);
        registry.ranking.remove(account.id);
        registry.expiring.set(account.id, None);
        registry.past_evictions += account.evictions();
        self.len.store(registry.members.len(), Relaxed);
    }

    /// The time of a use that happens now. It is 0 while there is no other cache to compare with.
    #[inline]
    pub(crate) fn now(&self) -> u64 {
        if self.len() > 1 { self.clock.load(Relaxed) + 2 } else { 0 }
    }

    /// [`now`](Self::now), for a use that comes after all earlier ones and before all later ones.
    #[inline]
    pub(crate) fn tick(&self) -> u64 {
        if self.len() > 1 { self.clock.fetch_add(2, Relaxed) + 3 } else { 0 }
    }

    /// Notes that a block has become evictable. The caller has issued a `SeqCst` fence since.
    #[inline]
    pub(crate) fn note_gain(&self, account: &AccountState) {
        account.age.note_store(|| self.tick());
        self.note_change(account);
    }

    /// Makes the ranking forget how much the cache could yield.
    #[inline]
    pub(super) fn note_change(&self, account: &AccountState) {
        if account.is_watched.load(Relaxed) {
            let mut registry = self.registry.lock();
            // Closing the account has cleared the flag, if its id may be another's by now.
            if account.is_watched.swap(false, Relaxed) {
                registry.ranking.note_gain(account.id);
            }
        }
    }

    pub(crate) fn set_next_expiry(&self, account: &AccountState, deadline: Option<Instant>) {
        self.registry.lock().expiring.set(account.id, deadline);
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
        let registry = self.registry.lock();
        let mut evictions = registry.past_evictions;
        let caches = registry.members.iter().map(|(_, (account, _))| CacheSnapshot {
            name: account.name.to_string(),
            bytes: account.held(),
            peak: account.counts.peak.get(),
            evictions: account.evictions(),
        });
        (caches.inspect(|cache| evictions += cache.evictions).collect(), evictions)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }
}
