use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Instant;

use compact_str::CompactString;

use super::Pool;
use crate::error::Error;
use crate::stats::Evictions;
use crate::storage::{AccountState, Purpose, Reclaim};

/// One cache's storage memory. Dropping the account returns whatever it still holds.
///
/// ebbpool's own `Cache` is built on this, and any other cache can join a pool the same way:
/// charge before keeping a value, release after dropping one, and implement [`Reclaim`].
#[must_use = "the cache's bytes go back to the budget as soon as this is dropped"]
pub struct Account {
    pool: Pool,
    state: Arc<AccountState>,
}

impl Account {
    pub(super) fn open(pool: Pool, name: CompactString, cache: Weak<dyn Reclaim>) -> Self {
        Self { state: pool.0.open_account(name, cache), pool }
    }

    /// Says whether evicting this cache's blocks may block, as a write to disk does. The default
    /// is that it may. Async calls evict through the blocking hook only if some cache says so.
    pub fn with_blocking_eviction(self, may_block: bool) -> Self {
        self.pool.0.set_eviction_may_block(&self.state, may_block);
        self
    }

    /// Whether [`charge`](Self::charge) may block when it has to evict, from any cache of the pool.
    pub fn eviction_may_block(&self) -> bool {
        self.pool.0.eviction_may_block()
    }

    /// [`charge`](Self::charge) from free memory alone. It never evicts, so it never blocks.
    #[must_use = "nothing is charged if this is false"]
    pub fn charge_if_free(&self, bytes: u64, purpose: Purpose) -> bool {
        self.pool.0.charge_if_free(&self.state, bytes, purpose)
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
        self.pool.0.charge((&self.state, own), bytes, purpose)
    }

    /// What the cache has to evict before `bytes` fit, if it may do that in an
    /// [`exchange`](Self::exchange). It may when it is the pool's only cache and nobody is waiting
    /// or in debt. Otherwise, and if the bytes are free, use [`charge`](Self::charge).
    ///
    /// Call it with no lock held.
    #[inline]
    pub fn shortfall(&self, bytes: u64) -> Option<u64> {
        self.pool.0.shortfall(bytes)
    }

    /// Pays for a block of `bytes` with `blocks` victims that total `evicted` bytes, and with free
    /// memory for any rest. This lets a cache evict and insert in one hold of its lock.
    ///
    /// It is lock-free. Call it under the lock that [`Reclaim::evict`] takes, and drop the result
    /// outside that lock, after the victims. `None` means that the rest is no longer free, and
    /// that the victims have to stay.
    #[inline]
    pub fn exchange(&self, blocks: u64, evicted: u64, bytes: u64) -> Option<Exchange<'_>> {
        let victims = Evictions { blocks, bytes: evicted };
        let is_paid = self.pool.0.start_exchange(&self.state, victims, bytes);
        is_paid.then(|| Exchange { account: self, evicted, bytes })
    }

    /// Gives back the bytes of blocks that have been dropped.
    ///
    /// # Panics
    ///
    /// If the account holds fewer, before anything changes.
    #[track_caller]
    pub fn release(&self, bytes: u64) {
        self.pool.0.release_blocks(&self.state, bytes);
    }

    /// Turns bytes that were charged for unrolling into those of a block.
    ///
    /// # Panics
    ///
    /// If the account holds fewer for unrolling, before anything changes.
    #[track_caller]
    pub fn finish_unroll(&self, bytes: u64) {
        self.pool.0.finish_unroll(&self.state, bytes);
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

    /// Call this, with no lock held, after a block has become evictable: once it is stored, and when
    /// it is unpinned. It wakes requests that are waiting for something to evict. If the pool is in
    /// debt, it evicts on this thread, without I/O.
    #[inline]
    pub fn notify_evictable(&self) {
        self.pool.0.note_evictable(&self.state);
    }

    /// The time to record for a block that is stored or used now, for [`Reclaim::coldest`].
    ///
    /// It is a count that all the pool's caches share, and each call advances it. It is 0, and
    /// costs nothing, while the pool has only one cache.
    #[inline]
    pub fn tick(&self) -> u64 {
        self.pool.0.accounts().tick()
    }

    /// As [`tick`](Self::tick), but cheaper, because it does not advance the count.
    #[inline]
    pub fn now(&self) -> u64 {
        self.pool.0.accounts().now()
    }

    /// Says that none of the cache's blocks expires before `deadline`, or that none expires. It is
    /// brief, so call it under the lock that guards the deadlines.
    ///
    /// Each eviction asks the cache with the earliest deadline for its [`Reclaim::coldest`], which
    /// is 0 if a block has expired. If none has although the deadline has passed, set a later one.
    pub fn set_next_expiry(&self, deadline: Option<Instant>) {
        self.pool.0.accounts().set_next_expiry(&self.state, deadline);
    }

    /// A number that no other account of the pool has now. It is below the most that have been open
    /// at once.
    pub fn index(&self) -> usize {
        self.state.id
    }
}

/// The end of an [`Account::exchange`]. Dropping it frees what the victims had over, and tells the
/// pool that the new block can be evicted.
#[derive(Debug)]
#[must_use = "keep this until the victims have been dropped"]
pub struct Exchange<'a> {
    account: &'a Account,
    evicted: u64,
    bytes: u64,
}

impl Drop for Exchange<'_> {
    #[inline]
    fn drop(&mut self) {
        let Account { pool, state } = self.account;
        pool.0.finish_exchange(state, self.evicted, self.bytes);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.pool.0.close_account(&self.state);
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
