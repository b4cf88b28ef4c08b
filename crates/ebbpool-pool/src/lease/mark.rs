//! Telling, without the lock, whether every lease is still within its task's cap.

use ebbpool_policy::{Claim, Load};
use ebbpool_sync::atomic::AtomicU64;
use ebbpool_sync::atomic::Ordering::Relaxed;

use crate::ledger::MAX_BUDGET;
use crate::rules::Rules;

/// While a lease is open, no less than its task holds for each unit of weight. It falls only when
/// every lease is revoked. Relaxed: whoever raises it synchronizes through the ledger.
#[derive(Default)]
pub(crate) struct LeaseMark(AtomicU64);

impl LeaseMark {
    /// Returns whether it had to be raised.
    #[inline]
    pub(crate) fn raise(&self, mark: u64) -> bool {
        mark > self.0.load(Relaxed) && mark > self.0.fetch_max(mark, Relaxed)
    }

    pub(crate) fn reset(&self) {
        self.0.store(0, Relaxed);
    }

    /// Whether every open lease could still be granted in full.
    pub(crate) fn holds(&self, rules: &Rules, load: &Load) -> bool {
        Self::allows(rules, load, self.0.load(Relaxed))
    }

    /// Whether the least favoured claim may hold `mark` bytes under `load`.
    pub(crate) fn allows(rules: &Rules, load: &Load, mark: u64) -> bool {
        let mut claim = Claim::new(mark);
        (claim.reserved, claim.spillable) = (MAX_BUDGET, true);
        let terms = rules.terms(load, &claim);
        mark <= terms.cap && load.execution <= terms.execution_limit
    }
}
