use std::fmt;
use std::sync::Mutex;

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryPool, MemoryReservation};
use fastrand::Rng;

/// A session's own pool that refuses at random, as other queries would make the budget do. It
/// reaches paths that no one size of budget does.
#[derive(Debug)]
pub(super) struct RandomRefusals {
    pub(super) one_in: u32,
    pub(super) random: Mutex<Rng>,
}

impl MemoryPool for RandomRefusals {
    fn name(&self) -> &str {
        "random refusals"
    }

    fn try_grow(&self, asker: &MemoryReservation, _: usize) -> Result<()> {
        // The refusals that an operator can recover from are the ones worth making often.
        let one_in = if asker.consumer().can_spill() { self.one_in } else { self.one_in * 8 };
        match self.random.lock().unwrap().u32(..one_in) {
            0 => Err(DataFusionError::ResourcesExhausted("refused at random".into())),
            _ => Ok(()),
        }
    }

    fn grow(&self, _: &MemoryReservation, _: usize) {}

    fn shrink(&self, _: &MemoryReservation, _: usize) {}

    fn reserved(&self) -> usize {
        0
    }
}

impl fmt::Display for RandomRefusals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
