//! The caches of a pool.

use std::sync::{Arc, Weak};

use ebbpool_sync::Mutex;
use ebbpool_sync::atomic::AtomicUsize;
use ebbpool_sync::atomic::Ordering::Relaxed;

use super::{AccountState, Reclaim};
use crate::Evictions;

type Member = (Arc<AccountState>, Weak<dyn Reclaim>);

#[derive(Default)]
pub(crate) struct Accounts {
    roll: Mutex<Roll>,
    /// Their number. Relaxed: a cache matters only once it has charged, which publishes it.
    count: AtomicUsize,
    /// How many of them may block when they evict.
    pub(super) blocking: AtomicUsize,
}

#[derive(Default, Clone)]
pub(crate) struct Roll {
    pub(crate) members: Arc<[Member]>,
    /// What was evicted from caches that have gone.
    pub(crate) past_evictions: Evictions,
}

impl Accounts {
    pub(crate) fn roll(&self) -> Roll {
        self.roll.lock().clone()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.count.load(Relaxed)
    }

    pub(super) fn add(&self, account: Arc<AccountState>, cache: Weak<dyn Reclaim>) {
        let mut roll = self.roll.lock();
        roll.members = roll.members.iter().cloned().chain([(account, cache)]).collect();
        self.count.store(roll.members.len(), Relaxed);
    }

    pub(super) fn remove(&self, account: &Arc<AccountState>) {
        let mut roll = self.roll.lock();
        let others = roll.members.iter().filter(|(member, _)| !Arc::ptr_eq(member, account));
        roll.members = others.cloned().collect();
        roll.past_evictions += account.counts.evictions.get();
        self.count.store(roll.members.len(), Relaxed);
    }
}
