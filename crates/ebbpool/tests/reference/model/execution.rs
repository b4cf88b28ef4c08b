//! The rules of tasks and reservations.

use ebbpool::{Claim, Elastic, Load, MAX_BUDGET, Policy, Terms};

use super::storage::Sparing;
use super::{Model, clamp};
use crate::step::*;

#[derive(Debug)]
pub(super) struct Work {
    pub(super) sizes: [i128; OPERATORS],
    /// The size of each at its last spill, if that freed nothing.
    pub(super) spent_at: [Option<i128>; OPERATORS],
    says_it_spills: [bool; OPERATORS],
    pub(super) weight: i128,
    pub(super) limit: i128,
    guarantee: Option<i128>,
    cancelled: bool,
    /// An `acquire` has granted 0, and no shrink has left the task empty since.
    lingers: bool,
}

impl Default for Work {
    fn default() -> Self {
        let (sizes, spent_at, guarantee, cancelled, lingers) = Default::default();
        let says_it_spills = std::array::from_fn(|operator| operator >= PLAIN);
        let (weight, limit) = (1, u64::MAX.into());
        Self { sizes, spent_at, says_it_spills, weight, limit, guarantee, cancelled, lingers }
    }
}

impl Work {
    pub(super) fn held(&self) -> i128 {
        self.sizes.iter().sum()
    }

    pub(super) fn charge(&self) -> i128 {
        self.held().max(self.guarantee.unwrap_or(0))
    }

    /// What is guaranteed and not yet held.
    fn prepaid(&self) -> i128 {
        self.charge() - self.held()
    }

    fn is_active(&self) -> bool {
        self.held() > 0 || self.lingers || self.guarantee.is_some()
    }

    pub(super) fn shrink(&mut self, operator: usize, bytes: i128) {
        self.sizes[operator] -= bytes;
        self.lingers &= self.held() > 0;
    }
}

#[derive(Clone, Copy)]
pub(super) struct Ask {
    pub(super) task: usize,
    pub(super) operator: usize,
    pub(super) bytes: i128,
    may_write: bool,
    /// Nothing is left to spill.
    last_resort: bool,
    /// The operator has been asked to spill, and freed nothing.
    cannot_spill: bool,
    is_admission: bool,
}

impl Ask {
    pub(super) fn by(task: usize) -> Self {
        let (operator, bytes, last_resort, cannot_spill, is_admission) = Default::default();
        Self { task, operator, bytes, may_write: true, last_resort, cannot_spill, is_admission }
    }
}

impl Model {
    /// Answers `None` to a call on a cache.
    pub(super) fn call_task(&mut self, call: Call, at: At, bytes: i128) -> Option<Answer> {
        let At { task, operator, .. } = at;
        let ask = Ask { operator, bytes, ..Ask::by(task) };
        let work = &mut self.tasks[task];
        match call {
            Call::TryGrow | Call::Grow { .. } if bytes == 0 => {}
            Call::Acquire { .. } | Call::TryAcquire if bytes == 0 => {
                return Some(Answer::Granted(0));
            }
            Call::TryGrow | Call::Grow { .. } | Call::Acquire { .. } | Call::TryAcquire
                if work.cancelled =>
            {
                return Some(Answer::Cancelled);
            }
            Call::TryGrow => {
                let ask = Ask { may_write: false, ..ask };
                if !self.take(ask) && !self.take(Ask { last_resort: true, ..ask }) {
                    return Some(Answer::Refused);
                }
            }
            Call::Grow { .. } => return Some(self.grow(ask)),
            Call::Acquire { .. } => return Some(self.acquire(ask, true)),
            Call::TryAcquire => return Some(self.acquire(Ask { may_write: false, ..ask }, false)),
            Call::ForceGrow => return Some(self.force_grow(ask)),
            Call::TryShrink if bytes > work.sizes[operator] => return Some(Answer::Invalid),
            Call::TryShrink => work.shrink(operator, bytes),
            Call::Free => {
                let size = work.sizes[operator];
                work.shrink(operator, size);
                return Some(Answer::Granted(clamp(size)));
            }
            Call::Move => {
                let bytes = bytes.min(work.sizes[operator % PLAIN]);
                work.sizes[(operator + 1) % PLAIN] += bytes;
                work.shrink(operator % PLAIN, bytes);
            }
            Call::Renew => {
                work.says_it_spills[operator] = false;
                work.shrink(operator, 0);
            }
            Call::SetSpillable(spills) => work.says_it_spills[operator % PLAIN] = spills,
            Call::Cancel => work.cancelled = true,
            Call::Restart { weight, limited } => {
                *work = Work { weight: weight.into(), ..Work::default() };
                work.limit = if limited { bytes } else { work.limit };
            }
            Call::Admit => {
                *work = Work::default();
                let admitted = self.admit(Ask { operator: 0, is_admission: true, ..ask });
                self.tasks[task] = Work { guarantee: admitted.then_some(bytes), ..Work::default() };
                return Some(Answer::Stored(admitted));
            }
            _ => return None,
        }
        Some(Answer::Done)
    }

