//! Removing the blocks on disk whose time has run out, before any other is evicted.

use super::disk::BATCH;
use super::lock::Manner;
use super::{Copies, State, Store, drop_copies};
use crate::Key;
use crate::expiry::Time;

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    /// The time, if a copy may have expired by now.
    pub(super) fn now_if_copy_due(&self) -> Option<Time> {
        self.tier.as_ref()?.next_expiry.now_if_due(self.clock())
    }

    /// Tells the disk when the first copy may expire.
    pub(super) fn announce_copy_expiry(&self, state: &State<K, V>) {
        if let Some(tier) = &self.tier {
            let time = state.disk_index.deadlines.next_time();
            tier.next_expiry.set(time, self.clock(), |next| tier.area.set_next_expiry(next));
        }
    }

    /// Deals with a batch of the copies that are due, and returns whether there were any.
    pub(super) fn expire_copies(&self) -> bool {
        let Some(now) = self.now_if_copy_due() else { return false };
        let (mut state, mut gone) = (self.state.lock_as(Manner::AfterOthers), Copies::new());
        let due = (0..BATCH).take_while(|_| self.expire_copy(&mut state, now, &mut gone)).count();
        self.announce_copy_expiry(&state);
        drop(state);
        drop_copies(gone);
        self.tier.as_ref().inspect(|tier| tier.area.trim());
        due > 0
    }

    /// Evicts the first copy that is due, or queues it again if its value has been used since.
    /// Returns whether any was due. It does no I/O.
    pub(super) fn expire_copy(
        &self,
        state: &mut State<K, V>,
        now: Time,
        gone: &mut Copies<K, V>,
    ) -> bool {
        let Some(copy) = state.disk_index.deadlines.first_due(now) else { return false };
        let resident = self.resident(state, &copy);
        let of_resident = resident.and_then(|block| self.table.lifetime(&state.ids, block));
        match of_resident.or(copy.lifetime()).filter(|lifetime| lifetime.check(now, false)) {
            Some(lifetime) => {
                let extended = lifetime.get().deadline;
                state.disk_index.deadlines.set(&copy, extended);
            }
            None => {
                // A block in memory is counted when it leaves.
                state.expirations += u64::from(resident.is_none());
                copy.block.evict();
                gone.push(state.forget_copy(copy, resident));
            }
        }
        true
    }
}
