//! The rules as docs/rules.md and the API's documentation state them: one thread, no leases, and
//! every figure summed afresh from what each operator and block holds.
//!
//! Sums are `i128`, so that the formulas can go negative or past `u64::MAX` as they are written.

mod execution;
mod spilling;
mod storage;

use ebbpool::MAX_BUDGET;

use self::execution::{Ask, Work};
use self::storage::Storage;
use crate::step::*;

pub(crate) struct Model {
    setup: Setup,
    budget: i128,
    tasks: [Work; TASKS],
    storage: Storage,
    /// What the real call did, less what the rules have accounted for so far.
    events: Events,
    calls: u64,
}

fn clamp(bytes: i128) -> u64 {
    bytes.clamp(0, u64::MAX.into()) as u64
}

impl Model {
    pub(crate) fn new(setup: Setup) -> Self {
        let (tasks, storage, events, calls) = Default::default();
        Self { setup, budget: setup.budget.into(), tasks, storage, events, calls }
    }

    pub(crate) fn bytes_for(&self, &Step { call, at, size }: &Step) -> u64 {
        let first = i128::from(self.setup.budget);
        let on_cache = matches!(call, Call::Insert(_) | Call::Unroll | Call::Commit);
        let boundary = |boundary| match boundary {
            Boundary::Free if on_cache => self.free_for_storage(),
            Boundary::Free => self.free_for_execution(),
            Boundary::Cap if on_cache => self.storage_ceiling(),
            Boundary::Cap => self.below_cap(Ask::by(at.task)),
            Boundary::Unprotected => self.free_for_execution() + self.borrowed() - self.protected(),
            Boundary::Held => self.tasks[at.task].sizes[at.operator],
        };
        clamp(match (call, size) {
            (_, Size::Exactly(bytes @ (0 | u64::MAX))) => bytes.into(),
            // A budget that collapsed at each resize would leave the rest of a script idle.
            (Call::Resize, Size::Part(part)) => first * i128::from(32 + part % 64) / 64,
            (Call::Resize, Size::Exactly(bytes)) => first + i128::from(bytes),
            (Call::Resize, Size::Near(_, off)) => {
                self.execution() + self.storage.bytes() + i128::from(off)
            }
            (_, Size::Exactly(bytes)) => bytes.into(),
            (_, Size::Part(part)) => 1 + first * i128::from(part) / 1024,
            (_, Size::Near(near, off)) => (boundary(near) + i128::from(off)).max(1),
        })
    }

    pub(crate) fn call(&mut self, call: Call, at: At, bytes: u64, events: Events) -> Answer {
        (self.events, self.calls) = (events, self.calls + 1);
        let answer = match call {
            Call::Usage => Answer::Usage(self.usage()),
            Call::Resize if bytes > MAX_BUDGET => Answer::Invalid,
            Call::Resize => {
                self.budget = bytes.into();
                self.evict_debt(true);
                self.spill_debt();
                Answer::Done
            }
            _ => self.call_task(call, at, bytes.into()).unwrap_or_else(|| {
                let answer = self.call_cache(call, at, bytes.into());
                // A block that has just been stored or unpinned pays debt.
                if !self.events.evicted.is_empty() {
                    self.evict_debt(false);
                }
                answer
            }),
        };
        let Events { evicted, spilled } = &self.events;
        assert!(evicted.is_empty(), "no rule evicts {evicted:?} on the way to {answer:?}");
        assert!(spilled.is_empty(), "no rule spills {spilled:?} on the way to {answer:?}");
        answer
    }

    pub(crate) fn holdings(&self) -> Holdings {
        let operators = self.tasks.each_ref().map(|work| work.sizes.map(clamp));
        Holdings { operators, caches: self.storage.holdings() }
    }

    pub(crate) fn usage(&self) -> Figures {
        let regions = [self.free_for_execution(), self.free_for_storage()];
        let regions = &regions[..if self.is_shared() { 1 } else { 2 }];
        Figures {
            budget: clamp(self.budget),
            execution: clamp(self.execution()),
            storage: clamp(self.storage.bytes()),
            unroll: clamp(self.storage.unrolling()),
            free: regions.iter().map(|&free| clamp(free)).sum(),
            debt: regions.iter().map(|&free| clamp(-free)).sum(),
            storage_ceiling: clamp(self.storage_ceiling()),
            tasks: self.tasks.each_ref().map(|work| clamp(work.held())),
        }
    }

    fn is_shared(&self) -> bool {
        self.setup.rules != Rules::Static
    }

    /// `M`, or `C` under `Static`.
    fn storage_region(&self) -> i128 {
        if self.is_shared() { self.budget } else { self.budget * 6 / 10 }
    }

    /// `M`, or `X` under `Static`.
    fn execution_region(&self) -> i128 {
        if self.is_shared() { self.budget } else { self.budget - self.storage_region() }
    }

    /// `R`.
    fn protected(&self) -> i128 {
        let fraction = if self.is_shared() { self.setup.storage_fraction } else { 0.0 };
        (self.budget as f64 * fraction) as i128
    }

    /// `E`.
    fn execution(&self) -> i128 {
        self.tasks.iter().map(Work::charge).sum()
    }

    /// `S` as execution sees it.
    fn borrowed(&self) -> i128 {
        if self.is_shared() { self.storage.bytes() } else { 0 }
    }

    fn storage_ceiling(&self) -> i128 {
        self.storage_region() - if self.is_shared() { self.execution() } else { 0 }
    }

    /// Negative for a debt.
    fn free_for_execution(&self) -> i128 {
        self.execution_region() - self.execution() - self.borrowed()
    }

    fn free_for_storage(&self) -> i128 {
        self.storage_ceiling() - self.storage.bytes()
    }
}
