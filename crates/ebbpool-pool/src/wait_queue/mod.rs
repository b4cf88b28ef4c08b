//! The requests that wait, as a state machine with no threads, clock or atomics.
//!
//! The engine tells the queue what has happened and calls [`WaitQueue::dispatch`], which says whom
//! to wake. All that it does follows from four rules:
//!
//! 1. **Earmarks.** Free bytes are kept for the oldest waiter, as far as it may use them. A waiter
//!    is served once its earmark is all that it needs, and the next is then the oldest.
//! 2. **Loans.** A task that holds memory may borrow from the oldest waiter's earmark, since it may
//!    need more before it can let go. Once the waiter lacks only what was granted ahead of it, only
//!    those who still owe something may go on. A holder that has to wait too inherits this priority
//!    over the other holders.
//! 3. **Waking.** A sleeper is woken when it would now do something other than sleep. Nothing is
//!    passed from one waiter to the next, so none depends on another being polled.
//! 4. **Deadlock.** Sleepers that could not be served even if every running holder let go are
//!    deadlocked, and one is told.
//!
//! Earmarked bytes stay in the ledger's `free`. They are safe there because nobody takes from it
//! without the pool's lock while anybody waits.

mod deadlock;
mod dispatch;
mod earmarks;
mod loans;
mod priority;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use deadlock::Awaited;
use earmarks::Earmarks;
use ebbpool_sync::ThreadId;
use loans::Loans;
use priority::Heir;

use crate::need::{PoolFigures, TaskFigures, Want};

/// A place in the queue. Older places are lower.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

/// Whatever the engine keeps for a waiter. The queue reads these afresh, so they are never stale.
pub(crate) trait Member {
    fn task(&self) -> TaskFigures;

    /// Whether it has waited long enough to make anybody spill.
    fn is_impatient(&self) -> bool;

    /// The busy operators that it has asked to spill.
    fn awaited(&self, is_async: bool) -> Vec<Awaited>;
}

/// What a waiter saw before it slept.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sleep {
    /// The thread that it blocks, if it does.
    pub(crate) thread: Option<ThreadId>,
    /// Its [`excess`](crate::need::Need::excess).
    pub(crate) excess: u64,
    /// Whether it would have spilled its own task, were that not below its floor.
    pub(crate) awaits_floor: bool,
    /// The count of [unpins](WaitQueue::unpins) from before its last eviction.
    pub(crate) unpins: u64,
}

#[derive(Debug, Clone, Copy)]
enum State {
    /// It is at work, or has been woken.
    Awake,
    Asleep(Sleep),
    /// It has been woken to be told so.
    Deadlocked,
    /// Its earmark is all that it needs.
    Served,
}

struct Waiter<M> {
    member: M,
    want: Want,
    state: State,
}

pub(crate) struct WaitQueue<M> {
    waiters: BTreeMap<Ticket, Waiter<M>>,
    /// Those who compete for free bytes: all that are neither served nor over their cap.
    line: BTreeSet<Ticket>,
    /// Every waiter by its task, for cancellation.
    by_task: BTreeSet<(u64, Ticket)>,
    earmarks: Earmarks,
    loans: Loans,
    heir: Option<Heir>,
    /// Those that the engine has yet to wake.
    woken: Vec<Ticket>,
    /// How often a block has become evictable while somebody waited.
    unpins: u64,
    /// Set if a task has had more to spill since the last scan, and true if one was above its share.
    spillable: Option<bool>,
    /// How many waiters past scans have looked at, beyond what dispatches have paid for.
    scan_debt: usize,
    next: Ticket,
}

