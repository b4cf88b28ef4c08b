//! The cache's disk tier and spill files, beside plain file I/O in the same folder.
//!
//! The plain side is the least that could work: one open file, with no index, checksum or quota.
//! Nothing is synced, so both sides run at the speed of the page cache. `TMPDIR` picks the folder.

use std::cell::LazyCell;
use std::fs::File;
use std::hint::black_box;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::Duration;

use ebbpool::{
    BoxError, Cache, Clock, Codec, Disk, KIB, MIB, MemoryManager, SpillFile, StorageLevel,
};
use ebbpool_benches::{Table, timed};

/// The bytes that each side keeps on disk: well above the processor's caches.
const DATA: u64 = 128 * MIB;
/// What every block is charged, whatever its size. The index of the smallest takes less than this.
const WEIGHT: u64 = 16 * MIB;
/// The bytes in each write to a spill file.
const RECORD: usize = 128;

/// Shared, so that making a value is not part of the time.
type Bytes = Arc<Vec<u8>>;

struct Shared;

impl Codec<Bytes> for Shared {
    fn encode<'a>(&self, value: &'a Bytes) -> Result<std::borrow::Cow<'a, [u8]>, BoxError> {
        Ok(value.as_slice().into())
    }

    fn decode(&self, bytes: Vec<u8>) -> Result<Bytes, BoxError> {
        Ok(Arc::new(bytes))
    }
}

fn disk() -> Disk {
    Disk::new(std::env::temp_dir()).unwrap()
}

fn plain_file() -> File {
    tempfile::tempfile().unwrap()
}

/// Blocks of one size.
struct Blocks {
    bytes: Bytes,
    count: u64,
}

impl Blocks {
    fn new(size: u64) -> Self {
        let mut bytes = vec![0; size as usize];
        fastrand::Rng::with_seed(size).fill(&mut bytes);
        Self { bytes: Arc::new(bytes), count: DATA / size }
    }

    /// A cache with memory for four blocks and the disk's index, so that nearly every insert writes.
    fn cache(&self, level: StorageLevel) -> Cache<u64, Bytes> {
        let manager = MemoryManager::builder().budget(5 * WEIGHT - 1).disk(disk()).build().unwrap();
        manager.cache_with_disk(Clock::default(), Shared).unwrap().with_level(level)
    }

    fn insert(&self, cache: &Cache<u64, Bytes>, key: u64) {
        cache.insert_weighted(key, self.bytes.clone(), WEIGHT).unwrap();
    }

    /// Times `write` on fresh stores of at most `count` blocks. Making and dropping them is free.
    fn time_writes<S>(&self, ops: u64, new: impl Fn() -> S, write: impl Fn(&S, u64)) -> Duration {
        let batches = (0..ops).step_by(self.count as usize).map(|done| self.count.min(ops - done));
        let time = |batch| {
            let store = new();
            // The first few stay in a cache's memory.
            (0..4).for_each(|key| write(&store, self.count + key));
            timed(batch, |key| write(&store, key))
        };
        batches.map(time).sum()
    }

    /// Every block in turn, in an order that defeats read-ahead and the cache's memory.
    fn scattered(&self) -> impl FnMut() -> u64 {
        let mut key = 0;
        move || {
            key = (key + 37) % self.count;
            key
        }
    }
}

fn tier(table: &mut Table, name: &str, size: u64) {
    let blocks = &Blocks::new(size);
    let levels = [("evicted", StorageLevel::MemoryAndDisk), ("disk only", StorageLevel::DiskOnly)];
    for (how, level) in levels {
        let write = table
            .row(format!("disk tier, write {name}, {how}"))
            .contender("ebbpool", |ops| {
                blocks.time_writes(ops, || blocks.cache(level), |to, key| blocks.insert(to, key))
            })
            .contender("plain file", |ops| {
                blocks
                    .time_writes(ops, plain_file, |mut to, _| to.write_all(&blocks.bytes).unwrap())
            });
        if size == MIB && level == StorageLevel::MemoryAndDisk { write.headline() } else { write }
            .time();

        let cache = LazyCell::new(|| {
            let cache = blocks.cache(level);
            (0..blocks.count + 4).for_each(|key| blocks.insert(&cache, key));
            // Pushes out the last blocks that have yet to be written.
            (0..4).for_each(|key| drop(cache.fetch(&key)));
            cache
        });
        let file = LazyCell::new(|| {
            let mut file = plain_file();
            (0..blocks.count).for_each(|_| file.write_all(&blocks.bytes).unwrap());
            file
        });
        let (mut our_key, mut plain_key) = (blocks.scattered(), blocks.scattered());
        let read = table
            .row(format!("disk tier, read {name}, {how}"))
            .contender("ebbpool", |ops| {
                let cache = &*cache;
                timed(ops, |_| drop(black_box(cache.fetch(&our_key()).unwrap().unwrap())))
            })
            .contender("plain file", |ops| {
                let mut file = &*file;
                timed(ops, |_| {
                    let mut bytes = vec![0; size as usize];
                    file.seek(SeekFrom::Start(plain_key() * size)).unwrap();
                    file.read_exact(&mut bytes).unwrap();
                    black_box(bytes);
                })
            });
        if size == MIB && level == StorageLevel::MemoryAndDisk { read.headline() } else { read }
            .time();
    }
}

fn write_run(out: &mut impl Write) {
    (0..DATA as usize / 4 / RECORD).for_each(|_| out.write_all(black_box(&[7; RECORD])).unwrap());
}

fn our_run(disk: &Disk) -> SpillFile {
    let mut run = disk.spill();
    write_run(&mut run);
    run.finish().unwrap()
}

fn plain_run() -> File {
    let mut run = BufWriter::with_capacity(Disk::SPILL_BUFFER, plain_file());
    write_run(&mut run);
    run.into_inner().unwrap()
}

fn read_run(mut run: impl BufRead) {
    let mut record = [0; RECORD];
    while !run.fill_buf().unwrap().is_empty() {
        run.read_exact(black_box(&mut record)).unwrap();
    }
}

fn spill_files(table: &mut Table) {
    table
        .row("spill file, write 32 MiB of 128 B records")
        .contender("ebbpool", |ops| timed(ops, |_| drop(our_run(&disk()))))
        .contender("BufWriter", |ops| timed(ops, |_| drop(plain_run())))
        .time();

    let (ours, plain) = (our_run(&disk()), plain_run());
    table
        .row("spill file, read 32 MiB of 128 B records")
        .contender("ebbpool", |ops| timed(ops, |_| read_run(ours.reader())))
        .contender("BufReader", |ops| {
            timed(ops, |_| {
                (&plain).rewind().unwrap();
                read_run(BufReader::with_capacity(Disk::SPILL_BUFFER, &plain));
            })
        })
        .time();
}

fn main() {
    let mut table = Table::new("disk");
    for (name, size) in [("1 MiB", MIB), ("64 KiB", 64 * KIB), ("4 KiB", 4 * KIB)] {
        tier(&mut table, name, size);
    }
    spill_files(&mut table);
    table.finish();
}
