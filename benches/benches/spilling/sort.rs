//! The first phase of an external sort: sorted batches, which go to disk when they are spilled.

use std::io::Write;

use ebbpool::{BoxError, Disk, KIB, Reservation, Spill, SpillFile, Spillable, Task};

const BATCH: u64 = 64 * KIB;

pub(crate) struct Sort {
    disk: Disk,
    batches: Vec<Vec<[u8; 8]>>,
    runs: Vec<SpillFile>,
}

impl Sort {
    /// Takes in `bytes` of random rows.
    pub(crate) fn of(bytes: u64, task: &Task, disk: &Disk) -> Spillable<Self> {
        let state = Self { disk: disk.clone(), batches: Vec::new(), runs: Vec::new() };
        let mut sort = task.spillable("sort", state);
        let mut random = fastrand::Rng::with_seed(bytes);
        for _ in 0..bytes / BATCH {
            let mut sort = sort.grow(BATCH).unwrap();
            let mut batch: Vec<_> = (0..BATCH / 8).map(|_| random.u64(..).to_be_bytes()).collect();
            batch.sort_unstable_by_key(|&row| u64::from_be_bytes(row));
            sort.batches.push(batch);
        }
        sort
    }
}

impl Spill for Sort {
    fn spill(&mut self, memory: &mut Reservation, _wanted: u64) -> Result<(), BoxError> {
        let mut run = self.disk.spill();
        self.batches.iter().try_for_each(|batch| run.write_all(batch.as_flattened()))?;
        self.runs.push(run.finish()?);
        self.batches = Vec::new();
        memory.free();
        Ok(())
    }
}
