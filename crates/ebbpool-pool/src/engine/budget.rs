//! Moving the budget, for the user and for the process's monitor.

use std::time::{Duration, Instant};

use super::Engine;
use crate::error::Error;
use crate::recent_peak::RecentPeak;
use crate::stats::telemetry;

/// Requests expect the bytes that the monitor has taken to come back, for one or two such periods.
const PERIOD: Duration = Duration::from_secs(5);

/// The pool's budget is the lower of two figures.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    given: u64,
    /// What the process's limit leaves for the pool, if it has one.
    allowed: Option<u64>,
    allowed_lately: RecentPeak,
}

impl Budget {
    pub(super) fn new(given: u64) -> Self {
        Self { given, allowed: None, allowed_lately: RecentPeak::new(PERIOD) }
    }

    fn bytes(&self) -> u64 {
        self.given.min(self.allowed.unwrap_or(u64::MAX))
    }

    fn allow(mut self, allowed: u64) -> Self {
        self.allowed_lately.note(self.allowed.unwrap_or(0), Instant::now());
        Self { allowed: Some(allowed), ..self }
    }
}

impl Engine {
    pub(crate) fn resize(&self, given: u64) -> Result<(), Error> {
        self.rules.layout(given, Some(self.layout()))?;
        self.change_budget(|budget| Budget { given, ..budget })?;
        self.evict_debt(true);
        self.spill_debt();
        telemetry::resized(&self.config.name, given);
        self.publish_gauges();
        Ok(())
    }

    /// Like [`resize`](Self::resize), for the monitor, which must not wait for a disk.
    pub(crate) fn allow(&self, allowed: u64) -> Result<(), Error> {
        self.change_budget(|budget| budget.allow(allowed))?;
        self.evict_debt(false);
        self.publish_gauges();
        Ok(())
    }

    pub(crate) fn given_budget(&self) -> u64 {
        self.lock().budget().given
    }

    /// The bytes that the monitor has lately taken off the budget.
    pub(crate) fn recent_cut(&self) -> u64 {
        let budget = *self.lock().budget();
        let lately = budget.allowed_lately.get(Instant::now());
        lately.min(budget.given).saturating_sub(budget.bytes())
    }

    fn change_budget(&self, change: impl FnOnce(Budget) -> Budget) -> Result<(), Error> {
        let mut locked = self.lock();
        let budget = change(*locked.budget());
        let layout = self.rules.layout(budget.bytes(), Some(self.layout()))?;
        *locked.budget() = budget;
        locked.revoke_leases();
        self.ledger.resize(layout);
        drop(locked);
        Ok(())
    }
}
