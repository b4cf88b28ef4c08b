//! The steps of sizing that the unified and the legacy manager share.
//!
//! Checks run in Spark's order, so settings with several faults get the error that Spark gives.

use std::fmt;
use std::sync::Arc;

use ebbpool_policy::Policy;
use ebbpool_pool::{ByteSize, MAX_BUDGET};
use ebbpool_process::MonitorBuilder;

use super::{Figure, Plan, PoolPlan, legacy, unified};
use crate::MIB;
use crate::settings::{Entry, Key, Settings, SettingsError, SettingsErrorKind};

/// The keys that can give system memory. An earlier one wins.
const SYSTEM_KEYS: [Key; 3] = [Key::SYSTEM_MEMORY, Key::DRIVER_MEMORY, Key::EXECUTOR_MEMORY];

/// Everything that decides a [`Plan`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Sizing {
    pub(crate) settings: Settings,
    /// The exact heap budget, in place of one carved from system memory.
    pub(crate) budget: Option<u64>,
    /// The policy, in place of the one that the settings choose.
    pub(crate) policy: Option<Arc<dyn Policy>>,
    pub(crate) process_limit: Option<ProcessLimit>,
    pub(crate) monitor: MonitorBuilder,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum ProcessLimit {
    Bytes(u64),
    /// That of the container, or else the machine's RAM.
    System,
}

/// Spark's sizing in one of its modes. The figure stands for system memory if the settings give none.
type Carve = fn(&Sizing, Option<&Figure>) -> Result<Plan, SettingsError>;

/// A fraction and where it came from.
pub(super) struct Fraction<'a> {
    pub(super) value: f64,
    pub(super) entry: Option<&'a Entry>,
}

impl Sizing {
    pub(crate) fn plan(&self) -> Result<Plan, SettingsError> {
        let legacy = self.switch(Key::LEGACY_MODE)?;
        let limit = self.process_limit()?;
        let carve = if legacy { legacy::plan } else { unified::plan };
        let mut plan = match &limit {
            Some(limit) if self.budget_follows_limit() => self.all_of(limit, carve)?,
            _ => carve(self, limit.as_ref())?,
        };
        plan.process_limit = limit;
        if let Some(policy) = &self.policy {
            for pool in [&mut plan.heap, &mut plan.off_heap] {
                *pool = PoolPlan::new(pool.budget.clone(), policy.clone(), &format!("{policy:?}"));
            }
        }
        plan.warnings.extend(self.warnings(legacy, &plan));
        Ok(plan)
    }

    /// A size that comes from the machine is a limit too.
    fn process_limit(&self) -> Result<Option<Figure>, SettingsError> {
        match self.process_limit {
            Some(ProcessLimit::Bytes(bytes)) => {
                Ok(Some(Figure::new(bytes.min(MAX_BUDGET), "the process limit")))
            }
            None if self.has_size() => Ok(None),
            None | Some(ProcessLimit::System) => system_memory().map(Some),
        }
    }

    fn has_size(&self) -> bool {
        self.budget.is_some() || self.system_key().is_some()
    }

    /// The key that gives system memory, if any does.
    fn system_key(&self) -> Option<Key> {
        let applies = |key| key != Key::DRIVER_MEMORY || self.settings.is_local_mode();
        SYSTEM_KEYS.into_iter().find(|&key| applies(key) && self.settings.get(key).is_some())
    }

    fn has_any(&self, keys: &[Key]) -> bool {
        keys.iter().any(|&key| self.settings.get(key).is_some())
    }

    /// Whether a limit was asked for, and nothing says how to carve a budget from it.
    fn budget_follows_limit(&self) -> bool {
        self.process_limit.is_some()
            && !self.has_size()
            && !self.has_any(&[Key::RESERVED_MEMORY, Key::MEMORY_FRACTION])
    }

