//! Applying the rules: what a request may have, and whom to wake.

use super::deadlock::{self, Short};
use super::priority::{First, Heir, Lack, Priority};
use super::{Member, State, Ticket, WaitQueue, Waiter};
use crate::need::{Call, Need, PoolFigures, TaskFigures, Want};

/// How many waiters one dispatch pays for looking at. A longer queue is looked through only every
/// so many dispatches, so that no event costs in proportion to its length.
const SCAN_ALLOWANCE: usize = 32;

impl<M: Member> WaitQueue<M> {
    /// What a request can have, given those who wait. `in_hand` are bytes evicted for it.
    pub(crate) fn need(
        &mut self,
        (ticket, want): (Option<Ticket>, &Want),
        task: &TaskFigures,
        pool: &PoolFigures<'_>,
        in_hand: u64,
    ) -> Need {
        if self.is_empty() || want.is_scratch {
            return want.need(task, &pool.after_releasing(in_hand));
        }
        let pool = self.serve_in_order(pool);
        self.need_behind(&self.priority(&pool), (ticket, want), task, &pool, in_hand)
    }

    /// The free bytes that a cache has to leave. A load that `borrows` may use the oldest waiter's
    /// earmark, for it may be a holder's, until that waiter lacks only what loads have borrowed.
    pub(crate) fn kept_from_storage(&mut self, pool: &PoolFigures<'_>, borrows: bool) -> u64 {
        let pool = self.serve_in_order(pool);
        let Some(oldest) = self.priority(&pool).oldest else { return self.earmarks.total() };
        let repaid = PoolFigures { free: pool.free + i128::from(pool.borrowed), ..pool };
        let lends =
            || self.need_of(oldest.ticket, &Priority::default(), &repaid, 0).grant().is_none();
        let kept = match oldest.lacks {
            Lack::Release | Lack::Loans if borrows && lends() => 0,
            Lack::Loans => self.earmarks.spare(pool.free),
            Lack::Release | Lack::Eviction => oldest.need.usable(),
        };
        self.earmarks.total() + kept
    }

    /// Applies the rules after any event. It always serves the oldest waiters. If it returns
    /// `false` it has put off looking at the rest, and the caller has to [`owe_scan`](Self::owe_scan)
    /// and dispatch again soon.
    pub(crate) fn dispatch(&mut self, pool: &PoolFigures<'_>) -> bool {
        self.scan_debt = self.scan_debt.saturating_sub(SCAN_ALLOWANCE);
        let scans = self.scan_debt == 0;
        if scans {
            self.scan(pool);
        } else {
            self.serve_in_order(pool);
        }
        scans
    }

    /// Has the next dispatch look at every waiter.
    pub(crate) fn owe_scan(&mut self) {
        self.scan_debt = 0;
    }

    /// Applies the rules to every waiter.
    fn scan(&mut self, pool: &PoolFigures<'_>) {
        let pool = self.serve_in_order(pool);
        self.scan_debt = self.len();
        if let Some(is_above_share) = self.spillable.take() {
            let may_spill = |it: &Waiter<M>| {
                it.member.is_impatient() || is_above_share && it.want.call == Call::Grow
            };
            let tickets =
                self.waiters.iter().filter(|(_, it)| may_spill(it)).map(|(&ticket, _)| ticket);
            tickets.collect::<Vec<_>>().into_iter().for_each(|ticket| self.wake(ticket));
        }
        loop {
            let mut short = self.unserved(&pool);
            self.heir = self.line.first().and_then(|&oldest| Heir::of(oldest, &short, &self.loans));
            let (mut priority, mut has_changed) = (self.priority(&pool), false);
            for waiter in &short {
                if self.review(waiter.ticket, &priority, &pool) {
                    (priority, has_changed) = (self.priority(&pool), true);
                }
            }
            // Another may be the heir now, and be served as such.
            if !has_changed {
                short.retain(|it| matches!(self.waiters[&it.ticket].state, State::Asleep(_)));
                return self.report_deadlocks(short);
            }
        }
    }

