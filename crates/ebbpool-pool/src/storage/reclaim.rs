use super::{AccountState, Haul, Purpose};
use crate::Evictions;
use crate::accounting::Ledger;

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

    /// Picks the shortest run of victims that totals [`Demand::bytes`], has the pool
    /// [`confirm`](Demand::confirm) it, drops them, and then reports them to [`Demand::repay`] and
    /// not to `Account::release`.
    ///
    /// # Errors
    ///
    /// If there is not that much, it evicts nothing and returns what there is.
    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64>;
}

/// What the pool asks of a [`Reclaim`].
pub struct Demand<'a> {
    pub(super) bytes: u64,
    pub(super) may_write: bool,
    pub(super) account: &'a AccountState,
    pub(super) ledger: &'a Ledger,
    pub(super) haul: &'a mut Haul,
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
        self.haul.confirm(self.ledger, bytes)
    }

    /// Hands the bytes of `blocks` dropped blocks straight to the request that needs them.
    ///
    /// # Panics
    ///
    /// If the cache's account holds fewer, before anything changes.
    #[track_caller]
    pub fn repay(&mut self, bytes: u64, blocks: u64) {
        self.account.debit(Purpose::Block, bytes);
        self.haul.bytes += bytes;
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
