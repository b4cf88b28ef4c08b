use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use compact_str::{CompactString, ToCompactString};
use ebbpool_policy::{Layout, Policy, Unified};

use crate::accounting::Ledger;
use crate::blocking::Hook;
use crate::pool::Shared;
use crate::{Error, Job, MAX_BUDGET, Mode, Pool};

/// How long a request waits unless told otherwise: five minutes.
pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(300);

/// The settings of a [`Pool`].
#[must_use]
pub struct PoolBuilder {
    budget: u64,
    policy: Box<dyn Policy>,
    mode: Mode,
    name: Option<CompactString>,
    deadline: Duration,
    hook: Option<Hook>,
}

impl PoolBuilder {
    pub(crate) fn new(budget: u64) -> Self {
        let policy = Box::new(Unified::default());
        Self {
            budget,
            policy,
            mode: Mode::Heap,
            name: None,
            deadline: DEFAULT_DEADLINE,
            hook: None,
        }
    }

    /// The rules of sharing. The default is `Unified`, with half of the budget protected.
    pub fn policy(self, policy: impl Policy) -> Self {
        Self { policy: Box::new(policy), ..self }
    }

    /// Where the memory is allocated. The default is the heap.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// What reports and metrics call the pool. The default is its mode.
    pub fn name(self, name: impl AsRef<str>) -> Self {
        Self { name: Some(CompactString::new(name)), ..self }
    }

    /// How long a request may wait. The default is [`DEFAULT_DEADLINE`].
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Where async calls send the evictions and spills that they cause, which may do I/O.
    /// Without a hook these run inside `poll`.
    ///
    /// On tokio: `.blocking_hook(|job| drop(tokio::task::spawn_blocking(job)))`.
    pub fn blocking_hook(self, hook: impl Fn(Job) + Send + Sync + 'static) -> Self {
        Self { hook: Some(Box::new(hook)), ..self }
    }

    /// Builds the pool.
    ///
    /// # Errors
    ///
    /// If the budget is above [`MAX_BUDGET`], or the policy's regions do not fit in it.
    pub fn build(self) -> Result<Pool, Error> {
        Ok(Pool(Arc::new(Shared {
            ledger: Ledger::new(lay_out(&*self.policy, self.budget, None)?),
            lease_mark: Default::default(),
            books: Default::default(),
            policy: self.policy,
            fence: Default::default(),
            accounts: Default::default(),
            roster: Default::default(),
            deadline: self.deadline,
            hook: self.hook,
            mode: self.mode,
            name: self.name.unwrap_or_else(|| self.mode.to_compact_string()),
            tasks: Default::default(),
            ids: Default::default(),
            tally: Default::default(),
            peak_execution: Default::default(),
            peak_storage: Default::default(),
            last_survey: Default::default(),
            policy_panicked: Default::default(),
        })))
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder")
            .field("budget", &self.budget)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}

/// Asks the policy for a layout to follow `current`, and checks the answer.
pub(crate) fn lay_out(
    policy: &dyn Policy,
    budget: u64,
    current: Option<Layout>,
) -> Result<Layout, Error> {
    if budget > MAX_BUDGET {
        return Err(Error::invalid(format!(
            "a budget of {budget} bytes is too large: it must be below 1 EiB; \
             for a pool without a real limit, use MAX_BUDGET"
        )));
    }
    let layout = policy.layout(budget);
    let same_kind = current.is_none_or(|current| current.shared == layout.shared);
    if !same_kind || layout.budget().max(layout.storage) > budget {
        return Err(Error::invalid(format!(
            "{policy:?} lays {budget} bytes out as {layout:?}; a policy's regions must fit \
             in the budget, and be shared for every budget or for none"
        )));
    }
    Ok(layout)
}