    fn unserved(&self, pool: &PoolFigures<'_>) -> Vec<Short> {
        let unserved =
            self.waiters.iter().filter_map(|(&ticket, Waiter { member, want, state })| {
                let (thread, is_over_cap) = match *state {
                    State::Served => return None,
                    State::Asleep(sleep) => (sleep.thread, sleep.excess > 0),
                    State::Awake | State::Deadlocked => (None, false),
                };
                let (task, awaited) = (member.task(), member.awaited());
                Some(Short {
                    ticket,
                    task,
                    thread,
                    awaited,
                    tolerance: want.tolerance(&task, pool),
                    is_over_cap,
                })
            });
        unserved.collect()
    }

    /// Rule 4.
    fn report_deadlocks(&mut self, sleepers: Vec<Short>) {
        for ticket in deadlock::victims(sleepers) {
            self.set_state(ticket, State::Deadlocked);
            self.wake(ticket);
        }
    }

    /// Serves waiters from the oldest on, until one is short. Returns the figures with the loans
    /// to storage in them.
    fn serve_in_order<'a>(&mut self, pool: &PoolFigures<'a>) -> PoolFigures<'a> {
        let pool = PoolFigures { borrowed: self.loans.owed_by_storage(pool.load.storage), ..*pool };
        // Debt or scratch memory may have eaten into the earmarks. The oldest keep theirs.
        while let Some(youngest) = self.earmarks.youngest_above(pool.free) {
            self.return_earmark(youngest);
            self.set_in_line(youngest, true);
        }
        while let Some(&oldest) = self.line.first()
            && self.review(oldest, &Priority::default(), &pool)
        {}
        pool
    }

    /// Rule 3, for one waiter. Returns whether the line has changed.
    fn review(&mut self, ticket: Ticket, ahead: &Priority, pool: &PoolFigures<'_>) -> bool {
        let need = self.need_of(ticket, ahead, pool, 0);
        if need.grant().is_some() {
            self.set_in_line(ticket, false);
            self.earmarks.set(ticket, need.usable());
            self.note_grant(Some(ticket), self.waiters[&ticket].member.task().id, need.usable());
            self.set_state(ticket, State::Served);
            self.wake(ticket);
            return true;
        }
        if let State::Asleep(sleep) = self.waiters[&ticket].state
            && (need.can_proceed()
                || need.excess != sleep.excess
                || (sleep.awaits_floor && !need.is_below_floor()))
        {
            self.wake(ticket);
        }
        self.set_in_line(ticket, need.excess == 0)
    }

    fn priority(&self, pool: &PoolFigures<'_>) -> Priority {
        let first = |ticket| {
            let need_with = |repaid| self.need_of(ticket, &Priority::default(), pool, repaid);
            let (need, loans) = (need_with(0), self.loans.total());
            let lacks = if need.eviction() > 0 {
                Lack::Eviction
            } else if loans > 0 && need_with(loans).can_proceed() {
                Lack::Loans
            } else {
                Lack::Release
            };
            let task = self.waiters[&ticket].member.task().id;
            First { ticket, task, need: need.beyond(self.earmarks.get(ticket)), lacks }
        };
        let heir = self.heir.filter(|heir| self.line.contains(&heir.ticket));
        let heir = heir.map(|heir| (first(heir.ticket), heir.goes_first));
        Priority { oldest: self.line.first().copied().map(first), heir }
    }

    /// What a waiter could have if tasks gave back `released` bytes.
    fn need_of(
        &self,
        ticket: Ticket,
        ahead: &Priority,
        pool: &PoolFigures<'_>,
        released: u64,
    ) -> Need {
        let Waiter { ref member, mut want, state } = self.waiters[&ticket];
        if matches!(state, State::Asleep(sleep) if sleep.unpins != self.unpins) {
            want.evictable = u64::MAX;
        }
        self.need_behind(ahead, (Some(ticket), &want), &member.task(), pool, released)
    }

    fn need_behind(
        &self,
        priority: &Priority,
        (ticket, want): (Option<Ticket>, &Want),
        task: &TaskFigures,
        pool: &PoolFigures<'_>,
        in_hand: u64,
    ) -> Need {
        let own = ticket.map_or(0, |ticket| self.earmarks.get(ticket));
        let pool = pool.after_granting(self.earmarks.total() - own).after_releasing(in_hand);
        let need =
            priority.apply(want.need(task, &pool), (ticket, task), own + in_hand, &self.loans);
        if ticket.is_some_and(|ticket| !self.is_unserved(ticket)) { need.served(own) } else { need }
    }
}
