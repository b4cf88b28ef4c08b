//! The settings of a monitor.

use std::sync::Arc;
use std::{fmt, io};

use ebbpool_pool::{MAX_BUDGET, Pool, PoolControl};

use crate::control::{Controller, Hooks, Pools, Round};
use crate::limit::Limit;
use crate::monitor::{Link, Monitor};
use crate::{os, poller, wake};

/// The settings of a [`Monitor`], other than its limit.
#[derive(Clone, Default)]
#[must_use]
pub struct MonitorBuilder {
    headroom: Option<u64>,
    measure: Option<Arc<dyn Fn() -> u64 + Send + Sync>>,
    purge: Option<Arc<dyn Fn() + Send + Sync>>,
}

/// Why a process cannot be held to a limit.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LimitError {
    /// The operating system does not say what the process uses, or has no thread to spare.
    #[error("cannot watch this process's memory ({0}); give an exact budget, or a measure hook")]
    System(#[from] io::Error),
    /// One of the pools has a monitor already.
    #[error(transparent)]
    Pool(#[from] ebbpool_pool::Error),
}

impl MonitorBuilder {
    /// The part of the limit that is kept unused, to absorb bursts.
    pub fn headroom(self, bytes: u64) -> Self {
        Self { headroom: Some(bytes), ..self }
    }

    /// What the process uses, in place of the operating system's figure.
    pub fn measure_hook(self, hook: impl Fn() -> u64 + Send + Sync + 'static) -> Self {
        Self { measure: Some(Arc::new(hook)), ..self }
    }

    /// How the allocator returns its free pages, in place of glibc's way.
    pub fn purge_hook(self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        Self { purge: Some(Arc::new(hook)), ..self }
    }

    /// The headroom that a limit of `limit` bytes would have.
    pub fn headroom_of(&self, limit: u64) -> u64 {
        self.limit(limit).headroom
    }

    /// Starts to hold the process to `limit` bytes, by lowering the budgets of `pools` as need be.
    ///
    /// # Errors
    ///
    /// If the process cannot be measured, or a pool has a monitor.
    pub fn start(self, limit: u64, pools: &[&Pool]) -> Result<Monitor, LimitError> {
        let (limit, hooks) = (self.limit(limit), self.hooks()?);
        let pools = Pools(pools.iter().map(|pool| PoolControl::new(pool)).collect());
        let controller = Arc::new(Controller::new(limit, pools, hooks));
        for (index, pool) in controller.pools.0.iter().enumerate() {
            pool.attach(Link(controller.clone(), index))?;
        }
        wake::shed(|| controller.run(Round::Routine));
        poller::add(Arc::<Controller>::downgrade(&controller))?;
        Ok(Monitor(controller))
    }

    fn limit(&self, bytes: u64) -> Limit {
        Limit::new(bytes.min(MAX_BUDGET), self.headroom)
    }

    fn hooks(self) -> io::Result<Hooks> {
        let purge = self.purge.unwrap_or_else(|| Arc::new(os::purge));
        if let Some(measure) = self.measure {
            return Ok(Hooks { measure: Arc::new(move || Some(measure())), purge });
        }
        let gauge = os::Gauge::open()?;
        gauge.read()?;
        Ok(Hooks { measure: Arc::new(move || gauge.read().ok()), purge })
    }
}

impl fmt::Debug for MonitorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MonitorBuilder").field("headroom", &self.headroom).finish_non_exhaustive()
    }
}
