//! The rules of who spills.

use super::execution::Ask;
use super::{Model, clamp};
use crate::step::*;

/// A task and one of its operators.
type Operator = (usize, usize);

impl Model {
    /// Has the next spill that really happened be one of `candidates`, if there are any.
    pub(super) fn spill(
        &mut self,
        candidates: Vec<Operator>,
        fruitless: &mut Vec<Operator>,
    ) -> bool {
        if candidates.is_empty() {
            return false;
        }
        let spilled = self.events.spilled.first().copied();
        let Some(victim) = spilled.filter(|it| candidates.contains(it)) else {
            panic!("one of {candidates:?} should spill next, not {spilled:?}")
        };
        self.events.spilled.remove(0);
        let freed = self.freed_by_spill(victim);
        self.tasks[victim.0].spent_at[victim.1] = (freed == 0).then(|| self.size(victim));
        match freed {
            0 => fruitless.push(victim),
            freed => self.tasks[victim.0].shrink(victim.1, freed),
        }
        true
    }

    /// Operators spill while there is debt, until it is paid or none can free any more.
    pub(super) fn spill_debt(&mut self) {
        while self.free_for_execution() < 0 && !self.events.spilled.is_empty() {
            self.spill(self.operators(&[], |_| true), &mut Vec::new());
        }
        let useful = self.operators(&[], |operator| self.freed_by_spill(operator) > 0);
        assert!(self.free_for_execution() >= 0 || useful.is_empty(), "{useful:?} could pay debt");
    }

    /// The task's other operators come first: the smallest that covers the shortfall, or else the
    /// largest. Then come tasks above their share, and last the operator that is growing. One that
    /// can spill itself troubles only tasks that are further above their share than its own, and
    /// a task below its floor spills nothing of its own.
    pub(super) fn first_to_spill(
        &self,
        ask: Ask,
        evictable: i128,
        fruitless: &[Operator],
    ) -> Vec<Operator> {
        let mut siblings = self.siblings(ask, fruitless);
        // One whose last spill freed nothing comes after the others.
        let is_spent =
            |&(task, at): &Operator| self.tasks[task].spent_at[at] == Some(self.size((task, at)));
        if !siblings.iter().all(is_spent) {
            siblings.retain(|operator| !is_spent(operator));
        }
        let sizes = siblings.iter().map(|&operator| self.size(operator));
        let covering = sizes.clone().filter(|&size| size >= self.shortfall(ask, evictable));
        let best = covering.min().or(sizes.max());
        siblings.retain(|&operator| Some(self.size(operator)) == best);

        let itself = self.operators(fruitless, |it| it == (ask.task, ask.operator));
        let within_cap = ask.bytes <= self.below_cap(ask);
        let bar =
            if itself.is_empty() { 0 } else { self.above_share(ask.task, ask.bytes, ask.task) };
        let greedy = self.operators(fruitless, |(task, _)| {
            within_cap && task != ask.task && self.above_share(task, 0, ask.task) > bar
        });

        let work = &self.tasks[ask.task];
        let obtainable = self.free_for_execution() + self.unprotected(ask).min(evictable);
        let most = work.charge() + obtainable.min(self.below_limit(ask)).max(0);
        if within_cap && most < work.limit.min(self.terms(ask, ask.task).floor.into()) {
            return greedy;
        }
        [siblings, greedy, itself].into_iter().find(|group| !group.is_empty()).unwrap_or_default()
    }

    /// Rather than fail: the task's other operators, and then those of the task that holds the most
    /// for its weight.
    pub(super) fn anybody(&self, ask: Ask, fruitless: &[Operator]) -> Vec<Operator> {
        let siblings = self.siblings(ask, fruitless);
        if !siblings.is_empty() {
            return siblings;
        }
        let rank =
            |task: usize| clamp(self.tasks[task].held()).div_ceil(clamp(self.tasks[task].weight));
        let mut others = self.operators(fruitless, |(task, _)| task != ask.task);
        let largest = others.iter().map(|&(task, _)| rank(task)).max();
        others.retain(|&(task, _)| Some(rank(task)) == largest);
        others
    }

    /// The spillable operators that hold something and have not been tried in vain.
    pub(super) fn operators(
        &self,
        fruitless: &[Operator],
        wanted: impl Fn(Operator) -> bool,
    ) -> Vec<Operator> {
        let all = (0..TASKS).flat_map(|task| (PLAIN..OPERATORS).map(move |at| (task, at)));
        all.filter(|&it| self.size(it) > 0 && !fruitless.contains(&it) && wanted(it)).collect()
    }

    fn siblings(&self, ask: Ask, fruitless: &[Operator]) -> Vec<Operator> {
        self.operators(fruitless, |(task, operator)| task == ask.task && operator != ask.operator)
    }

    fn size(&self, (task, operator): Operator) -> i128 {
        self.tasks[task].sizes[operator]
    }

    fn freed_by_spill(&self, operator: Operator) -> i128 {
        let size = self.size(operator);
        size - i128::from(left_by_spill(operator.1, clamp(size), self.setup.budget))
    }
}