    /// Spark's formulas. `Elastic` has no other definition than its answers through the `Policy`
    /// trait, which are a pure function of the figures that the model puts to it.
    pub(super) fn terms(&self, ask: Ask, caller: usize) -> Terms {
        let work = &self.tasks[ask.task];
        let active = (0..TASKS)
            .filter(|&task| task == caller || (self.tasks[task].is_active() && !ask.is_admission));
        let weight: i128 = active.map(|task| self.tasks[task].weight).sum();
        let portion = |bytes: i128| clamp(bytes * work.weight / weight.max(1));

        let (region, storage) = (self.execution_region(), self.borrowed());
        let mut terms = if self.setup.rules == Rules::Elastic {
            let policy = Elastic::new(self.setup.storage_fraction).unwrap();
            let [execution, storage, weight] = [self.execution(), storage, weight].map(clamp);
            let load = Load { layout: policy.layout(clamp(region)), execution, storage, weight };
            let mut claim = Claim::new(clamp(ask.bytes));
            (claim.reserved, claim.weight) = (clamp(work.sizes[ask.operator]), clamp(work.weight));
            claim.spillable = work.says_it_spills[ask.operator] && !ask.cannot_spill;
            claim.reclaimable = ask.operator >= PLAIN;
            claim.last_resort = ask.last_resort;
            policy.terms(&load, &claim)
        } else {
            let cap = portion(region - storage.min(self.protected()));
            let (execution_limit, protected) = (clamp(region), clamp(self.protected()));
            Terms {
                cap,
                floor: portion(region - storage) / 2,
                share: cap,
                execution_limit,
                protected,
            }
        };
        let guarantee = clamp(work.guarantee.unwrap_or(0));
        terms.cap = terms.cap.max(guarantee).min(clamp(work.limit));
        terms.share = terms.share.max(guarantee);
        terms
    }

    /// Negative if the task is above its cap.
    pub(super) fn below_cap(&self, ask: Ask) -> i128 {
        i128::from(self.terms(ask, ask.task).cap) - self.tasks[ask.task].held()
    }

    /// How far the task would be above its share with `more` bytes, for each unit of its weight.
    pub(super) fn above_share(&self, task: usize, more: i128, caller: usize) -> u64 {
        let (work, share) = (&self.tasks[task], self.terms(Ask::by(task), caller).share);
        clamp(work.held() + more - i128::from(share)).div_ceil(clamp(work.weight))
    }

    /// What is left below the policy's limit on all tasks together.
    pub(super) fn below_limit(&self, ask: Ask) -> i128 {
        i128::from(self.terms(ask, ask.task).execution_limit) - self.execution()
    }

    /// The part of a request that a guarantee has not paid for.
    fn unpaid(&self, ask: Ask) -> i128 {
        ask.bytes - self.tasks[ask.task].prepaid()
    }

    /// The storage that the request may evict. Nothing is protected while there is debt.
    pub(super) fn unprotected(&self, ask: Ask) -> i128 {
        let in_debt = self.free_for_execution() < 0;
        let protected = if in_debt { 0 } else { self.terms(ask, ask.task).protected };
        (self.borrowed() - i128::from(protected)).max(0)
    }

    /// What has to be released before an all-or-nothing request is granted: by its own task if it
    /// would pass its cap, and otherwise by anyone.
    pub(super) fn shortfall(&self, ask: Ask, evictable: i128) -> i128 {
        let excess = ask.bytes - self.below_cap(ask);
        if excess > 0 || self.unpaid(ask) <= 0 {
            return excess;
        }
        let obtainable = self.free_for_execution() + self.unprotected(ask).min(evictable);
        self.unpaid(ask) - obtainable.min(self.below_limit(ask))
    }

