//! What the oldest waiter leaves for everybody else: rules 1 and 2.

use super::Ticket;
use super::deadlock::{Short, waiting_tasks};
use super::loans::Loans;
use crate::need::{Need, TaskFigures};

/// What a waiter lacks beyond the free bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lack {
    /// Bytes that tasks held before its turn came.
    Release,
    /// Only blocks that are pinned. Any task may be the one that has them, so any may borrow.
    Unpins,
    /// Only what was granted ahead of it.
    Loans,
    /// Only blocks, which it has been woken to evict.
    Eviction,
}

/// A waiter that goes before others.
#[derive(Clone, Copy)]
pub(super) struct First {
    pub(super) ticket: Ticket,
    pub(super) task: u64,
    /// What it needs beyond what was reclaimed for it.
    pub(super) need: Need,
    pub(super) lacks: Lack,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Priority {
    pub(super) oldest: Option<First>,
    /// Its [`Heir`], and whether that goes first.
    pub(super) heir: Option<(First, bool)>,
}

impl Priority {
    /// What is left of `need` for a request of `task` that has `own` bytes set aside already.
    pub(super) fn apply(
        &self,
        need: Need,
        (ticket, task): (Option<Ticket>, &TaskFigures),
        own: u64,
        loans: &Loans,
    ) -> Need {
        let is_heir = self.heir.is_some_and(|(heir, _)| Some(heir.ticket) == ticket);
        let is_oldest = |oldest: First| ticket.is_some_and(|ticket| ticket <= oldest.ticket);
        if self.oldest.is_none_or(is_oldest) || self.heir.is_some_and(|(_, first)| is_heir && first)
        {
            return need;
        }
        let (holds, owes) = (task.charge() > 0, loans.is_owed_by(task.id));
        // An heir keeps nothing from newcomers that the oldest does not keep already.
        let heir = self
            .heir
            .map(|(heir, _)| heir)
            .filter(|heir| !is_heir && matches!(heir.lacks, Lack::Loans | Lack::Eviction));
        self.oldest.into_iter().chain(heir).fold(need, |need, first| match first.lacks {
            Lack::Unpins => need,
            Lack::Release if holds => need,
            Lack::Release => need.without(first.need.usable(), own),
            Lack::Loans if holds && owes && task.id != first.task => need,
            Lack::Loans => need.held_back(own),
            Lack::Eviction => need.after(&first.need, own),
        })
    }
}

/// Priority inheritance: the oldest waiter waits for holders, so a holder that waits too goes before
/// other holders.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Heir {
    pub(super) ticket: Ticket,
    /// Whether the oldest cannot be served before another waiter lets go. It then keeps nothing from
    /// its heir.
    pub(super) goes_first: bool,
}

impl Heir {
    /// The oldest waiting holder that running holders could serve. If it is to go first, one that
    /// has borrowed already is better than one that would start to.
    pub(super) fn of(
        oldest: Ticket,
        waiters: &[Short],
        are_independent: bool,
        loans: &Loans,
    ) -> Option<Self> {
        let oldest = waiters.iter().find(|waiter| waiter.ticket == oldest)?;
        let kept = Some(if are_independent { 0 } else { waiting_tasks(waiters).values().sum() });
        let goes_first = oldest.tolerance < kept;
        let holders = (waiters.iter())
            .filter(|it| it.ticket > oldest.ticket && it.task.charge() > 0 && it.tolerance >= kept);
        let heir =
            holders.min_by_key(|it| (goes_first && !loans.is_owed_by(it.task.id), it.ticket))?;
        Some(Self { ticket: heir.ticket, goes_first })
    }
}
