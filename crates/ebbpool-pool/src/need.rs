//! What a request wants, and what it could get. This is Spark's arithmetic, as pure functions.
//!
//! A request and whoever might wake it both decide by [`Need`], so they cannot disagree.

use ebbpool_policy::{Claim, Load, Terms};

use crate::rules::Rules;

/// One task, at one moment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TaskFigures {
    pub(crate) id: u64,
    pub(crate) weight: u64,
    /// Whether the pool's total weight is known to include this task's.
    pub(crate) is_counted: bool,
    pub(crate) limit: u64,
    /// The minimum that it was admitted with, or 0.
    pub(crate) guarantee: u64,
    pub(crate) held: u64,
}

impl TaskFigures {
    /// What the task takes of the budget.
    #[inline]
    pub(crate) fn charge(&self) -> u64 {
        self.held.max(self.guarantee)
    }

    #[inline]
    pub(crate) fn claim(&self, bytes: u64) -> Claim {
        let mut claim = Claim::new(bytes);
        claim.weight = self.weight;
        claim
    }

    /// `bytes` for each unit of the task's weight.
    #[inline]
    pub(crate) fn per_weight(&self, bytes: u64) -> u64 {
        if self.weight == 1 { bytes } else { bytes.div_ceil(self.weight) }
    }
}

/// The pool, at one moment.
#[derive(Clone, Copy)]
pub(crate) struct PoolFigures<'a> {
    pub(crate) rules: &'a Rules,
    pub(crate) load: Load,
    /// Negative for a debt.
    pub(crate) free: i128,
    /// The storage that other requests are evicting now.
    pub(crate) evicting: u64,
    /// The storage that loads have borrowed from a waiter. It lowers no cap and is not protected.
    pub(crate) borrowed: u64,
}

impl PoolFigures<'_> {
    /// The policy's terms, between the task's guarantee and its limit. Out of line, passing the
    /// figures through memory adds 13 ns to each grant.
    #[inline(always)]
    pub(crate) fn terms(&self, task: &TaskFigures, claim: &Claim) -> Terms {
        let weight = self.load.weight + if task.is_counted { 0 } else { task.weight };
        let load = Load { weight, storage: self.load.storage - self.borrowed, ..self.load };
        let mut terms = self.rules.terms(&load, claim);
        terms.cap = terms.cap.max(task.guarantee).min(task.limit);
        terms.floor = terms.floor.min(terms.cap);
        terms.share = terms.share.max(task.guarantee);
        terms
    }

    /// How far `task` would be above its share with `more` bytes, for each unit of its weight.
    pub(crate) fn above_share(&self, task: &TaskFigures, more: u64) -> u64 {
        let share = self.terms(task, &task.claim(0)).share;
        task.per_weight(task.held.saturating_add(more).saturating_sub(share))
    }

    /// The free bytes that tasks have to leave if execution is to stay within `limit`.
    #[inline]
    pub(crate) fn headroom(&self, limit: u64) -> u64 {
        clamp(self.free + i128::from(self.load.execution) - i128::from(limit))
    }

    pub(crate) fn after_granting(mut self, bytes: u64) -> Self {
        self.load.execution += bytes;
        self.free -= i128::from(bytes);
        self
    }

    pub(crate) fn after_releasing(mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.load.execution);
        self.load.execution -= bytes;
        self.free += i128::from(bytes);
        self
    }
}

/// Which call a request came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    TryGrow,
    Grow,
    TryAcquire,
    Acquire,
    Admit,
}

impl Call {
    pub(crate) fn may_wait(self) -> bool {
        !matches!(self, Self::TryGrow | Self::TryAcquire)
    }

    /// Whether it takes less than it asked for.
    pub(crate) fn is_partial(self) -> bool {
        matches!(self, Self::Acquire | Self::TryAcquire)
    }
}

/// What a request asks for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Want {
    pub(crate) call: Call,
    pub(crate) claim: Claim,
    /// All that the caches could yield, once an eviction has failed. Until then, `u64::MAX`.
    pub(crate) evictable: u64,
    /// Whether this is working memory for a spill, which may pass caps and use earmarks.
    pub(crate) is_scratch: bool,
    /// Whether an `acquire` waits for its floor. It does not if its own operator has to spill.
    pub(crate) has_floor: bool,
}

