//! Puts the layers together. Only [`lock`] takes the pool's lock.
//!
//! A request passes through up to three tiers, each slower and better informed than the last:
//!
//! 1. Its lease: plain loads and stores on the reservation's own cache line.
//! 2. [`grant`]: a compare-and-swap on the pool's word and one on the task's.
//! 3. [`request`]: exact figures under the lock, then eviction, spilling and waiting.

mod budget;
mod exchange;
mod grant;
mod lock;
mod report;
mod request;
mod reservation;
mod spilling;
mod storage;
mod task;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use compact_str::CompactString;
use ebbpool_policy::{Layout, Load, Policy};
use ebbpool_sync::CachePadded;
pub(crate) use request::Request;
pub(crate) use reservation::{Permit, ReservationState};
pub(crate) use spilling::Operator;
pub(crate) use task::TaskState;

use self::lock::Lock;
use self::report::Reports;
use crate::error::Error;
use crate::hook::Hook;
use crate::lease::{LeaseMark, ThreadFilter};
use crate::ledger::{Alert, Free, Ledger, Side};
use crate::monitor::ProcessMonitor;
use crate::need::PoolFigures;
use crate::rules::Rules;
use crate::spill::Registry;
use crate::stats::{Mode, Usage};
use crate::storage::Accounts;

/// The settings of a pool that never change.
pub(crate) struct Config {
    pub(crate) name: CompactString,
    pub(crate) mode: Mode,
    pub(crate) deadline: Duration,
    /// How long a request waits before it makes anybody spill, whatever their share.
    pub(crate) patience: Duration,
    pub(crate) hook: Option<Hook>,
}

/// Everything that a pool's handles have in common.
pub(crate) struct Engine {
    ledger: Ledger,
    lease_mark: CachePadded<LeaseMark>,
    lease_threads: ThreadFilter,
    lock: Lock,
    rules: Rules,
    accounts: Accounts,
    operators: Registry<TaskState>,
    reports: Reports,
    ids: CachePadded<AtomicU64>,
    config: Config,
    monitor: OnceLock<Box<dyn ProcessMonitor>>,
    this: Weak<Self>,
}

impl Engine {
    pub(crate) fn new(
        budget: u64,
        policy: Box<dyn Policy>,
        config: Config,
    ) -> Result<Arc<Self>, Error> {
        let rules = Rules::new(policy);
        let ledger = Ledger::new(rules.layout(budget, None)?);
        Ok(Arc::new_cyclic(|this| Self {
            ledger,
            lease_mark: Default::default(),
            lease_threads: Default::default(),
            lock: Lock::new(budget),
            rules,
            accounts: Default::default(),
            operators: Registry::new(),
            reports: Default::default(),
            ids: Default::default(),
            config,
            monitor: OnceLock::new(),
            this: this.clone(),
        }))
    }

    #[inline]
    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn policy(&self) -> &dyn Policy {
        self.rules.policy()
    }

    pub(crate) fn layout(&self) -> Layout {
        self.ledger.layout()
    }

    pub(crate) fn usage(&self) -> Usage {
        let mut locked = self.lock();
        locked.revoke_leases();
        let usage = self.ledger.usage();
        drop(locked);
        self.refresh_gauges();
        usage
    }

    pub(crate) fn usage_with_credit(&self) -> Usage {
        self.ledger.usage()
    }

    pub(crate) fn attach(&self, monitor: Box<dyn ProcessMonitor>) -> Result<(), Error> {
        self.monitor.set(monitor).map_err(|_| {
            Error::invalid(format!("the {} pool has a process limit already", self.config.name))
        })
    }

    #[inline]
    pub(crate) fn monitor(&self) -> Option<&dyn ProcessMonitor> {
        self.monitor.get().map(|monitor| &**monitor)
    }

    /// Takes back all lease credit, so that the shared figures are exact.
    fn revoke_leases(&self) {
        if self.ledger.free(Side::Execution).has(Alert::Leases) {
            self.lock().revoke_leases();
            self.refresh_gauges();
        }
    }

    /// A number that is higher than any given out before.
    #[inline]
    fn next_id(&self) -> u64 {
        self.ids.fetch_add(1, Relaxed)
    }

    fn figures(&self) -> PoolFigures<'_> {
        let (load, free) = self.ledger.load();
        self.figures_to_evict(load, free)
    }

    fn figures_to_evict(&self, load: Load, free: Free) -> PoolFigures<'_> {
        PoolFigures { evicting: self.ledger.evicting(), ..self.figures_of(load, free) }
    }

    #[inline]
    fn figures_of(&self, load: Load, free: Free) -> PoolFigures<'_> {
        PoolFigures {
            rules: &self.rules,
            load,
            free: free.bytes().into(),
            evicting: 0,
            borrowed: 0,
        }
    }

    fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("whoever borrows the engine has an `Arc` of it")
    }
}
