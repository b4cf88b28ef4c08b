//! Noticing that every holder waits for another.

use ebbpool_sync::atomic::Ordering::Relaxed;

use super::{Arbiter, Dismissal, Outlook};

impl Arbiter<'_> {
    /// If no release can come, lets a waiter that fits jump the queue, or else fails the task of
    /// the youngest waiter that holds something.
    pub(super) fn break_deadlock(&mut self) {
        if !self.is_deadlocked() {
            return;
        }
        let queue = &self.books.queue;
        let mut running = queue.waiters.keys().filter(|ticket| !queue.admissions.contains(ticket));
        if let Some(&fits) =
            running.find(|ticket| queue.waiters[ticket].outlook(0) == Outlook::Ready)
        {
            self.books.queue.clear_earmarks();
            self.earmark(fits, u64::MAX);
            self.books.queue.waiters.entry(fits).and_modify(|waiter| waiter.jumps = true);
            self.rouse(fits);
        } else if let Some(youngest) = queue.youngest_holder() {
            // All its waiters: one that stayed would keep the task waiting, and doom another.
            let task = queue.waiters[&youngest].task.clone();
            self.dismiss_task(&task, Dismissal::Deadlocked);
            // Their earmarks may serve others.
            self.dispatch();
        }
    }

    fn is_deadlocked(&mut self) -> bool {
        let queue = &self.books.queue;
        let execution = u128::from(self.pool.ledger.load().0.execution);
        queue.stuck == queue.waiters.len() - queue.admissions.len()
            && execution > 0
            && queue.charged >= execution
            && self.pool.ledger.leaving().load(Relaxed) == 0
            && !queue.evicting.difference(&queue.admissions).any(|t| queue.waiters[t].hangs_on_pins())
            // Bytes on their way back belong to no task, and whoever frees them comes here next.
            && self.books.queue.recount() == execution
    }
}
