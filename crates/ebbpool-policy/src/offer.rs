/// What one request could have: a policy's [`Terms`](crate::Terms) set against a pool's figures.
///
/// The pool fills this in; its methods are Spark's arithmetic, shared by every policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Offer {
    /// How far the task is below its cap; negative if above.
    pub below_cap: i128,
    /// How far the task is below its floor.
    pub below_floor: u64,
    /// How far execution is below its limit; negative if above.
    pub below_limit: i128,
    /// Free bytes that the request may take; negative while the pool is in debt.
    pub free: i128,
    /// Storage that the terms let it evict.
    pub unprotected: u64,
}

impl Offer {
    /// Whether `bytes` can be granted as things stand.
    #[inline]
    pub fn covers(&self, bytes: u64) -> bool {
        bytes <= self.at_hand()
    }

    /// The bytes to evict for a request. As in Spark, the cap plays no part.
    pub fn eviction(&self, bytes: u64) -> u64 {
        clamp(i128::from(bytes).min(self.below_limit) - self.free).min(self.unprotected)
    }

    /// What `acquire` grants after evicting, or `None` if it has to wait.
    pub fn partial_grant(&self, bytes: u64) -> Option<u64> {
        let granted = bytes.min(self.at_hand());
        (granted == bytes || granted >= self.below_floor).then_some(granted)
    }

    /// The bytes that the task must give back before a request is within its cap.
    pub fn excess(&self, bytes: u64) -> u64 {
        clamp(i128::from(bytes) - self.below_cap)
    }

    /// The part of `bytes` that is within the task's cap.
    pub fn within_cap(&self, bytes: u64) -> u64 {
        bytes.min(clamp(self.below_cap))
    }

    /// The bytes that tasks must give back before a request fits, if caches can yield at most
    /// `evictable`.
    pub fn shortfall(&self, bytes: u64, evictable: u64) -> u64 {
        let obtainable = self.free + i128::from(self.unprotected.min(evictable));
        clamp(i128::from(bytes) - obtainable.min(self.below_limit))
    }

    #[inline]
    fn at_hand(&self) -> u64 {
        clamp(self.free.min(self.below_limit).min(self.below_cap))
    }
}

#[inline]
fn clamp(bytes: i128) -> u64 {
    bytes.clamp(0, u64::MAX.into()) as u64
}
