//! Fitting the merges of DataFusion's aggregations to a budget.
//!
//! Its defaults suit a machine with gigabytes for each partition. The first partition to merge its
//! spilled runs opens as many as the pool will pay for, which leaves nothing for the others. A
//! setting that the user has changed is left alone.

use std::sync::{Arc, OnceLock, Weak};

use datafusion::error::Result;
use datafusion::execution::disk_manager::{DiskManager, DiskManagerMode};
use datafusion::execution::{SpillFile, TempFileFactory};
use datafusion::prelude::SessionConfig;

use crate::pool::TaskPool;
use crate::shape::Shape;
use crate::spill::SpillArea;
use crate::version;

/// Batches are halved until a merge can read this many runs at once.
const FEWEST_RUNS: u64 = 4;
/// A merge reserves this many batches for each run that it reads.
const BATCHES_PER_RUN: u64 = 4;
const SMALLEST_BATCH_ROWS: usize = 1024;

/// Shrinks batches if too few of them could be merged at once.
pub(crate) fn fit_options(config: SessionConfig, shape: &Shape, budget: u64) -> SessionConfig {
    let defaults = datafusion::config::ExecutionOptions::default();
    let mut rows = config.batch_size();
    if rows == defaults.batch_size.get() {
        while rows > SMALLEST_BATCH_ROWS && fan_in(budget, run_bytes(shape, rows)) < FEWEST_RUNS {
            rows /= 2;
        }
    }
    config.with_batch_size(rows)
}

/// What it costs for all the merges that are open together to read one more run each.
fn run_bytes(shape: &Shape, batch_rows: usize) -> u64 {
    let widest = shape.merged_row_bytes.iter().copied().max().unwrap_or(0);
    // A join merges both of its inputs at once; earlier operators have finished by then.
    let row_bytes = shape.merged_row_bytes.iter().sum::<u64>().min(2 * widest);
    row_bytes.saturating_mul(batch_rows as u64).saturating_mul(BATCHES_PER_RUN)
}

/// Merges get half of the memory. The rest is for the operators that read from them.
fn fan_in(available: u64, run_bytes: u64) -> u64 {
    (available / 2 / run_bytes.max(1)).max(2)
}

/// A disk manager for one query, since that is where DataFusion keeps the limit on a merge's
/// fan-in. Its files, and so its quota, are those of `area`.
pub(crate) fn fit_disk(
    area: Arc<SpillArea>,
    shape: &Shape,
    batch_rows: usize,
    pool: &Arc<TaskPool>,
) -> Result<Arc<DiskManager>> {
    let files = Arc::new(Files {
        area,
        pool: Arc::clone(pool),
        run_bytes: run_bytes(shape, batch_rows),
        owner: OnceLock::new(),
    });
    let own = DiskManager::builder().with_mode(DiskManagerMode::Custom(files.clone())).build()?;
    let own = Arc::new(own);
    files.owner.get_or_init(|| Arc::downgrade(&own));
    Ok(own)
}

struct Files {
    area: Arc<SpillArea>,
    pool: Arc<TaskPool>,
    run_bytes: u64,
    owner: OnceLock<Weak<DiskManager>>,
}

impl TempFileFactory for Files {
    /// A run is written just before each merge, so this is the moment to see what other queries
    /// have left.
    fn create_temp_file(&self, description: &str) -> Result<Arc<dyn SpillFile>> {
        if let Some(owner) = self.owner.get().and_then(Weak::upgrade) {
            let fitted = fan_in(self.pool.available(), self.run_bytes);
            owner.set_max_spill_merge_fan_in(match self.area.disk().max_spill_merge_fan_in() {
                0 => usize::try_from(fitted).unwrap_or(usize::MAX),
                chosen => chosen,
            });
        }
        Ok(version::guard_spill_file(self.area.create(description)?, description))
    }
}