impl Want {
    pub(crate) fn new(call: Call, claim: Claim) -> Self {
        Self { call, claim, evictable: u64::MAX, is_scratch: false, has_floor: true }
    }

    /// Sets the request against the pool, as though nobody else waited.
    pub(crate) fn need(&self, task: &TaskFigures, pool: &PoolFigures<'_>) -> Need {
        let (bytes, held) = (self.claim.bytes, task.held);
        let mut terms = if self.call == Call::Admit {
            // A minimum is not held to a share, only to what the task could hold alone. With no
            // task running, no release will make room for it.
            let mut claim = self.claim;
            claim.last_resort |= pool.load.execution == 0;
            PoolFigures { load: Load { weight: 0, ..pool.load }, ..*pool }.terms(task, &claim)
        } else {
            pool.terms(task, &self.claim)
        };
        if self.is_scratch {
            terms.cap = task.limit;
        }
        if !self.has_floor {
            terms.floor = 0;
        }
        if pool.free < 0 {
            terms.protected = 0;
        } else if pool.borrowed > 0 {
            terms.protected = terms.protected.min(pool.load.storage - pool.borrowed);
        }

        let is_partial = self.call.is_partial();
        let up_to =
            |bound: u64| if is_partial { bytes.min(bound.saturating_sub(held)) } else { bytes };
        let storage = if pool.load.layout.shared { pool.load.storage } else { 0 };
        let prepaid = task.charge() - held;
        Need {
            terms,
            is_partial,
            asked: bytes.saturating_sub(prepaid),
            least: up_to(terms.floor).saturating_sub(prepaid),
            most: up_to(terms.cap).saturating_sub(prepaid),
            prepaid: prepaid.min(up_to(terms.cap)),
            excess: if is_partial {
                0
            } else {
                held.saturating_add(bytes).saturating_sub(terms.cap)
            },
            below_floor: terms.floor.saturating_sub(task.charge()),
            free: pool.free,
            below_limit: i128::from(terms.execution_limit) - i128::from(pool.load.execution),
            unprotected: storage.saturating_sub(terms.protected).saturating_sub(pool.evicting),
            evictable: self.evictable,
            is_held_back: false,
        }
    }

    /// The most that all tasks together may keep if the request is ever to be granted, with every
    /// block unpinned. `None` if it is over its cap, or if even an idle pool would not do. Any
    /// answer that is `enough` may be too low, which saves work.
    pub(crate) fn tolerance(
        mut self,
        task: &TaskFigures,
        pool: &PoolFigures<'_>,
        enough: u64,
    ) -> Option<u64> {
        (self.evictable, self.claim.last_resort) = (u64::MAX, true);
        let now = self.need(task, pool);
        let beside = |held: u64, need: &Need| {
            let tolerance = i128::from(held) + need.obtainable() - i128::from(now.least);
            u64::try_from(tolerance).ok().filter(|_| now.excess == 0)
        };
        let at_least = beside(pool.load.execution, &now);
        if pool.free >= 0 && at_least >= Some(enough) {
            return at_least;
        }
        let others = pool.load.execution.saturating_sub(task.charge());
        let mut alone = PoolFigures { evicting: 0, ..pool.after_releasing(others) };
        if pool.load.layout.shared {
            // Blocks pay any debt as they are unpinned, before a request can evict them.
            let paid = clamp(-alone.free).min(alone.load.storage);
            (alone.load.storage, alone.free) =
                (alone.load.storage - paid, alone.free + i128::from(paid));
            alone.borrowed = alone.borrowed.saturating_sub(paid);
        }
        beside(task.charge(), &self.need(task, &alone))
    }
}

/// What a request needs of the pool, and what is there for it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Need {
    pub(crate) terms: Terms,
    is_partial: bool,
    /// The part of the grant that the task's guarantee has paid for. The next three leave it out.
    prepaid: u64,
    asked: u64,
    /// The call waits rather than return with less than this.
    least: u64,
    /// It takes no more than this.
    most: u64,
    /// What its own task has to give back before the request is within its cap.
    pub(crate) excess: u64,
    below_floor: u64,
    free: i128,
    below_limit: i128,
    /// The storage that the terms let it evict.
    unprotected: u64,
    evictable: u64,
    /// Whether it has to let an older waiter go first, whatever it could evict or spill.
    pub(crate) is_held_back: bool,
}

