//! What has been granted ahead of the oldest waiter, and not given back.

use std::collections::BTreeMap;

use super::Ticket;

#[derive(Clone, Default)]
pub(super) struct Loans {
    lender: Option<Ticket>,
    by_task: BTreeMap<u64, u64>,
    total: u64,
    /// What storage held before loads borrowed, until it is down to that again.
    storage_before: Option<u64>,
}

impl Loans {
    /// Says who is the oldest waiter now. One that has just become so has lent nothing.
    pub(super) fn set_lender(&mut self, oldest: Option<Ticket>) {
        if std::mem::replace(&mut self.lender, oldest) != oldest {
            self.write_off();
        }
    }

    pub(super) fn lend(&mut self, task: u64, bytes: u64) {
        if bytes > 0 {
            *self.by_task.entry(task).or_default() += bytes;
            self.total += bytes;
        }
    }

    pub(super) fn repay(&mut self, task: u64, bytes: u64) {
        let Some(owed) = self.by_task.remove(&task) else { return };
        self.total -= owed;
        self.lend(task, owed.saturating_sub(bytes));
    }

    pub(super) fn write_off(&mut self) {
        (self.by_task, self.total) = Default::default();
    }

    /// What tasks owe together.
    pub(super) fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn is_owed_by(&self, task: u64) -> bool {
        self.by_task.contains_key(&task)
    }

    pub(super) fn lend_to_storage(&mut self, storage: u64) {
        self.storage_before.get_or_insert(storage);
    }

    /// The part of `storage` that is borrowed.
    pub(super) fn owed_by_storage(&mut self, storage: u64) -> u64 {
        self.storage_before.take_if(|before| storage <= *before);
        self.storage_before.map_or(0, |before| storage - before)
    }
}
