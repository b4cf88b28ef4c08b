//! Evicting on behalf of one request, from all caches together.

use super::Accounts;
use super::reclaim::Progress;
use super::sharing::{OwnCache, Sharing};
use crate::ledger::Ledger;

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
        self.0.wanted = self.0.confirmed.saturating_add(bytes);
        let result =
            Sharing { accounts, ledger, may_write, own, progress: &mut self.0 }.evict(bytes);
        match self.0.bytes - before {
            0 if !self.0.is_overtaken => Err(result.err().unwrap_or(0).min(bytes - 1)),
            evicted => Ok(evicted),
        }
    }
}
