//! Keeping the inputs of a repartition from running far ahead of its slowest output.
//!
//! It holds them back only while every output has rows waiting. So rows pile up for an output that
//! is busy spilling, until they fill the budget and are spilled themselves.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use crate::shape::row_bytes;

/// Rows may wait in a repartition up to this part of the query's memory.
const BACKLOG_PART: u64 = 16;
/// An output that takes no rows for this long may be waiting for the others, or may have gone.
const STALL: Duration = Duration::from_millis(100);

/// Counts rows. Relaxed: it only paces the inputs.
#[derive(Debug)]
pub(super) struct Backlog {
    entered: AtomicU64,
    left: AtomicU64,
    most: AtomicU64,
}

/// How many rows had left when an input last saw that change, and the time.
pub(super) type Progress = Option<(u64, Instant)>;

impl Backlog {
    pub(super) fn new(repartition: &RepartitionExec, batch_rows: usize, limit: u64) -> Self {
        let inputs = repartition.input().output_partitioning().partition_count();
        let outputs = repartition.partitioning().partition_count();
        // Each input may be filling a batch for each output.
        let usual = ((inputs + 2) * outputs * batch_rows) as u64;
        let most = usual.max(limit / BACKLOG_PART / row_bytes(&repartition.schema()).max(1));
        Self { entered: 0.into(), left: 0.into(), most: most.into() }
    }

    pub(super) fn enter(&self, rows: usize) {
        self.entered.fetch_add(rows as u64, Relaxed);
    }

    pub(super) fn leave(&self, rows: usize) {
        self.left.fetch_add(rows as u64, Relaxed);
    }

    /// Whether an input should pause. If the outputs have stalled, the backlog may double instead.
    pub(super) fn is_full(&self, progress: &mut Progress) -> bool {
        let left = self.left.load(Relaxed);
        let waiting = self.entered.load(Relaxed).saturating_sub(left);
        let is_full = waiting > self.most.load(Relaxed);
        progress.take_if(|&mut (seen, _)| !is_full || seen != left);
        if is_full && progress.get_or_insert_with(|| (left, Instant::now())).1.elapsed() > STALL {
            self.most.fetch_max(2 * waiting, Relaxed);
        }
        is_full
    }
}
