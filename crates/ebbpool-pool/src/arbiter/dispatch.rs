//! Entering and leaving the queue, and deciding whom to wake.
//!
//! No wake-up is lost. A request raises the `Waiters` alert, reads the figures and records what
//! it saw, all in one hold of the arbiter. Every later change either happens under the arbiter or
//! ends in an update of `free`, which returns the alert and sends its author here.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use ebbpool_policy::Claim;
use ebbpool_sync::atomic::Ordering::Relaxed;

use super::queue::Relay;
use super::{Arbiter, Bell, Dismissal, Outlook, Sleep, Ticket};
use crate::accounting::{Alert, Flag, Free, InHand, Side};
use crate::request::{Style, Want};
use crate::task::TaskState;

impl Arbiter<'_> {
    /// Gives a request a place. The caller has settled, and must look at the figures again.
    pub(crate) fn enrol(&mut self, task: &Arc<TaskState>, want: Want) -> Arc<Bell> {
        self.pool.ledger.raise(Alert::Waiters);
        if want.style != Style::Admit && task.waiters.fetch_add(1, Relaxed) == 0 {
            self.pool.set_flag(task, Flag::Waiting);
        }
        self.books.queue.push(task.clone(), want)
    }

    /// Gives up a place and its earmark, if it is still held.
    pub(crate) fn leave(&mut self, ticket: Ticket) -> Option<Arc<Bell>> {
        self.pass_relay(ticket);
        let waiter = self.books.queue.remove(ticket)?;
        let task = &waiter.task;
        if waiter.want.style != Style::Admit && task.waiters.fetch_sub(1, Relaxed) == 1 {
            self.pool.clear_flag(task, Flag::Waiting);
        }
        Some(waiter.bell)
    }

    /// Ends a wait from outside.
    pub(crate) fn dismiss(&mut self, ticket: Ticket, why: Dismissal) {
        if let Some(bell) = self.leave(ticket) {
            bell.dismissal.get_or_init(|| why);
            self.to_ring.0.push(bell);
        }
    }

    pub(crate) fn dismiss_task(&mut self, task: &TaskState, why: Dismissal) {
        for ticket in self.books.queue.tickets_of(task) {
            self.dismiss(ticket, why);
        }
    }

    /// Has the next dispatch look at the waiters of `task`, wherever they are in the queue.
    pub(crate) fn watch_task(&mut self, task: &TaskState) {
        let queue = &mut self.books.queue;
        queue.watching.extend(queue.tickets_of(task));
    }

    /// Wakes the waiters that might make `task` spill.
    pub(crate) fn rouse_hunters(&mut self, task: &TaskState) {
        let queue = &self.books.queue;
        for ticket in queue.tickets_of(task).into_iter().chain(queue.hunters.first().copied()) {
            self.rouse(ticket);
        }
    }

    /// Records that a waiter is at work, and how much to earmark for it meanwhile.
    pub(crate) fn note_awake(&mut self, ticket: Ticket, target: u64) {
        self.books.queue.set_sleep(ticket, None);
        self.books.queue.set_target(ticket, target);
    }

    /// Records that a waiter is about to evict. From here on it hears of every unpin.
    pub(crate) fn note_evicting(&mut self, ticket: Ticket) {
        let queue = &mut self.books.queue;
        if let Some(waiter) = queue.waiters.get_mut(&ticket) {
            waiter.relay = waiter.relay.and(Some(Relay::Tried));
            queue.evicting.insert(ticket);
        }
    }

    /// Records what a waiter saw before it sleeps.
    pub(crate) fn note_asleep(&mut self, ticket: Ticket, want: Want, sleep: Sleep) {
        let Some(waiter) = self.books.queue.waiters.get_mut(&ticket) else { return };
        (waiter.want, waiter.jumps) = (want, false);
        // If nothing is left to evict, the news is of no use to anybody.
        waiter.relay.take_if(|relay| *relay == Relay::Tried && want.evictable == 0);
        self.pass_relay(ticket);
        let queue = &mut self.books.queue;
        if !want.eviction_failed() {
            queue.evicting.remove(&ticket);
        }
        queue.note_charge(ticket);
        queue.set_sleep(ticket, Some(sleep));
    }

    /// Frees bytes that are in hand, earmarking them for `ticket` ahead of older waiters.
    pub(crate) fn deposit(&mut self, ticket: Option<Ticket>, bytes: InHand) {
        if bytes > 0 {
            self.pool.ledger.give(Side::Execution, bytes);
            ticket.into_iter().for_each(|ticket| self.earmark(ticket, bytes));
        }
    }

    /// Earmarks bytes that were freed on behalf of `ticket`, ahead of older waiters.
    pub(crate) fn earmark(&mut self, ticket: Ticket, bytes: u64) {
        let free = self.pool.ledger.free(Side::Execution).available();
        let surplus = free.saturating_sub(self.books.queue.earmarked);
        self.books.queue.earmark(ticket, bytes.min(surplus));
    }

    /// How much of `free`, which was read under the arbiter, belongs to waiters other than `ticket`.
    pub(crate) fn earmarked_for_others(&mut self, ticket: Option<Ticket>, free: Free) -> u64 {
        if self.books.queue.is_empty() {
            return 0;
        }
        let queue = &mut self.books.queue;
        queue.distribute(free.available());
        match ticket.and_then(|ticket| queue.waiters.get(&ticket)) {
            Some(own) if own.jumps => 0,
            own => queue.earmarked - own.map_or(0, |own| own.earmark),
        }
    }

    /// Whether a task that asks for admission has to wait behind an older one.
    pub(crate) fn has_older_admission(&self, ticket: Option<Ticket>) -> bool {
        self.books.queue.admissions.first().is_some_and(|&oldest| Some(oldest) != ticket)
    }

    /// Tells the oldest waiter that could not evict to try again. It tells the next.
    pub(crate) fn start_relay(&mut self) {
        let oldest = self.books.queue.evicting.first().copied();
        oldest.into_iter().for_each(|ticket| self.hand_relay(ticket));
    }

    /// Makes every waiter look again, after a change that may affect any of them.
    pub(crate) fn rouse_all(&mut self) {
        for ticket in self.books.queue.waiters.keys().copied().collect::<Vec<_>>() {
            self.rouse(ticket);
        }
    }

    /// Earmarks what has been freed, and wakes each waiter that now has something to do.
    pub(super) fn dispatch(&mut self) {
        if self.books.queue.is_empty() {
            (self.books.queue.cap_mark, self.books.queue.floor_mark) = (0, 0);
            self.pool.ledger.lower(Alert::Waiters);
            return;
        }
        let (load, free) = self.pool.ledger.load();
        self.books.queue.distribute(free.available());
        if self.stranded_bytes_serve_the_head() {
            self.books.queue.clear_stranded();
            self.books.queue.distribute(free.available());
        }
        let least = self.pool.terms(&load, &Claim::new(0));
        let queue = &mut self.books.queue;
        let head = queue.hungry.first().copied();

        // Only the head has a part of its bytes, so the rest need a look only if shares fell far
        // enough to fail a `grow` or to satisfy an `acquire`.
        let shares_fell = least.cap < queue.cap_mark || least.floor < queue.floor_mark;
        let candidates: Vec<Ticket> = if shares_fell {
            (queue.cap_mark, queue.floor_mark) = (0, 0);
            queue.waiters.keys().copied().collect()
        } else {
            queue.watching.iter().chain(&head).chain(queue.admissions.first()).copied().collect()
        };
        for ticket in candidates {
            self.reconsider(ticket);
        }
        let hunter = self.books.queue.hunters.first().copied();
        let (last_hunter, last_weight) =
            std::mem::replace(&mut self.books.queue.last_seen, (hunter, load.weight));
        // Lower shares can put a spillable task above its own.
        if let Some(hunter) = hunter
            && (load.weight > last_weight || Some(hunter) != last_hunter)
            && !self.pool.roster.is_empty()
        {
            self.rouse(hunter);
        }
        self.break_deadlock();
    }

    pub(super) fn rouse(&mut self, ticket: Ticket) {
        let bell = self.books.queue.waiters[&ticket].bell.clone();
        self.books.queue.set_sleep(ticket, None);
        self.to_ring.0.push(bell);
    }

    /// A younger waiter may sleep on what was evicted or spilled for it. It gets no more before the
    /// oldest is served, so if the oldest lacks just those bytes, each would keep the other waiting.
    fn stranded_bytes_serve_the_head(&self) -> bool {
        let queue = &self.books.queue;
        queue.hungry.first().is_some_and(|&ticket| {
            let head = &queue.waiters[&ticket];
            let stranded = queue.stranded - head.stranded;
            stranded > 0
                && head.sleep.is_some()
                && head.outlook(queue.earmarked - head.earmark - stranded) == Outlook::Ready
        })
    }

    /// Wakes a sleeper if it would now do anything other than go back to sleep.
    fn reconsider(&mut self, ticket: Ticket) {
        let queue = &self.books.queue;
        let waiter = &queue.waiters[&ticket];
        let Some(sleep) = waiter.sleep else { return };
        if waiter.want.style == Style::Admit && self.has_older_admission(Some(ticket)) {
            return;
        }
        match (sleep.outlook, waiter.outlook(queue.earmarked - waiter.earmark)) {
            (Outlook::Short(_), Outlook::Short(_)) => {
                self.books.queue.set_sleep(ticket, Some(sleep))
            }
            (Outlook::OverCap(then), Outlook::OverCap(now)) if then == now => {}
            _ => {
                self.books.queue.hunters.remove(&ticket);
                self.rouse(ticket);
            }
        }
    }

    fn hand_relay(&mut self, ticket: Ticket) {
        self.books
            .queue
            .waiters
            .entry(ticket)
            .and_modify(|waiter| waiter.relay = Some(Relay::Heard));
        self.rouse(ticket);
    }

    fn pass_relay(&mut self, from: Ticket) {
        let queue = &mut self.books.queue;
        if queue.waiters.get_mut(&from).is_some_and(|waiter| waiter.relay.take().is_some())
            && let Some(&next) = queue.evicting.range((Excluded(from), Unbounded)).next()
        {
            self.hand_relay(next);
        }
    }
}
