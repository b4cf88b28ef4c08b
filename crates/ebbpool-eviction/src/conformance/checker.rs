//! Makes calls on an evictor, records them, and judges its answers.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::ControlFlow::{Break, Continue};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::{BlockId, BlockInfo, Departure, Evictor};

#[derive(Debug, Clone, Copy)]
pub(super) enum Call {
    Insert(BlockId, BlockInfo),
    Touch(BlockId),
    Remove(BlockId, Departure),
    /// Breaks at this many offers, if ever.
    Propose(Option<usize>),
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Insert(block, BlockInfo { weight, hash }) => {
                write!(f, "insert({}, weight {weight}, hash {hash:#x})", block.index())
            }
            Self::Touch(block) => write!(f, "touch({})", block.index()),
            Self::Remove(block, why) => write!(f, "remove({}, {why:?})", block.index()),
            Self::Propose(Some(offers)) => write!(f, "propose(break at offer {offers})"),
            Self::Propose(None) => write!(f, "propose(never break)"),
        }
    }
}

#[derive(Debug)]
pub(super) enum Violation {
    Untracked(BlockId),
    Repeated(BlockId),
    Omitted(BlockId),
    Unstoppable(BlockId),
    Panicked(String),
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (deed, block, rule) = match self {
            Self::Untracked(block) => ("offered", block, "only tracked blocks may be offered"),
            Self::Repeated(block) => ("repeated", block, "no block may be offered twice in a call"),
            Self::Omitted(block) => ("left out", block, "every tracked block must be offered"),
            Self::Unstoppable(block) => ("went on to", block, "it must stop when told to"),
            Self::Panicked(message) => {
                return write!(f, "panicked ({message}), but it must accept every valid call");
            }
        };
        write!(f, "{deed} block {}, but {rule}", block.index())
    }
}

impl Violation {
    pub(super) fn is_like(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
    }
}

pub(super) struct Checker<E> {
    evictor: E,
    tracked: BTreeSet<BlockId>,
    calls: Vec<Call>,
}

impl<E: Evictor> Checker<E> {
    pub(super) fn new(evictor: E) -> Self {
        Self { evictor, tracked: BTreeSet::new(), calls: Vec::new() }
    }

    pub(super) fn into_calls(self) -> Vec<Call> {
        self.calls
    }

    /// Makes those of `calls` that the contract allows.
    pub(super) fn replay<'a>(
        &mut self,
        mut calls: impl Iterator<Item = &'a Call>,
    ) -> Result<(), Violation> {
        calls.try_for_each(|&call| self.make(call).map(drop))
    }

    /// Makes `call` if the contract allows it, and returns the blocks that were offered.
    pub(super) fn make(&mut self, call: Call) -> Result<Vec<BlockId>, Violation> {
        let allowed = match call {
            Call::Insert(block, _) => self.tracked.insert(block),
            Call::Touch(block) => self.tracked.contains(&block),
            Call::Remove(block, _) => self.tracked.remove(&block),
            Call::Propose(_) => true,
        };
        let mut offers = Vec::new();
        if !allowed {
            return Ok(offers);
        }
        self.calls.push(call);
        let outcome = catch_unwind(AssertUnwindSafe(|| match call {
            Call::Insert(block, info) => self.evictor.insert(block, info),
            Call::Touch(block) => self.evictor.touch(block),
            Call::Remove(block, why) => self.evictor.remove(block, why),
            Call::Propose(limit) => offers = self.propose(limit),
        }));
        outcome.map(|()| offers).map_err(|payload| match payload.downcast::<Violation>() {
            Ok(violation) => *violation,
            Err(payload) => {
                let formatted = payload.downcast_ref::<String>().map(String::as_str);
                let message = formatted.or_else(|| payload.downcast_ref().copied());
                Violation::Panicked(message.unwrap_or("with no message").to_owned())
            }
        })
    }

    /// Unwinds with a [`Violation`], which is the only way out of an evictor that offers for ever.
    fn propose(&mut self, limit: Option<usize>) -> Vec<BlockId> {
        let fail = |violation: Violation| resume_unwind(Box::new(violation));
        let (mut offers, mut offered) = (Vec::new(), BTreeSet::new());
        self.evictor.propose(&mut |block| {
            if Some(offers.len()) == limit {
                fail(Violation::Unstoppable(block));
            } else if !self.tracked.contains(&block) {
                fail(Violation::Untracked(block));
            } else if !offered.insert(block) {
                fail(Violation::Repeated(block));
            }
            offers.push(block);
            if Some(offers.len()) == limit { Break(()) } else { Continue(()) }
        });
        if Some(offers.len()) != limit
            && let Some(&block) = self.tracked.difference(&offered).next()
        {
            fail(Violation::Omitted(block));
        }
        offers
    }
}
