//! Sizing as Spark's `UnifiedMemoryManager` does it.

use std::sync::Arc;

use ebbpool_policy::Unified;

use super::sizing::{Sizing, scale};
use super::{Figure, Plan, PoolPlan};
use crate::MIB;
use crate::settings::{Key, SettingsError, SettingsErrorKind};

pub(super) fn plan(sizing: &Sizing, limit: Option<&Figure>) -> Result<Plan, SettingsError> {
    let memory_fraction = sizing.fraction(Key::MEMORY_FRACTION, 0.6)?;
    let storage_fraction = sizing.fraction(Key::STORAGE_FRACTION, 0.5)?;

    let (system, reserved, budget) = if let Some(bytes) = sizing.budget {
        let exact = |bytes| Figure::new(bytes, "the exact budget");
        (exact(bytes), exact(0), exact(bytes))
    } else {
        let reserved = reserved(sizing)?;
        let minimum = reserved.bytes + reserved.bytes.div_ceil(2);
        let system = sizing.system(limit, minimum, "which is 1.5 times the reserved memory")?;
        let bytes = scale(system.bytes - reserved.bytes, [&memory_fraction]);
        let budget = Figure::new(bytes, format!("(system - reserved) x {memory_fraction}"));
        if bytes == 0 {
            let message = format!("{} leaves no budget; raise one of them", budget.source);
            return Err(SettingsError::new(SettingsErrorKind::BadValue, message));
        }
        (system, reserved, budget)
    };

    let policy = match storage_fraction.entry {
        Some(entry) => Unified::new(storage_fraction.value)
            .map_err(|_| entry.reject("write a number below 1, so that execution has room"))?,
        None => Unified::default(),
    };
    let source = format!("budget x {storage_fraction}");
    let pool = |budget| PoolPlan::new(budget, Arc::new(policy), &source);
    Ok(Plan::new(system, reserved, pool(budget), pool(sizing.off_heap()?)))
}

fn reserved(sizing: &Sizing) -> Result<Figure, SettingsError> {
    let default = match sizing.settings.get(Key::TESTING) {
        Some(testing) => Figure::new(0, format!("none, because {} is set", testing.label())),
        None => Figure::new(300 * MIB, "the default"),
    };
    Ok(sizing.size(Key::RESERVED_MEMORY)?.unwrap_or(default))
}
