//! Sizes that let a sort finish in the memory that it can count on.

use anyhow::{Result, ensure};
use ebbpool::stats::ByteSize;
use ebbpool::{Disk, KIB};

use super::batches::MAX_BATCH;
use crate::demo::census::Census;
use crate::demo::pages::PAGE;

/// What a sort needs beyond its two longest lines.
const MIN_SPARE: u64 = KIB;
/// Another task is worth starting only if each then has this much beyond the longest line. With
/// less, its batches would be smaller than a page, and the allocator would keep them once freed.
const MIN_SHARE: u64 = 240 * KIB;
const MAX_TASKS: u64 = 1024;

/// How a sort divides its work.
#[derive(Clone, Copy, Debug)]
pub(in crate::demo) struct Limits {
    /// The execution memory that is available however full the cache is.
    pub(super) guaranteed: u64,
    pub(in crate::demo) tasks: usize,
    /// A task takes this much input at a time, and then the rest of the line.
    pub(super) batch_bytes: u64,
    /// The buffer of each stream that is written or read.
    pub(super) buffer_bytes: usize,
}

impl Limits {
    /// Runs as many of `tasks` as leave each of them room for the longest line.
    pub(in crate::demo) fn new(guaranteed: u64, tasks: u64, census: &Census) -> Result<Self> {
        // A long line may end just inside a page.
        let padded = |len| if len < PAGE as u64 / 2 { len } else { len + PAGE as u64 };
        let [longest, second] = census.longest.map(padded);
        let needed = longest + second + MIN_SPARE;
        ensure!(
            needed <= guaranteed,
            "{}: the sort needs {} of execution memory but can count on only {}",
            if longest + second > MIN_SPARE {
                format!("a line of {} bytes is too long for the budget", census.longest[0] - 1)
            } else {
                "the budget is too small".to_owned()
            },
            ByteSize(needed),
            ByteSize(guaranteed),
        );

        let tasks = tasks.min(MAX_TASKS).min(guaranteed / (longest + MIN_SHARE)).max(1);
        let spare = (guaranteed / tasks - longest).min(guaranteed - longest - second);
        // A batch of empty lines needs an index of 16 times its size, and must still fit.
        let unit = 1 << (spare / 24).ilog2();
        let batch_bytes = MAX_BATCH.min(unit);
        Ok(Self {
            guaranteed,
            tasks: tasks as usize,
            // With the rest of its last line, a batch then usually fills whole pages.
            batch_bytes: batch_bytes - (batch_bytes / 8).min(KIB),
            buffer_bytes: unit.min(Disk::SPILL_BUFFER as u64) as usize,
        })
    }
}
