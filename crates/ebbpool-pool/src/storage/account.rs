use std::fmt;
use std::sync::{Arc, Weak};

use compact_str::CompactString;
use ebbpool_sync::CachePadded;
use ebbpool_sync::atomic::Ordering::{Relaxed, SeqCst};
use ebbpool_sync::atomic::{AtomicU64, fence};

use super::{Proceeds, Reclaim};
use crate::accounting::{Alert, Queueing, Side};
use crate::pool::Shared;
use crate::report::{EvictionTally, Peak, Refusal};
use crate::{Error, ErrorKind, Pool};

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

/// One cache's storage memory. Dropping the account returns whatever it still holds.
///
/// ebbpool's own `Cache` is built on this, and any other cache can join a pool the same way:
/// charge before keeping a value, release after dropping one, and implement [`Reclaim`].
#[must_use = "the cache's bytes go back to the budget as soon as this is dropped"]
pub struct Account {
    pool: Pool,
    state: Arc<AccountState>,
}

pub(crate) struct AccountState {
    pub(crate) name: CompactString,
    may_block: std::sync::atomic::AtomicBool,
    pub(crate) counts: CachePadded<Counts>,
}

/// Relaxed throughout: these only guard against a cache's miscounts and feed reports.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) blocks: AtomicU64,
    pub(crate) unroll: AtomicU64,
    pub(crate) peak: Peak,
    pub(crate) evictions: EvictionTally,
}

impl AccountState {
    pub(crate) fn held(&self) -> u64 {
        self.counts.blocks.load(Relaxed) + self.counts.unroll.load(Relaxed)
    }

    /// # Panics
    ///
    /// If fewer than `bytes` are held for `purpose`, before anything changes.
    #[track_caller]
    pub(super) fn debit(&self, purpose: Purpose, bytes: u64) {
        let debit = |held: u64| held.checked_sub(bytes);
        if let Err(held) = self.counter(purpose).fetch_update(Relaxed, Relaxed, debit) {
            panic!("cache {:?} gave back {bytes} B but was charged only {held} B", self.name);
        }
    }

    fn credit(&self, purpose: Purpose, bytes: u64) {
        self.counter(purpose).fetch_add(bytes, Relaxed);
        self.counts.peak.raise(self.held());
    }

    fn counter(&self, purpose: Purpose) -> &AtomicU64 {
        match purpose {
            Purpose::Block | Purpose::Load => &self.counts.blocks,
            Purpose::Unroll => &self.counts.unroll,
        }
    }
}

impl Account {
    pub(crate) fn open(pool: Arc<Shared>, name: CompactString, cache: Weak<dyn Reclaim>) -> Self {
        let state =
            Arc::new(AccountState { name, may_block: true.into(), counts: CachePadded::default() });
        pool.accounts.blocking.fetch_add(1, Relaxed);
        pool.accounts.add(state.clone(), cache);
        Self { pool: Pool(pool), state }
    }

    /// Says whether evicting this cache's blocks may block, as a write to disk does. The default
    /// is that it may. Async calls evict through the blocking hook only if some cache says so.
    pub fn with_blocking_eviction(self, may_block: bool) -> Self {
        if self.state.may_block.swap(may_block, Relaxed) != may_block {
            self.pool
                .0
                .accounts
                .blocking
                .fetch_add(if may_block { 1 } else { usize::MAX }, Relaxed);
        }
        self
    }

    /// Whether [`charge`](Self::charge) may block when it has to evict, from any cache of the pool.
    pub fn eviction_may_block(&self) -> bool {
        self.pool.0.accounts.blocking.load(Relaxed) > 0
    }

    /// [`charge`](Self::charge) from free memory alone. It never evicts, so it never blocks.
    #[must_use = "nothing is charged if this is false"]
    pub fn charge_if_free(&self, bytes: u64, purpose: Purpose) -> bool {
        let paid = self.pay(bytes, &mut Proceeds::new(&*self.pool.0)).is_ok();
        if paid {
            self.state.credit(purpose, bytes);
            if purpose == Purpose::Unroll {
                self.pool.0.ledger.unroll().fetch_add(bytes, Relaxed);
            }
        }
        paid
    }

    /// The pool that the account belongs to.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The bytes charged, for blocks and for unrolling.
    pub fn held(&self) -> u64 {
        self.state.held()
    }

    /// Charges `bytes`, evicting blocks from any of the pool's caches to make room. It never
    /// waits for a release and never takes memory from execution.
    ///
    /// For this call the pool evicts this account's blocks through `own`, which can therefore
    /// keep some from it, as Spark does with blocks of the dataset being stored.
    ///
    /// # Errors
    ///
    /// If there is no room even after evicting. Nothing is evicted then, except under `Static`
    /// for an unroll that reaches its limit.
    pub fn charge(&self, bytes: u64, purpose: Purpose, own: &dyn Reclaim) -> Result<(), Error> {
        let pool = &*self.pool.0;
        let mut proceeds = Proceeds::new(pool);
        let mut evictable = u64::MAX;
        while let Err(free) = self.pay(bytes, &mut proceeds) {
            let allowed = match purpose {
                Purpose::Block | Purpose::Load => u64::MAX,
                Purpose::Unroll => {
                    pool.ledger.layout().unroll.saturating_sub(pool.ledger.unroll().load(Relaxed))
                }
            };
            let eviction = u64::try_from(i128::from(bytes.min(allowed)) - free).unwrap_or(0);
            let stored = pool.ledger.storage().load(Relaxed).saturating_sub(proceeds.bytes());
            if eviction == 0 || eviction > evictable.min(stored) {
                return Err(self.refuse(bytes, free));
            }
            // A failure is not final: something else may have been freed meanwhile.
            if let Err(found) = proceeds.evict(eviction, true, Some((&self.state, own))) {
                evictable = found;
            }
        }
        self.state.credit(purpose, bytes);
        if purpose == Purpose::Unroll {
            pool.ledger.unroll().fetch_add(bytes, Relaxed);
        }
        Ok(())
    }

