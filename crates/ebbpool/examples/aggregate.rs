//! `SELECT key, sum(value) GROUP BY key` on tokio: a hash aggregation that spills, beside a cache.
//!
//! Four workers scan one table through the cache, and each sums a quarter of the keys. The groups
//! need several times the budget, so the pool makes the workers spill. Every sum is checked.
//!
//! Run it with `cargo run --release -p ebbpool --example aggregate`.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::io::{self, BufRead, Write};

use ebbpool::{
    BoxError, Cache, Clock, Disk, KIB, MIB, MemoryManager, Reservation, Spill, SpillFile, Task,
};

const WORKERS: u64 = 4;
const KEYS: u64 = 1 << 19;
const ROWS_PER_KEY: u64 = 3;
const BLOCK_ROWS: u64 = 1 << 12;
const BLOCK_BYTES: u64 = BLOCK_ROWS * size_of::<Row>() as u64;
/// The most that a group takes: in the old and the new table while a `HashMap` doubles, or in the
/// table and the sorted list while it spills.
const GROUP_BYTES: u64 = 64;
/// The buffer of each spill file that is being written or read. It is small, so that a worker can
/// read all of its runs at once; with many more runs, merge in several passes.
const BUFFER_BYTES: u64 = 2 * KIB;

/// A key and a value.
type Row = (u64, u64);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let manager = MemoryManager::builder()
        .budget(8 * MIB)
        // Spills that an async call sets off run here, and not on the runtime's own threads.
        .blocking_hook(|job| drop(tokio::task::spawn_blocking(job)))
        .build()?;
    let disk = Disk::new(std::env::temp_dir())?;
    let table = manager.cache(Clock::default());

    let mut workers = tokio::task::JoinSet::new();
    for worker in 0..WORKERS {
        let task = manager.task(format!("worker {worker}"));
        workers.spawn(aggregate(worker, task, table.clone(), disk.clone()));
    }
    let groups = workers.join_all().await.into_iter().sum::<Result<u64, _>>()?;

    let snapshot = manager.snapshot();
    println!("{groups} groups, each with the right sum\n\n{snapshot}");
    assert_eq!(groups, KEYS);
    assert!(snapshot.activity.spills > 0);
    assert_eq!((snapshot.usage.execution, disk.used()), (0, 0));
    Ok(())
}

/// Sums the keys that fall to `worker`, checks the sums, and returns how many there are.
async fn aggregate(
    worker: u64,
    task: Task,
    table: Cache<u64, Vec<Row>>,
    disk: Disk,
) -> Result<u64, BoxError> {
    // Memory is scarcest during a spill, so its buffer is reserved now. So is one block, for
    // when the cache has no room.
    let mut buffers = task.reservation("buffers");
    buffers.grow_async(BUFFER_BYTES + BLOCK_BYTES).await?;
    let mut groups = task.spillable("groups", Groups { sums: HashMap::new(), runs: vec![], disk });

    for number in 0..KEYS * ROWS_PER_KEY / BLOCK_ROWS {
        let cached = table.get_or_load_weighted_async(number, BLOCK_BYTES, read(number)).await;
        let block: &[Row] = match &cached {
            Ok(block) => block,
            // A cache never takes memory from running work, so it may be refused.
            Err(_) => &read(number).await?,
        };
        let rows = || block.iter().filter(|(key, _)| key % WORKERS == worker);

        // Reserve as if every row were a new group. This may spill the groups that we have.
        let most = rows().count() as u64;
        let mut groups = groups.grow_async(most * GROUP_BYTES).await?;
        let before = groups.sums.len();
        for &(key, value) in rows() {
            *groups.sums.entry(key).or_default() += value;
        }
        let added = (groups.sums.len() - before) as u64;
        groups.shrink((most - added) * GROUP_BYTES);
    }

    let finish = move || {
        let (mut groups, mut memory) = groups.into_inner()?;
        groups.spill(&mut memory, u64::MAX)?;
        buffers.grow(groups.runs.len() as u64 * BUFFER_BYTES)?;
        let mut count = 0;
        merge(groups.runs, |(key, sum)| {
            assert_eq!(sum, (0..ROWS_PER_KEY).map(|round| key + round).sum());
            count += 1;
        })?;
        Ok(count)
    };
    tokio::task::spawn_blocking(finish).await?
}

/// Stands in for an object store. Each round lists every key once, in a scrambled order.
async fn read(block: u64) -> io::Result<Vec<Row>> {
    let row = |index: u64| {
        let (key, round) = (index * 2_654_435_761 % KEYS, index / KEYS);
        (key, key + round)
    };
    Ok((block * BLOCK_ROWS..(block + 1) * BLOCK_ROWS).map(row).collect())
}

/// One worker's partial sums: the latest in memory, and the rest in runs that are sorted by key.
struct Groups {
    sums: HashMap<u64, u64>,
    runs: Vec<SpillFile>,
    disk: Disk,
}

impl Spill for Groups {
    fn spill(&mut self, memory: &mut Reservation, _wanted: u64) -> Result<(), BoxError> {
        let mut sorted = Vec::from_iter(&self.sums);
        sorted.sort_unstable();
        let mut run = self.disk.spill_with_buffer(BUFFER_BYTES as usize);
        for (key, sum) in sorted {
            run.write_all([key.to_le_bytes(), sum.to_le_bytes()].as_flattened())?;
        }
        self.runs.push(run.finish()?);

        // Only now is anything given up, so a failed write loses nothing.
        self.sums = HashMap::new();
        memory.free();
        Ok(())
    }
}

/// Hands `emit` each key of `runs` once, with the total of its partial sums.
fn merge(runs: Vec<SpillFile>, mut emit: impl FnMut(Row)) -> io::Result<()> {
    let mut readers: Vec<_> = runs.into_iter().map(SpillFile::into_reader).collect();
    let mut heads = BinaryHeap::new();
    for (run, reader) in readers.iter_mut().enumerate() {
        heads.extend(next_row(reader)?.map(|row| Reverse((row, run))));
    }
    let mut total = 0;
    while let Some(Reverse(((key, sum), run))) = heads.pop() {
        heads.extend(next_row(&mut readers[run])?.map(|row| Reverse((row, run))));
        total += sum;
        if heads.peek().is_none_or(|Reverse(((next, _), _))| *next != key) {
            emit((key, std::mem::take(&mut total)));
        }
    }
    Ok(())
}

fn next_row(run: &mut impl BufRead) -> io::Result<Option<Row>> {
    if run.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut words = [[0; 8]; 2];
    run.read_exact(words.as_flattened_mut())?;
    Ok(Some(words.map(u64::from_le_bytes).into()))
}

#[test]
fn every_sum_is_right() {
    main().unwrap();
}
