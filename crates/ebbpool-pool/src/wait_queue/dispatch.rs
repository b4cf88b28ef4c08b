//! Applying the rules: what a request may have, and whom to wake.

use super::deadlock::{self, Short};
use super::priority::{First, Heir, Lack, Priority};
use super::{Member, State, Ticket, WaitQueue, Waiter};
use crate::need::{Call, Need, PoolFigures, TaskFigures, Want};

/// Every dispatch looks at every waiter of a queue that is no longer than this.
const SHORT_QUEUE: usize = 32;
/// A longer one is looked through once in every so many dispatches, one for this many waiters, so
/// that no event costs in proportion to its length.
const WAITERS_FOR_A_DISPATCH: usize = 2;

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
            Lack::Release | Lack::Unpins | Lack::Loans if borrows && lends() => 0,
            Lack::Loans => self.earmarks.spare(pool.free),
            Lack::Release | Lack::Unpins | Lack::Eviction => oldest.need.usable(),
        };
        self.earmarks.total() + kept
    }

    /// Applies the rules after any event. It always serves the oldest waiters. If it returns
    /// `false` it has put off looking at the rest, and the caller has to [`owe_scan`](Self::owe_scan)
    /// and dispatch again soon.
    pub(crate) fn dispatch(&mut self, pool: &PoolFigures<'_>) -> bool {
        self.scan_debt = self.scan_debt.saturating_sub(WAITERS_FOR_A_DISPATCH);
        let scans = self.scan_debt == 0 || self.len() <= SHORT_QUEUE;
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
        self.offer_spillable();
        loop {
            let (mut short, at_most) = self.unserved(&pool);
            // Usually each could be served even if all the others kept what they hold.
            let are_independent = short.iter().all(|it| it.tolerance >= Some(at_most));
            self.heir = self
                .line
                .first()
                .and_then(|&oldest| Heir::of(oldest, &short, are_independent, &self.loans));
            let (mut priority, mut has_changed) = (self.priority(&pool), false);
            for waiter in &short {
                if self.review(waiter.ticket, &priority, &pool) {
                    (priority, has_changed) = (self.priority(&pool), true);
                }
            }
            // Another may be the heir now, and be served as such.
            if !has_changed {
                short.retain(|it| {
                    !are_independent && matches!(self.waiters[&it.ticket].state, State::Asleep(_))
                });
                return self.report_deadlocks(short);
            }
        }
    }

    /// Has the oldest waiters that may make a task spill look again. In a long queue, the rest do so
    /// when their wait next doubles.
    fn offer_spillable(&mut self) {
        let Some(is_above_share) = self.spillable.take() else { return };
        let may_spill = self.waiters.iter().filter(|(_, Waiter { member, want, state })| {
            !matches!(state, State::Served)
                && (member.is_impatient() || (is_above_share && want.call == Call::Grow))
        });
        self.woken.extend(may_spill.map(|(&ticket, _)| ticket).take(SHORT_QUEUE));
    }

    /// The waiters that are short of memory, and no less than all that they keep from each other.
    fn unserved(&self, pool: &PoolFigures<'_>) -> (Vec<Short>, u64) {
        let mut unserved = Vec::with_capacity(self.len());
        for (&ticket, Waiter { member, want, state }) in &self.waiters {
            let (thread, is_over_cap) = match *state {
                State::Served => continue,
                State::Asleep(sleep) => (sleep.thread, sleep.excess > 0),
                State::Awake | State::Deadlocked => (None, false),
            };
            let (task, awaited) = (member.task(), member.awaited(thread.is_none()));
            unserved.push(Short {
                ticket,
                want: *want,
                task,
                thread,
                awaited,
                tolerance: None,
                is_over_cap,
            });
        }
        let at_most = unserved.iter().map(Short::keeps_at_most).fold(0, u64::saturating_add);
        unserved
            .iter_mut()
            .for_each(|it| it.tolerance = it.want.tolerance(&it.task, pool, at_most));
        (unserved, at_most)
    }

    /// Rule 4.
    fn report_deadlocks(&mut self, sleepers: Vec<Short>) {
        for ticket in deadlock::victims(sleepers) {
            self.wake(ticket, State::Deadlocked);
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
            self.wake(ticket, State::Served);
            return true;
        }
        if let State::Asleep(sleep) = self.waiters[&ticket].state
            && (need.can_proceed()
                || need.excess != sleep.excess
                || (sleep.awaits_floor && !need.is_below_floor()))
        {
            self.wake(ticket, State::Awake);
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
            } else if need.lacks_unpins() {
                Lack::Unpins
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
