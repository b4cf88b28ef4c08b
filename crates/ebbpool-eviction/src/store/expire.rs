//! Removing the blocks whose time has run out.
//!
//! No thread watches the clock. Readers pass over an expired block, a call that takes the lock for
//! its key removes it, each insert removes a few, and an eviction takes them before any other.

use super::lock::Manner;
use super::nesting::Nested;
use super::{Copies, Location, State, Store, drop_copies};
use crate::expiry::{NEVER, SharedLifetime, Time};
use crate::order::BATCH;
use crate::tier::DiskCopy;
use crate::{BlockId, Departure, Key};

/// What removing expired blocks came to.
#[derive(Default)]
pub(super) struct Expired {
    pub(super) blocks: u64,
    /// The bytes that were freed, which are still charged.
    pub(super) bytes: u64,
    /// Whether more may be due.
    pub(super) has_more: bool,
}

impl<K, V> Store<K, V> {
    /// The lifetime of a key's value. While that is in memory, a copy's lifetime may lag behind.
    #[inline]
    pub(super) fn lifetime_at<'a>(
        &'a self,
        state: &'a State<K, V>,
        location: &'a Location<K, V>,
    ) -> Option<&'a SharedLifetime> {
        match location.block {
            Some(block) => self.table.lifetime(&state.ids, block),
            None => location.copy.as_ref()?.lifetime(),
        }
    }

    /// Whether a copy has not expired. If so, its idle time starts again.
    pub(crate) fn use_copy(&self, copy: &DiskCopy<K, V>) -> bool {
        copy.lifetime().is_none_or(|lifetime| lifetime.check(self.clock().now(), true))
    }

    pub(super) fn schedule_expiry(&self, state: &mut State<K, V>, block: BlockId, deadline: Time) {
        state.has_had_expiry = true;
        state.order.deadlines.set(block, deadline);
        self.set_next_expiry(deadline.min(self.next_expiry.get()));
    }

    fn set_next_expiry(&self, time: Time) {
        self.next_expiry.set(time, self.clock(), |next| self.account.set_next_expiry(next));
    }

    /// The time, if a block in memory may have expired by now.
    #[inline]
    pub(super) fn now_if_due(&self) -> Option<Time> {
        self.next_expiry.now_if_due(self.clock())
    }

    /// The next block that has expired. It passes over those that readers have kept alive, and each
    /// block that it looks at takes one from the `allowance`.
    pub(super) fn next_expired(
        &self,
        state: &mut State<K, V>,
        now: Time,
        allowance: &mut usize,
    ) -> Option<BlockId> {
        loop {
            let first = state.order.deadlines.first();
            let Some((_, block)) = first.filter(|&(due, _)| due <= now && *allowance > 0) else {
                self.set_next_expiry(first.map_or(NEVER, |(due, _)| due));
                return None;
            };
            *allowance -= 1;
            let lifetime = self.table.lifetime(&state.ids, block).expect("it has a deadline");
            if !lifetime.check(now, false) {
                return Some(block);
            }
            let extended = lifetime.get().deadline;
            state.order.deadlines.set(block, extended);
        }
    }
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    /// Removes every expired block, from memory and disk.
    pub(crate) fn remove_expired(&self) {
        if let Some(now) = self.now_if_due() {
            while self.expire_and_release(now, BATCH) {}
            self.free_empty_tables();
        }
        while self.expire_copies() {}
    }

    /// Removes more expired blocks than an insert adds, so that they do not pile up.
    #[inline]
    pub(crate) fn expire_a_few(&self) {
        self.now_if_due().inspect(|&now| _ = self.expire_and_release(now, 8));
    }

    #[cold]
    fn expire_and_release(&self, now: Time, limit: usize) -> bool {
        let Some(_nested) = Nested::enter() else { return false };
        let expired = self.expire(now, limit, u64::MAX);
        self.release(expired.bytes);
        self.compact_for_write(expired.blocks, None);
        expired.has_more
    }

    /// Looks at up to `limit` blocks that are due, and removes those that have expired, until they
    /// weigh `bytes`.
    pub(super) fn expire(&self, now: Time, mut limit: usize, bytes: u64) -> Expired {
        let (mut unlinked, mut copies, mut weight) = (Vec::new(), Copies::new(), 0_u64);
        let mut state = self.state.lock_as(Manner::AfterOthers);
        while weight < bytes
            && let Some(block) = self.next_expired(&mut state, now, &mut limit)
        {
            let header = self.table.header(&state.ids, block);
            let hash = header.hash();
            weight = weight.saturating_add(header.weight());
            let invalidated = self.invalidate(&mut state, block, Departure::Expired);
            let block = self.unlink(&mut state, invalidated);
            copies.extend(state.copy_of(hash, &block).map(|copy| state.disk_index.remove(copy)));
            unlinked.push(block);
        }
        let has_more = state.order.deadlines.first().is_some_and(|(due, _)| due <= now);
        drop(state);

        drop_copies(copies);
        let blocks = unlinked.len() as u64;
        let bytes = unlinked.into_iter().map(|block| self.dispose(block)).sum();
        Expired { blocks, bytes, has_more }
    }
}