impl Need {
    /// The same, with `bytes` of free memory kept for somebody else. Nobody takes the `own` bytes
    /// that were set aside for it.
    pub(crate) fn without(self, bytes: u64, own: u64) -> Self {
        Self { free: (self.free - i128::from(bytes)).max(self.free.min(own.into())), ..self }
    }

    /// What is left of it once it has taken `own` free bytes.
    pub(crate) fn beyond(self, own: u64) -> Self {
        let [asked, least, most] =
            [self.asked, self.least, self.most].map(|it| it.saturating_sub(own));
        let [free, below_limit] = [self.free, self.below_limit].map(|it| it - i128::from(own));
        Self { asked, least, most, free, below_limit, ..self }
    }

    /// The same, with nothing to be had but its `own` bytes.
    pub(crate) fn held_back(self, own: u64) -> Self {
        Self { unprotected: 0, is_held_back: true, ..self.without(u64::MAX, own) }
    }

    /// The same, for one that must leave `first` what it takes to evict and be granted.
    pub(crate) fn after(self, first: &Self, own: u64) -> Self {
        let below_limit = self.below_limit.min(first.below_limit) - i128::from(first.most);
        let unprotected = self.unprotected.saturating_sub(first.eviction());
        Self { below_limit, unprotected, ..self.without(first.usable(), own) }
    }

    /// The same, for one whose earmark of `own` bytes was within the policy's limit when it was
    /// served. Later grants have counted it as granted, so they cannot take it back over the limit.
    pub(crate) fn served(mut self, own: u64) -> Self {
        if self.below_limit < own.into() {
            (self.below_limit, self.terms.execution_limit) = (own.into(), u64::MAX);
        }
        self
    }

    /// The free bytes that it may take.
    pub(crate) fn available(&self) -> u64 {
        clamp(self.free.min(self.below_limit))
    }

    /// The free bytes that it would take.
    pub(crate) fn usable(&self) -> u64 {
        self.most.min(self.available())
    }

    /// What the call returns if it takes only free bytes, or `None` if they are too few.
    pub(crate) fn grant(&self) -> Option<u64> {
        (self.excess == 0 && self.least <= self.available()).then(|| self.prepaid + self.usable())
    }

    /// The bytes to evict first. That is none if the eviction is known to fail, or if the request
    /// is all or nothing and would still be refused. As in Spark, `acquire` ignores its cap here.
    pub(crate) fn eviction(&self) -> u64 {
        let bytes = clamp(i128::from(self.asked).min(self.below_limit) - self.free);
        let bytes = bytes.min(self.unprotected);
        let helps = self.is_partial || self.shortfall() == 0;
        if self.asked > 0 && helps && bytes <= self.evictable { bytes } else { 0 }
    }

    /// Whether it can go on without any task giving memory back.
    pub(crate) fn can_proceed(&self) -> bool {
        self.grant().is_some() || self.eviction() > 0
    }

    /// Whether free bytes and eviction cover all that it asks for.
    pub(crate) fn is_met_in_full(&self) -> bool {
        self.most == self.asked && self.excess == 0 && i128::from(self.asked) <= self.obtainable()
    }

    /// What tasks have to give back: its own if it is over its cap, and otherwise any.
    pub(crate) fn shortfall(&self) -> u64 {
        // An `acquire` evicts for all that it asks or not at all, so it cannot count on a part.
        let there =
            if self.is_partial { self.free.min(self.below_limit) } else { self.obtainable() };
        if self.excess > 0 { self.excess } else { clamp(i128::from(self.least) - there) }
    }

    /// Whether it would fit, were it not for blocks that it has found pinned.
    pub(crate) fn lacks_unpins(&self) -> bool {
        Self { evictable: u64::MAX, ..*self }.can_proceed()
    }

    /// Whether all that it could get now would leave its task below the floor.
    pub(crate) fn is_below_floor(&self) -> bool {
        self.excess == 0 && clamp(self.obtainable()) < self.below_floor
    }

    fn obtainable(&self) -> i128 {
        (self.free + i128::from(self.unprotected.min(self.evictable))).min(self.below_limit)
    }
}

#[inline]
fn clamp(bytes: i128) -> u64 {
    bytes.clamp(0, u64::MAX.into()) as u64
}
