//! The free bytes that belong to one waiter: all that a served one needs, or what has been
//! reclaimed for one that is at work. The oldest waiter's claim on the rest is not stored.

use std::collections::BTreeMap;

use super::Ticket;

#[derive(Default)]
pub(super) struct Earmarks {
    by_ticket: BTreeMap<Ticket, u64>,
    total: u64,
}

impl Earmarks {
    pub(super) fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn get(&self, ticket: Ticket) -> u64 {
        self.by_ticket.get(&ticket).copied().unwrap_or(0)
    }

    pub(super) fn set(&mut self, ticket: Ticket, bytes: u64) {
        let old = match bytes {
            0 => self.by_ticket.remove(&ticket),
            _ => self.by_ticket.insert(ticket, bytes),
        };
        self.total = self.total - old.unwrap_or(0) + bytes;
    }

    /// The part of `free` that belongs to nobody.
    pub(super) fn spare(&self, free: i128) -> u64 {
        u64::try_from(free - i128::from(self.total)).unwrap_or(0)
    }

    /// The youngest waiter with an earmark, if all of them together are more than `free`.
    pub(super) fn youngest_above(&self, free: i128) -> Option<Ticket> {
        self.by_ticket.keys().next_back().copied().filter(|_| i128::from(self.total) > free)
    }
}
