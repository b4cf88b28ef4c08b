//! A cache and a sort in one budget and on one disk.

use std::io::{self, Write};

use ebbpool::{
    BoxError, Disk, Evictor, MemoryManager, RawBytes, Reservation, Spill, SpillFile, Spillable,
};

use crate::{BLOCK, DISK, MEMORY, SORT};

/// The rows that a sort takes in for each request to the cache.
const BATCH: u64 = 4096;

/// Does a sort's work on memory and disk, but compares no rows.
struct Sorter {
    disk: Disk,
    rows: Vec<u8>,
    runs: Vec<SpillFile>,
}

impl Spill for Sorter {
    fn spill(&mut self, memory: &mut Reservation, _: u64) -> Result<(), BoxError> {
        let mut run = self.disk.spill();
        run.write_all(&std::mem::take(&mut self.rows))?;
        self.runs.push(run.finish()?);
        memory.free();
        Ok(())
    }
}

/// Reads a finished sort's runs back.
fn merge(sorter: Spillable<Sorter>) -> anyhow::Result<()> {
    let Ok((Sorter { rows, runs, .. }, _memory)) = sorter.into_inner() else {
        anyhow::bail!("a spill failed");
    };
    let mut bytes = rows.len() as u64;
    for run in runs {
        bytes += io::copy(&mut run.into_reader(), &mut io::sink())?;
    }
    anyhow::ensure!(bytes == SORT, "the sort lost rows");
    Ok(())
}

/// How many of the requests are served from memory or disk, while one sort follows another.
pub(crate) fn hits(keys: &[usize], evictor: impl Evictor) -> anyhow::Result<usize> {
    let disk = Disk::builder(std::env::temp_dir()).quota(DISK).build()?;
    let manager = MemoryManager::builder().budget(MEMORY).disk(disk.clone()).build()?;
    let cache = manager.cache_with_disk::<usize, Vec<u8>>(evictor, RawBytes)?;
    let mut loads = 0;
    for keys in keys.chunks((SORT / BATCH) as usize) {
        let sorter = Sorter { disk: disk.clone(), rows: Vec::new(), runs: Vec::new() };
        let mut sorter = manager.task("query").spillable("sort", sorter);
        for step in 0..(SORT / BATCH) as usize {
            sorter.grow(BATCH)?.rows.extend([0; BATCH as usize]);
            let Some(&key) = keys.get(step) else { continue };
            let load = || io::Result::Ok((loads += 1, vec![key as u8; BLOCK as usize]).1);
            assert_eq!(cache.get_or_load_weighted(key, BLOCK, load)?[0], key as u8);
        }
        merge(sorter)?;
    }
    Ok(keys.len() - loads)
}
