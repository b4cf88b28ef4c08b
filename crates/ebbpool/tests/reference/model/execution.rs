//! The rules of tasks and reservations.

use ebbpool::{Claim, Elastic, Load, MAX_BUDGET, Policy, Terms};

use super::storage::Sparing;
use super::{Model, clamp};
use crate::step::*;

#[derive(Debug)]
pub(super) struct Work {
    pub(super) sizes: [i128; OPERATORS],
    says_it_spills: [bool; OPERATORS],
    weight: i128,
    limit: i128,
    guarantee: Option<i128>,
    cancelled: bool,
    /// An `acquire` has granted 0, and no shrink has left the task empty since.
    lingers: bool,
}

impl Default for Work {
    fn default() -> Self {
        let (sizes, guarantee, cancelled, lingers) = Default::default();
        let says_it_spills = std::array::from_fn(|operator| operator >= PLAIN);
        let (weight, limit) = (1, u64::MAX.into());
        Self { sizes, says_it_spills, weight, limit, guarantee, cancelled, lingers }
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

    fn shrink(&mut self, operator: usize, bytes: i128) {
        self.sizes[operator] -= bytes;
        self.lingers &= self.held() > 0;
    }
}

#[derive(Clone, Copy)]
struct Ask {
    task: usize,
    operator: usize,
    bytes: i128,
    may_write: bool,
    /// Nothing is left to spill.
    last_resort: bool,
    /// The operator has been asked to spill, and freed nothing.
    cannot_spill: bool,
}

impl Ask {
    fn by(task: usize) -> Self {
        let (operator, bytes, last_resort, cannot_spill) = Default::default();
        Self { task, operator, bytes, may_write: true, last_resort, cannot_spill }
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
            Call::Acquire { .. } => return Some(self.acquire(ask)),
            Call::TryAcquire => return Some(self.acquire(Ask { may_write: false, ..ask })),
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
                // While other tasks run, it would rather wait for them than take protected storage.
                let last_resort = self.execution() == 0;
                let admitted =
                    self.take(Ask { operator: 0, cannot_spill: true, last_resort, ..ask });
                self.tasks[task] = Work { guarantee: admitted.then_some(bytes), ..Work::default() };
                return Some(Answer::Stored(admitted));
            }
            _ => return None,
        }
        Some(Answer::Done)
    }

    /// Spark's formulas. `Elastic` has no other definition than its answers through the `Policy`
    /// trait, which are a pure function of the figures that the model puts to it.
    fn terms(&self, ask: Ask, caller: usize) -> Terms {
        let work = &self.tasks[ask.task];
        let active = (0..TASKS).filter(|&task| task == caller || self.tasks[task].is_active());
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
    pub(super) fn below_cap(&self, task: usize) -> i128 {
        i128::from(self.terms(Ask::by(task), task).cap) - self.tasks[task].held()
    }

    /// How far the task would be above its share with `more` bytes, for each unit of its weight.
    fn above_share(&self, task: usize, more: i128, caller: usize) -> u64 {
        let (work, share) = (&self.tasks[task], self.terms(Ask::by(task), caller).share);
        clamp(work.held() + more - i128::from(share)).div_ceil(clamp(work.weight))
    }

    /// What is left below the policy's limit on all tasks together.
    fn below_limit(&self, ask: Ask) -> i128 {
        i128::from(self.terms(ask, ask.task).execution_limit) - self.execution()
    }

    /// The part of a request that a guarantee has not paid for.
    fn unpaid(&self, ask: Ask) -> i128 {
        ask.bytes - self.tasks[ask.task].prepaid()
    }

    /// The storage that the request may evict. Nothing is protected while there is debt.
    fn unprotected(&self, ask: Ask) -> i128 {
        let in_debt = self.free_for_execution() < 0;
        let protected = if in_debt { 0 } else { self.terms(ask, ask.task).protected };
        (self.borrowed() - i128::from(protected)).max(0)
    }

    /// What has to be released before an all-or-nothing request is granted: by its own task if it
    /// would pass its cap, and otherwise by anyone.
    fn shortfall(&self, ask: Ask, evictable: i128) -> i128 {
        let excess = ask.bytes - self.below_cap(ask.task);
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

    fn acquire(&mut self, ask: Ask) -> Answer {
        for ask in [ask, Ask { last_resort: true, ..ask }] {
            self.evict_for(ask);
            let floor = self.terms(ask, ask.task).floor.into();
            let room = self.free_for_execution().min(self.below_limit(ask));
            let room = if self.unpaid(ask) <= 0 { 0 } else { room };
            let below_cap = self.below_cap(ask.task);

            let work = &mut self.tasks[ask.task];
            let granted = ask.bytes.min(below_cap).min(work.prepaid() + room).max(0);
            if granted == ask.bytes || work.held() + granted >= work.limit.min(floor) {
                work.sizes[ask.operator] += granted;
                work.lingers = true;
                return Answer::Granted(clamp(granted));
            }
        }
        Answer::Waited
    }

    fn force_grow(&mut self, ask: Ask) -> Answer {
        if self.execution() + ask.bytes - self.tasks[ask.task].prepaid() > MAX_BUDGET.into() {
            return Answer::Invalid;
        }
        self.tasks[ask.task].sizes[ask.operator] += ask.bytes;
        if self.is_shared() && ask.bytes > 0 {
            self.evict_debt(false);
        }
        Answer::Done
    }

    fn grow(&mut self, ask: Ask) -> Answer {
        let mut fruitless = Vec::new();
        while !self.take(ask) {
            let work = &self.tasks[ask.task];
            let fixed = (0..OPERATORS)
                .filter(|&operator| operator < PLAIN || fruitless.contains(&(ask.task, operator)));
            let fixed: i128 = fixed.map(|operator| work.sizes[operator]).sum();
            let over_cap = ask.bytes > self.below_cap(ask.task);
            if fixed + ask.bytes > work.held() + self.below_cap(ask.task)
                || (over_cap && ask.bytes > self.execution_region())
            {
                return Answer::Refused;
            }

            let candidates = self.next_to_spill(ask, &fruitless);
            if candidates.is_empty() {
                let ask = Ask { cannot_spill: ask.cannot_spill || ask.operator >= PLAIN, ..ask };
                let granted = self.take(ask) || self.take(Ask { last_resort: true, ..ask });
                return if granted { Answer::Done } else { Answer::Waited };
            }
            let spilled = self.events.spilled.first().copied();
            let Some((task, operator)) = spilled.filter(|it| candidates.contains(it)) else {
                panic!("one of {candidates:?} should spill next, not {spilled:?}")
            };
            self.events.spilled.remove(0);
            let size = self.tasks[task].sizes[operator];
            match size - i128::from(left_by_spill(operator, clamp(size), self.setup.budget)) {
                0 => fruitless.push((task, operator)),
                freed => self.tasks[task].shrink(operator, freed),
            }
        }
        Answer::Done
    }

    /// The task's other operators come first: the smallest that covers the shortfall, or else the
    /// largest. Then come tasks above their share, and last the operator that is growing. One that
    /// can spill itself troubles only tasks that are further above their share than its own.
    fn next_to_spill(&self, ask: Ask, fruitless: &[(usize, usize)]) -> Vec<(usize, usize)> {
        let size = |&(task, operator): &(usize, usize)| self.tasks[task].sizes[operator];
        let those = |wanted: &dyn Fn(usize, usize) -> bool| -> Vec<_> {
            let all = (0..TASKS).flat_map(|task| (PLAIN..OPERATORS).map(move |at| (task, at)));
            all.filter(|it| size(it) > 0 && !fruitless.contains(it) && wanted(it.0, it.1)).collect()
        };

        let mut siblings = those(&|task, operator| task == ask.task && operator != ask.operator);
        let best = |evictable| {
            let sizes = siblings.iter().map(size);
            let covering = sizes.clone().filter(|&size| size >= self.shortfall(ask, evictable));
            covering.min().or(sizes.max())
        };
        // Until it has tried to evict, a request cannot know how much of the cache is pinned.
        let best = [best(self.storage.evictable(Sparing::nothing(true))), best(i128::MAX)];
        siblings.retain(|it| best.contains(&Some(size(it))));

        let itself = those(&|task, operator| (task, operator) == (ask.task, ask.operator));
        let within_cap = ask.bytes <= self.below_cap(ask.task);
        let own_excess = self.above_share(ask.task, ask.bytes, ask.task);
        let bar = if itself.is_empty() { 0 } else { own_excess };
        let greedy = those(&|task, _| {
            within_cap && task != ask.task && self.above_share(task, 0, ask.task) > bar
        });
        [siblings, greedy, itself].into_iter().find(|group| !group.is_empty()).unwrap_or_default()
    }
}