    /// Gives back the bytes of blocks that have been dropped.
    ///
    /// # Panics
    ///
    /// If the account holds fewer, before anything changes.
    #[track_caller]
    pub fn release(&self, bytes: u64) {
        self.state.debit(Purpose::Block, bytes);
        self.pool.0.release_storage(bytes);
    }

    /// Turns bytes that were charged for unrolling into those of a block.
    ///
    /// # Panics
    ///
    /// If the account holds fewer for unrolling, before anything changes.
    #[track_caller]
    pub fn finish_unroll(&self, bytes: u64) {
        self.state.debit(Purpose::Unroll, bytes);
        self.pool.0.ledger.unroll().fetch_sub(bytes, Relaxed);
        self.state.credit(Purpose::Block, bytes);
    }

    /// Gives back bytes that were charged for unrolling.
    ///
    /// # Panics
    ///
    /// If the account holds fewer for unrolling, before anything changes.
    #[track_caller]
    pub fn release_unroll(&self, bytes: u64) {
        self.finish_unroll(bytes);
        self.release(bytes);
    }

    /// Wakes requests that are waiting for something to evict. Call it, with no lock held, after
    /// a block has become evictable: once it is stored, and when it is unpinned.
    #[inline]
    pub fn notify_evictable(&self) {
        // Pairs with the fence before a waiter's eviction: it sees the block, or we see it.
        fence(SeqCst);
        if self.pool.0.ledger.free(Side::Execution).has(Alert::Waiters) {
            self.pool.0.arbiter().start_relay();
        }
    }

    /// Pays for `bytes` out of `proceeds` and then out of free memory. If that falls short,
    /// nothing changes, and the error is what there was.
    fn pay(&self, bytes: u64, proceeds: &mut Proceeds<&Shared>) -> Result<(), i128> {
        let pool = &*self.pool.0;
        let mut arbiter = None;
        loop {
            let free = pool.ledger.free(Side::Storage);
            let mut room = i128::from(free.bytes()) + i128::from(proceeds.bytes());
            let short = room < bytes.into();
            let missing = bytes.saturating_sub(proceeds.bytes());
            let waiters_matter = free.has(Alert::Waiters) && missing > 0;
            if arbiter.is_none() && (waiters_matter || (short && free.has(Alert::Leases))) {
                arbiter.insert(pool.arbiter()).settle();
                continue;
            }
            let mut queueing = Queueing::Yields;
            if let Some(arbiter) = &mut arbiter {
                room -= i128::from(arbiter.earmarked_for_others(None, free));
                queueing = Queueing::Cleared;
            }
            if room < bytes.into() {
                return Err(room);
            }
            if missing == 0 || pool.ledger.take(Side::Storage, missing, queueing) {
                drop(arbiter);
                proceeds.spend(bytes - missing);
                pool.add_storage(missing);
                return Ok(());
            }
        }
    }

    #[cold]
    fn refuse(&self, bytes: u64, free: i128) -> Error {
        let pool = &self.pool.0;
        let too_large = bytes > pool.ledger.layout().storage;
        let kind = if too_large { ErrorKind::OverBudget } else { ErrorKind::Exhausted };
        Error::refusal(kind, Refusal::of_cache(pool, self.state.name.clone(), bytes, free), false)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let pool = &self.pool.0;
        pool.accounts.remove(&self.state);
        pool.accounts.blocking.fetch_sub(self.state.may_block.load(Relaxed).into(), Relaxed);
        let unroll = self.state.counts.unroll.swap(0, Relaxed);
        pool.ledger.unroll().fetch_sub(unroll, Relaxed);
        pool.release_storage(unroll + self.state.counts.blocks.swap(0, Relaxed));
    }
}

impl fmt::Debug for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Account")
            .field("name", &self.state.name)
            .field("held", &self.held())
            .finish()
    }
}

impl Shared {
    /// Counts bytes that have been taken from `free` as storage, which may lower every cap.
    fn add_storage(&self, bytes: u64) {
        if bytes > 0 {
            self.peak_storage.raise(self.ledger.storage().fetch_add(bytes, Relaxed) + bytes);
            self.heed_rise(self.ledger.meet());
        }
    }

    pub(super) fn release_storage(&self, bytes: u64) {
        if bytes > 0 {
            self.ledger.storage().fetch_sub(bytes, Relaxed);
            if self.ledger.give(Side::Storage, bytes).has(Alert::Waiters) {
                // These may be the pinned blocks that a waiter was counting on.
                self.arbiter().start_relay();
            }
        }
    }
}
