//! Paying for a cache's new block with its own victims. If they weigh the same, no shared word changes.

use super::Engine;
use crate::ledger::{Alert, Side, Take};
use crate::stats::{Evictions, telemetry};
use crate::storage::{AccountState, Purpose};

impl Engine {
    /// What a pool's only cache has to evict before `bytes` fit. `None` if they fit already or cannot,
    /// or if anybody else has a claim on what it would evict.
    #[inline]
    pub(crate) fn shortfall(&self, bytes: u64) -> Option<u64> {
        let mut free = self.ledger.free(Side::Storage);
        if free.available() >= bytes || self.accounts.len() > 1 {
            return None;
        }
        if free.has(Alert::Leases) {
            self.revoke_before_evicting();
            free = self.ledger.free(Side::Storage);
        }
        let is_claimed = free.has(Alert::Waiters) || free.debt() > 0;
        let shortfall = bytes.saturating_sub(free.available());
        (!is_claimed && (1..=self.ledger.storage()).contains(&shortfall)).then_some(shortfall)
    }

    /// Takes from free memory what the `victims` leave missing of `bytes`. Lock-free.
    #[inline]
    pub(crate) fn start_exchange(
        &self,
        account: &AccountState,
        victims: Evictions,
        bytes: u64,
    ) -> bool {
        let missing = bytes.saturating_sub(victims.bytes);
        if missing > 0 {
            if !self.ledger.take(Side::Storage, missing, Take { locked: false, leaving: 0 }) {
                return false;
            }
            self.reports.note_storage(self.ledger.add_storage(missing));
            account.credit(Purpose::Block, missing);
        }
        account.count_exchange(victims);
        true
    }

    /// Follows up an exchange, once its victims of `evicted` bytes have been dropped.
    #[inline]
    pub(crate) fn finish_exchange(&self, account: &AccountState, evicted: u64, bytes: u64) {
        if evicted > bytes {
            self.release_blocks(account, evicted - bytes);
        } else if evicted < bytes {
            self.after_rise(self.ledger.synchronize());
            self.refresh_gauges();
        }
        telemetry::evicted(&self.config.name, evicted);
        // The cache's lock has ordered us against whoever asked it what it could evict.
        self.note_gain(account);
    }
}
