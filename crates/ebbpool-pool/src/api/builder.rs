use std::fmt;
use std::time::Duration;

use compact_str::{CompactString, ToCompactString};
use ebbpool_policy::{Policy, Unified};

use super::Pool;
use crate::engine::{Config, Engine};
use crate::error::Error;
use crate::hook::{Hook, Job};
use crate::stats::Mode;

/// How long a request waits for busy operators to spill and for holders to let go, before it makes
/// anybody spill. It is long enough to finish a batch of rows. Without it, a small sort would spill
/// itself again and again beside a large one that is always busy.
const PATIENCE: Duration = Duration::from_millis(50);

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
    patience: Duration,
    hook: Option<Hook>,
}

impl PoolBuilder {
    pub(super) fn new(budget: u64) -> Self {
        let policy = Box::new(Unified::default());
        Self {
            budget,
            policy,
            mode: Mode::Heap,
            name: None,
            deadline: DEFAULT_DEADLINE,
            patience: PATIENCE,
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

    /// For tests and models, which take time out of a wait with `Duration::ZERO` or `Duration::MAX`.
    #[doc(hidden)]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Where async calls send the evictions and spills that may block. Without a hook these run
    /// inside `poll`, as they also do if the hook has no thread for them.
    ///
    /// On tokio: `.blocking_hook(|job| drop(tokio::task::spawn_blocking(job)))`.
    pub fn blocking_hook(self, hook: impl Fn(Job) + Send + Sync + 'static) -> Self {
        Self { hook: Some(Hook::new(hook)), ..self }
    }

    /// Builds the pool.
    ///
    /// # Errors
    ///
    /// If the budget is above [`MAX_BUDGET`](crate::MAX_BUDGET), or the policy's regions do not fit in it.
    pub fn build(self) -> Result<Pool, Error> {
        let Self { budget, policy, mode, name, deadline, patience, hook } = self;
        let name = name.unwrap_or_else(|| mode.to_compact_string());
        Engine::new(budget, policy, Config { name, mode, deadline, patience, hook }).map(Pool)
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
