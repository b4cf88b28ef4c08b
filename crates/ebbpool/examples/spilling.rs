//! A spilling operator: it collects rows, and moves them to disk when the pool needs the room.
//!
//! Run it with `cargo run -p ebbpool --example spilling`.

use std::io::{Read, Write};

use ebbpool::{BoxError, Disk, KIB, MIB, MemoryManager, Reservation, Spill, SpillFile};

const BATCH: u64 = 64 * KIB;

struct Collector {
    disk: Disk,
    batches: Vec<Vec<u8>>,
    files: Vec<SpillFile>,
}

impl Spill for Collector {
    fn spill(&mut self, memory: &mut Reservation, _wanted: u64) -> Result<(), BoxError> {
        // Nothing is let go of until the file is whole, so an error loses no rows.
        let mut file = self.disk.spill();
        self.batches.iter().try_for_each(|batch| file.write_all(batch))?;
        self.files.push(file.finish()?);
        self.batches = Vec::new();
        memory.free();
        Ok(())
    }
}

fn main() -> Result<(), BoxError> {
    let manager = MemoryManager::new(4 * MIB)?;
    let disk = Disk::new(std::env::temp_dir())?;
    let state = Collector { disk, batches: Vec::new(), files: Vec::new() };
    let mut collector = manager.task("export").spillable("collect", state);

    // 7 MiB do not fit, so one of these grows makes the collector spill itself.
    for batch in 0..112 {
        collector.grow(BATCH)?.batches.push(vec![batch; BATCH as usize]);
    }
    // The collector is idle now, and a newcomer spills it instead of waiting.
    let mut join = manager.task("report").reservation("join");
    join.grow(2 * MIB)?;
    println!("{}", manager.snapshot());

    let (collector, _memory) = collector.into_inner()?;
    assert_eq!((collector.files.len(), collector.batches.len()), (2, 0));
    let mut files = collector.files[0].reader().chain(collector.files[1].reader());
    let mut rows = vec![0; BATCH as usize];
    for batch in 0..112 {
        files.read_exact(&mut rows)?;
        assert!(rows.iter().all(|&row| row == batch));
    }
    Ok(())
}

#[test]
fn no_row_is_lost() {
    main().unwrap();
}
