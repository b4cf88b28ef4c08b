//! Noticing that every holder waits for another.

use std::collections::BTreeMap;

use ebbpool_sync::atomic::Ordering::Relaxed;

use super::{Arbiter, Dismissal, Outlook};
use crate::request::Style;

impl Arbiter<'_> {
    /// If no release can come, lets a waiter that fits jump the queue, or else fails the youngest
    /// waiter that holds something.
    pub(super) fn break_deadlock(&mut self) {
        let queue = &self.books.queue;
        let (stuck, charges) = queue.stuck;
        let execution = self.pool.ledger.load().0.execution;
        // The recorded charges count a task once for each of its waiters, so this only rules out.
        if stuck < queue.waiters.len() - queue.admissions.len()
            || execution == 0
            || charges < execution.into()
            || self.pool.ledger.leaving().load(Relaxed) > 0
        {
            return;
        }
        let running = || queue.waiters.values().filter(|waiter| waiter.want.style != Style::Admit);
        let charges: BTreeMap<u64, u64> = running()
            .map(|waiter| &waiter.task)
            .map(|task| (task.id, task.charge(task.holding.load())))
            .collect();
        // Bytes on their way back belong to no task, and whoever frees them comes here next.
        if charges.values().sum::<u64>() != execution {
            return;
        }

        let mut tickets = running().map(|waiter| waiter.bell.ticket);
        if let Some(fits) = tickets.find(|&ticket| self.outlook(ticket, 0) == Outlook::Ready) {
            drop(tickets);
            self.books.queue.clear_earmarks();
            self.earmark(fits, u64::MAX);
            self.books.queue.waiters.entry(fits).and_modify(|waiter| waiter.jumps = true);
            self.rouse(fits);
        } else if let Some(youngest) = running().rfind(|waiter| charges[&waiter.task.id] > 0) {
            let ticket = youngest.bell.ticket;
            drop(tickets);
            self.dismiss(ticket, Dismissal::Deadlocked);
            // Its earmark may serve others, and a sibling may keep its task waiting.
            self.dispatch();
        }
    }
}