    fn evict_for(&mut self, ask: Ask) {
        if self.unpaid(ask) > 0 {
            let needed = self.unpaid(ask).min(self.below_limit(ask)) - self.free_for_execution();
            self.evict(needed.min(self.unprotected(ask)), Sparing::nothing(ask.may_write));
        }
    }

    /// Grants everything, or does nothing.
    fn take(&mut self, ask: Ask) -> bool {
        let evictable = self.storage.evictable(Sparing::nothing(ask.may_write));
        let fits = self.shortfall(ask, evictable) <= 0;
        if fits {
            self.evict_for(ask);
            self.tasks[ask.task].sizes[ask.operator] += ask.bytes;
        }
        fits
    }

    fn admit(&mut self, ask: Ask) -> bool {
        // While other tasks run, it would rather wait for them than take protected storage.
        if self.take(Ask { last_resort: self.execution() == 0, ..ask }) {
            return true;
        }
        let (ask, mut fruitless) = (Ask { last_resort: true, ..ask }, Vec::new());
        while !self.take(ask) {
            if ask.bytes > self.below_cap(ask)
                || !self.spill(self.anybody(ask, &fruitless), &mut fruitless)
            {
                return false;
            }
        }
        true
    }

    fn acquire(&mut self, mut ask: Ask, may_spill: bool) -> Answer {
        let mut fruitless = Vec::new();
        loop {
            self.evict_for(ask);
            let floor = self.terms(ask, ask.task).floor.into();
            let room = self.free_for_execution().min(self.below_limit(ask)).max(0);
            let below_cap = self.below_cap(ask);

            let work = &mut self.tasks[ask.task];
            let granted = ask.bytes.min(below_cap).min(work.prepaid() + room).max(0);
            if granted == ask.bytes || work.held() + granted >= work.limit.min(floor) {
                work.sizes[ask.operator] += granted;
                work.lingers = true;
                return Answer::Granted(clamp(granted));
            }
            if std::mem::replace(&mut ask.last_resort, true)
                && !(may_spill && self.spill(self.anybody(ask, &fruitless), &mut fruitless))
            {
                return Answer::Waited;
            }
        }
    }

    fn force_grow(&mut self, ask: Ask) -> Answer {
        if self.execution() + ask.bytes - self.tasks[ask.task].prepaid() > MAX_BUDGET.into() {
            return Answer::Invalid;
        }
        self.tasks[ask.task].sizes[ask.operator] += ask.bytes;
        if self.is_shared() && ask.bytes > 0 {
            self.evict_debt(false);
        }
        if ask.bytes > 0 {
            self.spill_debt();
        }
        Answer::Done
    }

    /// Every call has a deadline of zero, so where it would wait it spills anybody, and then fails.
    fn grow(&mut self, mut ask: Ask) -> Answer {
        let (mut fruitless, mut evictable) = (Vec::new(), i128::MAX);
        let mut searched = None;
        while !self.take(ask) {
            // Until it has tried to evict, a request cannot know how much of the cache is pinned.
            if self.shortfall(ask, evictable) <= 0 {
                evictable = self.storage.evictable(Sparing::nothing(true));
            }
            let work = &self.tasks[ask.task];
            let fixed = (0..OPERATORS)
                .filter(|&operator| operator < PLAIN || fruitless.contains(&(ask.task, operator)));
            let fixed: i128 = fixed.map(|operator| work.sizes[operator]).sum();
            let excess = (ask.bytes - self.below_cap(ask)).max(0);
            if fixed + ask.bytes > work.held() + self.below_cap(ask) {
                return Answer::Refused;
            }

            let itself = self.operators(&fruitless, |it| it == (ask.task, ask.operator));
            if searched != Some(excess) {
                if !self.spill(self.first_to_spill(ask, evictable, &fruitless), &mut fruitless) {
                    searched = Some(excess);
                    ask.cannot_spill |= ask.operator >= PLAIN && itself.is_empty();
                }
            } else if std::mem::replace(&mut ask.last_resort, true) {
                let others = self.anybody(ask, &fruitless);
                if !self.spill(if others.is_empty() { itself } else { others }, &mut fruitless) {
                    ask.cannot_spill = ask.operator >= PLAIN;
                    return if self.take(ask) { Answer::Done } else { Answer::Waited };
                }
            }
        }
        Answer::Done
    }
}