impl<M: Member> WaitQueue<M> {
    pub(crate) fn new() -> Self {
        let (waiters, line, by_task, earmarks, loans, heir) = Default::default();
        let (woken, unpins, spillable, scan_debt, next) = Default::default();
        Self {
            waiters,
            line,
            by_task,
            earmarks,
            loans,
            heir,
            woken,
            unpins,
            spillable,
            scan_debt,
            next,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub(crate) fn member(&mut self, ticket: Ticket) -> Option<&mut M> {
        self.waiters.get_mut(&ticket).map(|waiter| &mut waiter.member)
    }

    pub(crate) fn tickets_of(&self, task: u64) -> impl Iterator<Item = Ticket> {
        let tickets = self.by_task.range((task, Ticket(0))..=(task, Ticket(u64::MAX)));
        tickets.map(|&(_, ticket)| ticket)
    }

    /// Whether a waiter is still short of memory.
    pub(crate) fn is_unserved(&self, ticket: Ticket) -> bool {
        self.waiters.get(&ticket).is_some_and(|waiter| !matches!(waiter.state, State::Served))
    }

    pub(crate) fn unpins(&self) -> u64 {
        self.unpins
    }

    pub(crate) fn enqueue(&mut self, want: Want, member: impl FnOnce(Ticket) -> M) -> Ticket {
        let (ticket, member) = (self.next, member(self.next));
        self.next.0 += 1;
        self.set_in_line(ticket, true);
        self.by_task.insert((member.task().id, ticket));
        self.waiters.insert(ticket, Waiter { member, want, state: State::Awake });
        ticket
    }

    /// Takes a waiter out, however its wait has ended, and frees its earmark.
    pub(crate) fn remove(&mut self, ticket: Ticket) -> Option<M> {
        self.return_earmark(ticket);
        let Waiter { member, .. } = self.waiters.remove(&ticket)?;
        self.set_in_line(ticket, false);
        self.by_task.remove(&(member.task().id, ticket));
        if self.waiters.is_empty() {
            (self.loans, self.scan_debt) = Default::default();
        }
        Some(member)
    }

    /// Records that a waiter is at work on `want`. Returns whether it has been found deadlocked.
    pub(crate) fn resume(&mut self, ticket: Ticket, want: Want) -> bool {
        let Some(waiter) = self.waiters.get_mut(&ticket) else { return false };
        let is_deadlocked = matches!(waiter.state, State::Deadlocked);
        waiter.want = want;
        if !matches!(waiter.state, State::Served) {
            waiter.state = State::Awake;
        }
        is_deadlocked
    }

    /// Records that a waiter can do nothing now. What was reclaimed for it goes to the oldest, so
    /// that two sleepers never each keep a part of what the other lacks.
    pub(crate) fn sleep(&mut self, ticket: Ticket, sleep: Sleep) {
        self.return_earmark(ticket);
        self.set_state(ticket, State::Asleep(sleep));
        self.set_in_line(ticket, sleep.excess == 0);
    }

    /// Earmarks free bytes that were evicted or spilled for a waiter, ahead of older ones.
    pub(crate) fn note_reclaimed(&mut self, ticket: Ticket, bytes: u64, pool: &PoolFigures<'_>) {
        if let Some(waiter) = self.waiters.get(&ticket) {
            let earmark = self.earmarks.get(ticket) + bytes.min(self.earmarks.spare(pool.free));
            self.earmarks.set(ticket, earmark.min(waiter.want.claim.bytes));
        }
    }

    /// Records a grant to the request with this ticket, or to one that never had a place.
    pub(crate) fn note_grant(&mut self, ticket: Option<Ticket>, task: u64, bytes: u64) {
        if self.line.first().is_some_and(|&oldest| ticket.is_none_or(|ticket| ticket > oldest)) {
            self.loans.lend(task, bytes);
        }
    }

    pub(crate) fn note_release(&mut self, task: u64, bytes: u64) {
        self.loans.repay(task, bytes);
    }

    /// Records that a load is about to take earmarked bytes.
    pub(crate) fn note_load(&mut self, pool: &PoolFigures<'_>) {
        self.loans.lend_to_storage(pool.load.storage);
    }

    /// Records that a block has become evictable, which outdates every eviction that failed.
    pub(crate) fn note_unpin(&mut self) {
        self.unpins += 1;
    }

    /// Records that a waiter has now waited twice as long as when this was last called. It stops
    /// counting on its loans, and on an eviction that it has yet to try. So an idle borrower, or a
    /// future that is not polled, holds up other holders no longer than this.
    pub(crate) fn note_long_wait(&mut self, ticket: Ticket) {
        if self.line.first() == Some(&ticket) {
            self.loans.write_off();
        }
        if let Some(Waiter { want, state: State::Awake, .. }) = self.waiters.get_mut(&ticket) {
            want.evictable = 0;
        }
    }

    /// Records that a task has more to spill than waiters found when they looked.
    pub(crate) fn note_spillable(&mut self, is_above_share: bool) {
        self.spillable = Some(is_above_share || self.spillable == Some(true));
    }

    /// Hands over the waiters that are to be woken.
    pub(crate) fn take_woken(&mut self) -> impl Iterator<Item = &M> {
        let waiters = &self.waiters;
        self.woken.drain(..).filter_map(|ticket| Some(&waiters.get(&ticket)?.member))
    }

    /// Has a waiter look again. Until it does, nothing that the queue knows of it changes.
    pub(crate) fn nudge(&mut self, ticket: Ticket) {
        self.woken.push(ticket);
    }

    fn wake(&mut self, ticket: Ticket, state: State) {
        self.set_state(ticket, state);
        self.nudge(ticket);
    }

    fn return_earmark(&mut self, ticket: Ticket) {
        let bytes = self.earmarks.get(ticket);
        self.earmarks.set(ticket, 0);
        if let Some(waiter @ Waiter { state: State::Served, .. }) = self.waiters.get_mut(&ticket) {
            waiter.state = State::Awake;
            self.loans.repay(waiter.member.task().id, bytes);
        }
    }

    fn set_state(&mut self, ticket: Ticket, state: State) {
        self.waiters.get_mut(&ticket).expect("the ticket is in the queue").state = state;
    }

    /// Returns whether that is a change.
    fn set_in_line(&mut self, ticket: Ticket, in_line: bool) -> bool {
        let changed = if in_line { self.line.insert(ticket) } else { self.line.remove(&ticket) };
        self.loans.set_lender(self.line.first().copied());
        changed
    }
}
