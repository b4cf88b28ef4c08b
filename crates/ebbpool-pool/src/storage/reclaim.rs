//! What the pool asks of a cache.

use super::{AccountState, Purpose};
use crate::ledger::Ledger;
use crate::stats::Evictions;

/// How a cache gives memory back to its pool.
///
/// Its methods run on the thread that needs the room, with no lock of the pool held, and may
/// run on several threads at once. Do not call [`Account::charge`](crate::Account::charge) while
/// holding a lock that they take.
pub trait Reclaim: Send + Sync {
    /// How many bytes [`evict`](Self::evict) could free: exactly, if that is less than
    /// [`Demand::bytes`], and otherwise any estimate that is no less than the demand.
    ///
    /// It is called only when several caches share a pool.
    fn evictable(&self, demand: &Demand<'_>) -> u64;

    /// Picks the shortest run of victims that totals [`Demand::bytes`], has the pool
    /// [`confirm`](Demand::confirm) it, drops them, and then reports them to [`Demand::repay`] and
    /// not to `Account::release`.
    ///
    /// # Errors
    ///
    /// If there is not that much, it evicts nothing and returns what there is.
    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64>;

    /// When the coldest block that it could evict was last used, by
    /// [`Account::tick`](crate::Account::tick), or `u64::MAX` if there is none. Of several caches,
    /// the one with the earliest time yields first.
    ///
    /// The pool remembers the answers of a cache that gives one, until it next calls
    /// [`notify_evictable`](crate::Account::notify_evictable). So it must not miss that call, and
    /// what it can evict must not depend on [`Demand::may_write`]. The default gives none, and the
    /// pool estimates the time from when the cache has stored blocks.
    fn coldest(&self) -> Option<u64> {
        None
    }
}

/// What the pool asks of a [`Reclaim`].
pub struct Demand<'a> {
    pub(super) bytes: u64,
    pub(super) may_write: bool,
    pub(super) account: &'a AccountState,
    pub(super) ledger: &'a Ledger,
    pub(super) progress: &'a mut Progress,
}

/// What an eviction has come to so far.
#[derive(Default)]
pub(super) struct Progress {
    /// The bytes of the victims that are gone.
    pub(super) bytes: u64,
    /// The storage that must still be there, with no other eviction's claim on it, for this one to
    /// start; 0 if nothing is protected.
    pub(super) precondition: u64,
    /// The bytes of the victims that have been confirmed.
    pub(super) confirmed: u64,
    /// What that will come to. It is all claimed at the first, however many batches follow.
    pub(super) wanted: u64,
    /// The storage that it has claimed.
    pub(super) claimed: u64,
    pub(super) is_overtaken: bool,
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

    /// Asks whether victims that total `bytes` may go. If not, spare them and return `Ok`: other
    /// requests have evicted since this one decided, and it would now cut into the protected
    /// region. It is brief, so call it under the lock that picked the victims.
    #[inline]
    #[must_use = "victims have to be spared if this is false"]
    pub fn confirm(&mut self, bytes: u64) -> bool {
        let Progress { precondition, confirmed, wanted, claimed, is_overtaken, .. } = self.progress;
        if *precondition > 0 && !*is_overtaken {
            *confirmed = confirmed.saturating_add(bytes);
            let bytes =
                (*confirmed).max(*wanted).saturating_sub(*claimed).min(self.ledger.storage());
            *is_overtaken = self.ledger.start_evicting(bytes) < *precondition && *claimed == 0;
            *claimed += bytes;
        }
        !*is_overtaken
    }

    /// Hands the bytes of `blocks` dropped blocks straight to the request that needs them.
    ///
    /// # Panics
    ///
    /// If the cache's account holds fewer, before anything changes.
    #[track_caller]
    pub fn repay(&mut self, bytes: u64, blocks: u64) {
        self.account.debit(Purpose::Block, bytes);
        self.progress.bytes += bytes;
        self.account.count_evictions(Evictions { blocks, bytes });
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
