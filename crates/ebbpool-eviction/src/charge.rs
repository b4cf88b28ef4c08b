use std::ops::Deref;

use ebbpool_pool::{Account, Purpose, Reclaim};

/// Bytes charged for a block that is not in the cache yet. Dropping it returns them.
pub(crate) struct Charge<A: Deref<Target = Account>> {
    account: A,
    purpose: Purpose,
    bytes: u64,
}

impl<A: Deref<Target = Account>> Charge<A> {
    pub(crate) fn new(account: A, purpose: Purpose) -> Self {
        Self { account, purpose, bytes: 0 }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn grow(
        &mut self,
        bytes: u64,
        own: &dyn Reclaim,
    ) -> Result<(), ebbpool_pool::Error> {
        if bytes > 0 {
            self.account.charge(bytes, self.purpose, own)?;
            self.bytes += bytes;
        }
        Ok(())
    }

    pub(crate) fn grow_to(
        &mut self,
        bytes: u64,
        own: &dyn Reclaim,
    ) -> Result<(), ebbpool_pool::Error> {
        self.grow(bytes.saturating_sub(self.bytes), own)
    }

    /// Grows to `bytes` if that takes no eviction.
    pub(crate) fn grow_to_if_free(&mut self, bytes: u64) -> bool {
        let missing = bytes.saturating_sub(self.bytes);
        let grown = missing == 0 || self.account.charge_if_free(missing, self.purpose);
        self.bytes += if grown { missing } else { 0 };
        grown
    }

    pub(crate) fn shrink_to(&mut self, bytes: u64) {
        let surplus = self.bytes.saturating_sub(bytes);
        self.bytes -= surplus;
        match self.purpose {
            _ if surplus == 0 => {}
            Purpose::Block | Purpose::Load => self.account.release(surplus),
            Purpose::Unroll => self.account.release_unroll(surplus),
        }
    }

    /// Hands up to `weight` bytes over to a block, and returns how many are missing.
    pub(crate) fn spend(&mut self, weight: u64) -> u64 {
        let spent = weight.min(self.bytes);
        self.bytes -= spent;
        if matches!(self.purpose, Purpose::Unroll) {
            self.account.finish_unroll(spent);
        }
        weight - spent
    }
}

impl<A: Deref<Target = Account>> Drop for Charge<A> {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
