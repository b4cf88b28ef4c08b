//! A user's policy, with its answers checked.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ebbpool_policy::{Claim, Layout, Load, Policy, Terms};
use ebbpool_sync::contain;

use crate::error::Error;
use crate::ledger::MAX_BUDGET;

pub(crate) struct Rules {
    policy: Box<dyn Policy>,
    has_panicked: AtomicBool,
}

impl Rules {
    pub(crate) fn new(policy: Box<dyn Policy>) -> Self {
        Self { policy, has_panicked: AtomicBool::new(false) }
    }

    pub(crate) fn policy(&self) -> &dyn Policy {
        &*self.policy
    }

    pub(crate) fn has_panicked(&self) -> bool {
        self.has_panicked.load(Relaxed)
    }

    /// A policy that panics grants nothing, so that no caller unwinds with counters half moved.
    #[inline]
    pub(crate) fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        contain(|| self.policy.terms(load, claim)).unwrap_or_else(|| {
            self.has_panicked.store(true, Relaxed);
            Terms { cap: 0, floor: 0, share: u64::MAX, execution_limit: 0, protected: u64::MAX }
        })
    }

    /// The layout of `budget`, to follow `current`.
    pub(crate) fn layout(&self, budget: u64, current: Option<Layout>) -> Result<Layout, Error> {
        if budget > MAX_BUDGET {
            return Err(Error::invalid(format!(
                "a budget of {budget} bytes is too large: it must be below 1 EiB; \
                 for a pool without a real limit, use MAX_BUDGET"
            )));
        }
        let layout = self.policy.layout(budget);
        let same_kind = current.is_none_or(|current| current.shared == layout.shared);
        if !same_kind || layout.budget().max(layout.storage) > budget {
            return Err(Error::invalid(format!(
                "{:?} lays {budget} bytes out as {layout:?}; a policy's regions must fit \
                 in the budget, and be shared for every budget or for none",
                self.policy
            )));
        }
        Ok(layout)
    }
}