    /// The plan in which the pools may have all of `limit` but the headroom.
    fn all_of(&self, limit: &Figure, carve: Carve) -> Result<Plan, SettingsError> {
        let (headroom, off_heap) = (self.monitor.headroom_of(limit.bytes), self.off_heap()?.bytes);
        let bytes = limit.bytes.saturating_sub(headroom).saturating_sub(off_heap);
        if bytes == 0 {
            let [limit, headroom, off_heap] = [limit.bytes, headroom, off_heap].map(ByteSize);
            let message = format!(
                "a process limit of {limit} leaves no budget beside {headroom} of headroom and \
                 {off_heap} off the heap; raise the limit"
            );
            return Err(SettingsError::new(SettingsErrorKind::SystemMemory, message));
        }
        let mut plan = carve(&Self { budget: Some(bytes), ..self.clone() }, None)?;
        plan.heap.budget.source = "system - reserved - off-heap, less what is unreported".into();
        plan.user = Figure::new(0, "measured, and taken off the budget");
        Ok(Plan { system: limit.clone(), reserved: Figure::new(headroom, "the headroom"), ..plan })
    }

    pub(super) fn fraction(&self, key: Key, default: f64) -> Result<Fraction<'_>, SettingsError> {
        let entry = self.settings.get(key);
        Ok(Fraction { value: entry.map_or(Ok(default), Entry::fraction)?, entry })
    }

    /// The size that `key` holds, if it is set.
    pub(super) fn size(&self, key: Key) -> Result<Option<Figure>, SettingsError> {
        let unit = if [Key::EXECUTOR_MEMORY, Key::DRIVER_MEMORY].contains(&key) { MIB } else { 1 };
        self.settings.get(key).map(|entry| Ok(Figure::new(entry.size(unit)?, entry))).transpose()
    }

    /// System memory. It must reach `minimum`, for `reason`. As in Spark, so must the executor's
    /// memory, unless the builder has overridden that.
    pub(super) fn system(
        &self,
        limit: Option<&Figure>,
        minimum: u64,
        reason: &str,
    ) -> Result<Figure, SettingsError> {
        let check = |figure: Figure, kind| {
            if figure.bytes >= minimum {
                return Ok(figure);
            }
            let message = format!(
                "too little memory: {} gives {} ({} bytes); raise it to at least {} ({minimum} \
                 bytes), {reason}",
                figure.source,
                ByteSize(figure.bytes),
                figure.bytes,
                ByteSize(minimum),
            );
            Err(SettingsError::new(kind, message))
        };
        let sized = |key, kind| self.size(key)?.map(|figure| check(figure, kind)).transpose();

        let key = self.system_key().filter(|&key| key != Key::EXECUTOR_MEMORY);
        let given = key.map_or(Ok(None), |key| sized(key, SettingsErrorKind::SystemMemory))?;
        let executor = if self.settings.is_from_builder(Key::SYSTEM_MEMORY) {
            None
        } else {
            sized(Key::EXECUTOR_MEMORY, SettingsErrorKind::ExecutorMemory)?
        };
        let limit = || limit.cloned().expect("a manager that is given no size has a limit");
        given.or(executor).map_or_else(|| check(limit(), SettingsErrorKind::SystemMemory), Ok)
    }

    /// The off-heap budget. As in Spark, a size makes the pool exist even if it is not enabled.
    pub(super) fn off_heap(&self) -> Result<Figure, SettingsError> {
        let size = self.size(Key::OFF_HEAP_SIZE)?;
        let size = size.unwrap_or_else(|| Figure::new(0, "the default"));
        match self.settings.get(Key::OFF_HEAP_ENABLED) {
            Some(enabled) if enabled.switch()? && size.bytes == 0 => {
                let key = Key::OFF_HEAP_SIZE.name();
                let message = format!("{enabled} needs a size; set {key} above 0, such as to 2g");
                Err(SettingsError::new(SettingsErrorKind::OffHeapSize, message))
            }
            _ => Ok(size),
        }
    }

    fn switch(&self, key: Key) -> Result<bool, SettingsError> {
        self.settings.get(key).map_or(Ok(false), Entry::switch)
    }

    fn warnings(&self, legacy: bool, plan: &Plan) -> Vec<String> {
        let mut warnings = Vec::new();
        let mut idle = |keys: &[Key], reason: &str| {
            let entries = keys.iter().filter_map(|&key| self.settings.get(key));
            warnings
                .extend(entries.map(|entry| format!("{} has no effect {reason}", entry.label())));
        };
        let mode = Key::LEGACY_MODE.name();
        if legacy {
            idle(&Key::UNIFIED_ONLY, &format!("while {mode} is true"));
        } else {
            idle(&Key::LEGACY_ONLY, &format!("unless {mode} is true"));
        }
        if self.budget.is_some() {
            let carving = [Key::RESERVED_MEMORY, Key::TESTING, Key::MEMORY_FRACTION];
            idle(&SYSTEM_KEYS, "beside an exact budget");
            idle(if legacy { &[] } else { &carving }, "beside an exact budget");
        } else {
            let (chosen, is_local) = (self.system_key(), self.settings.is_local_mode());
            for key in SYSTEM_KEYS.into_iter().filter(|&key| Some(key) != chosen) {
                if key == Key::DRIVER_MEMORY && !is_local {
                    idle(&[key], &format!("unless {} is local", Key::MASTER.name()));
                } else if let Some(system) = chosen.and_then(|key| self.settings.get(key)) {
                    idle(&[key], &format!("on the sizes, which come from {system}"));
                }
            }
            if is_local && chosen == Some(Key::EXECUTOR_MEMORY) {
                let driver = Key::DRIVER_MEMORY.name();
                let reason = format!("on Spark in local mode, but is used for lack of {driver}");
                idle(&[Key::EXECUTOR_MEMORY], &reason);
            }
        }
        if self.policy.is_some() {
            let dividing = if legacy { Key::LEGACY_UNROLL } else { Key::STORAGE_FRACTION };
            idle(&[dividing], "beside a policy, which divides the budget itself");
        }
        if plan.off_heap.budget.bytes > 0 && self.switch(Key::OFF_HEAP_ENABLED).ok() != Some(true) {
            let enabled = Key::OFF_HEAP_ENABLED.name();
            let reason =
                format!("on Spark's tasks unless {enabled} is true; the pool still exists");
            idle(&[Key::OFF_HEAP_SIZE], &reason);
        }
        warnings.extend(self.settings.stray_warnings());
        warnings
    }
}

