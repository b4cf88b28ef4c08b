//! The steps of sizing that the unified and the legacy manager share.
//!
//! Checks run in Spark's order, so settings with several faults get the error that Spark gives.

use std::fmt;
use std::sync::Arc;

use ebbpool_policy::Policy;
use ebbpool_pool::ByteSize;

use super::{Figure, Plan, PoolPlan, legacy, unified};
use crate::MIB;
use crate::settings::{Entry, Key, Settings, SettingsError, SettingsErrorKind};

/// Everything that decides a [`Plan`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Sizing {
    pub(crate) settings: Settings,
    /// The exact heap budget, in place of one carved from system memory.
    pub(crate) budget: Option<u64>,
    /// The policy, in place of the one that the settings choose.
    pub(crate) policy: Option<Arc<dyn Policy>>,
}

/// A fraction and where it came from.
pub(super) struct Fraction<'a> {
    pub(super) value: f64,
    pub(super) entry: Option<&'a Entry>,
}

impl Sizing {
    pub(crate) fn plan(&self) -> Result<Plan, SettingsError> {
        let legacy = self.switch(Key::LEGACY_MODE)?;
        let mut plan = if legacy { legacy::plan(self) } else { unified::plan(self) }?;
        if let Some(policy) = &self.policy {
            for pool in [&mut plan.heap, &mut plan.off_heap] {
                *pool = PoolPlan::new(pool.budget.clone(), policy.clone(), &format!("{policy:?}"));
            }
        }
        plan.warnings.extend(self.warnings(legacy, &plan));
        Ok(plan)
    }

    pub(super) fn fraction(&self, key: Key, default: f64) -> Result<Fraction<'_>, SettingsError> {
        let entry = self.settings.get(key);
        Ok(Fraction { value: entry.map_or(Ok(default), Entry::fraction)?, entry })
    }

    /// The size that `key` holds, if it is set.
    pub(super) fn size(&self, key: Key) -> Result<Option<Figure>, SettingsError> {
        let unit = if key == Key::EXECUTOR_MEMORY { MIB } else { 1 };
        self.settings.get(key).map(|entry| Ok(Figure::new(entry.size(unit)?, entry))).transpose()
    }

    /// System memory. Both it and the executor's memory must reach `minimum`, for `reason`.
    pub(super) fn system(&self, minimum: u64, reason: &str) -> Result<Figure, SettingsError> {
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

        let given = sized(Key::SYSTEM_MEMORY, SettingsErrorKind::SystemMemory)?;
        let executor = sized(Key::EXECUTOR_MEMORY, SettingsErrorKind::ExecutorMemory)?;
        given
            .or(executor)
            .map_or_else(|| check(system_memory()?, SettingsErrorKind::SystemMemory), Ok)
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
            idle(&[Key::SYSTEM_MEMORY, Key::EXECUTOR_MEMORY], "beside an exact budget");
            idle(if legacy { &[] } else { &carving }, "beside an exact budget");
        } else if let Some(system) = self.settings.get(Key::SYSTEM_MEMORY) {
            idle(&[Key::EXECUTOR_MEMORY], &format!("on the sizes, which come from {system}"));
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
        Self { system, reserved, user, heap, off_heap, warnings }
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
