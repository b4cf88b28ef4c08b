//! Sizing as Spark's `StaticMemoryManager` did it.

use std::sync::Arc;

use ebbpool_policy::Static;

use super::sizing::{Sizing, scale};
use super::{Figure, Plan, PoolPlan};
use crate::MIB;
use crate::settings::{Key, SettingsError};

pub(super) fn plan(sizing: &Sizing, limit: Option<&Figure>) -> Result<Plan, SettingsError> {
    // Spark checks the unified fractions although this mode does not use them.
    sizing.fraction(Key::MEMORY_FRACTION, 0.0)?;
    sizing.fraction(Key::STORAGE_FRACTION, 0.0)?;
    let execution = sizing.fraction(Key::LEGACY_EXECUTION, 0.2)?;
    let execution_safety = sizing.fraction(Key::LEGACY_EXECUTION_SAFETY, 0.8)?;
    let storage = sizing.fraction(Key::LEGACY_STORAGE, 0.6)?;
    let storage_safety = sizing.fraction(Key::LEGACY_STORAGE_SAFETY, 0.9)?;
    let unroll = sizing.fraction(Key::LEGACY_UNROLL, 0.2)?;

    let system = match sizing.budget {
        Some(bytes) => Figure::new(bytes, "the exact budget"),
        None => sizing.system(limit, 32 * MIB, "the minimum of legacy mode")?,
    };
    let execution_bytes = scale(system.bytes, [&execution, &execution_safety]);
    let storage_bytes = scale(system.bytes, [&storage, &storage_safety]);
    let unroll_bytes = scale(storage_bytes, [&unroll]);
    let policy = Arc::new(Static::new(execution_bytes, storage_bytes, unroll_bytes));

    let heap = if sizing.budget.is_some() {
        PoolPlan::new(system.clone(), policy, "the proportions of the legacy fractions")
    } else {
        let execution_source = format!("system x {execution} x {execution_safety}");
        PoolPlan {
            budget: Figure::new(execution_bytes + storage_bytes, "execution + storage"),
            execution: Figure::new(execution_bytes, execution_source),
            protected: Figure::new(storage_bytes, format!("system x {storage} x {storage_safety}")),
            unroll: Some(Figure::new(unroll_bytes, format!("storage x {unroll}"))),
            policy,
        }
    };
    let all_execution = Arc::new(Static::new(1, 0, 0));
    let off_heap = PoolPlan::new(sizing.off_heap()?, all_execution, "none in legacy mode");
    Ok(Plan::new(system, Figure::new(0, "none in legacy mode"), heap, off_heap))
}