impl fmt::Display for Fraction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.entry {
            Some(entry) => write!(f, "[{entry}]"),
            None => write!(f, "{} (default)", self.value),
        }
    }
}

/// The product as Spark takes it: in `f64`, left to right, truncated.
pub(super) fn scale<const N: usize>(bytes: u64, fractions: [&Fraction<'_>; N]) -> u64 {
    let product = fractions.iter().fold(bytes as f64, |product, by| product * by.value);
    (product as u64).min(bytes)
}

impl Plan {
    /// A plan whose user memory is whatever the reserve and the heap pool leave.
    pub(super) fn new(
        system: Figure,
        reserved: Figure,
        heap: PoolPlan,
        off_heap: PoolPlan,
    ) -> Self {
        let left = (system.bytes - reserved.bytes).checked_sub(heap.budget.bytes);
        let user = Figure::new(left.unwrap_or(0), "system - reserved - budget");
        let excess = "the execution and storage regions add up to more than system memory";
        let warnings = left.is_none().then(|| excess.to_owned()).into_iter().collect();
        Self { system, reserved, user, process_limit: None, heap, off_heap, warnings }
    }
}

fn system_memory() -> Result<Figure, SettingsError> {
    #[cfg(feature = "system-memory")]
    return super::system::memory();
    #[cfg(not(feature = "system-memory"))]
    Err(SettingsError::new(
        SettingsErrorKind::SystemMemory,
        "no size was given; give a budget or a system memory, or turn on ebbpool's \
         `system-memory` feature"
            .to_owned(),
    ))
}
