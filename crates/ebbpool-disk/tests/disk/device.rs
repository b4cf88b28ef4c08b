//! The space that files really take. Only Linux can list files that have no name, and punch holes.

#![cfg(target_os = "linux")]

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ebbpool_disk::{Disk, DiskBuilder, Error, Fault, Operation, SpillFile};
use tempfile::TempDir;

use crate::{Client, noise};

const MIB: u64 = 1 << 20;
const BLOCK: usize = 256 << 10;

/// The files in `folder` that this process has open.
pub(crate) fn open_files(folder: &Path) -> impl Iterator<Item = fs::Metadata> {
    let folder = folder.canonicalize().unwrap();
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten().map(|fd| fd.path());
    descriptors
        .filter(move |fd| fs::read_link(fd).is_ok_and(|file| file.parent() == Some(&folder)))
        .map(|fd| fs::metadata(fd).unwrap())
}

/// A folder that plays a device of 100 MiB, on which other programs have files too.
#[derive(Clone)]
struct SmallDevice {
    folder: Arc<TempDir>,
    others: Arc<AtomicU64>,
}

impl SmallDevice {
    const SIZE: u64 = 100 * MIB;

    fn new() -> Self {
        Self { folder: Arc::new(tempfile::tempdir().unwrap()), others: Arc::default() }
    }

    fn path(&self) -> PathBuf {
        self.folder.path().into()
    }

    fn taken(&self) -> u64 {
        let ours: u64 = open_files(&self.path()).map(|file| file.blocks() * 512).sum();
        ours + self.others.load(SeqCst)
    }

    /// A disk that learns of the device's size only when a write fails.
    fn unmeasured(&self) -> DiskBuilder {
        let device = self.clone();
        Disk::builder(self.path()).faults(move |operation| {
            let full = operation == Operation::Write && device.taken() > Self::SIZE;
            full.then_some(Fault::Fail(ErrorKind::StorageFull))
        })
    }

    fn measured(&self) -> DiskBuilder {
        let device = self.clone();
        self.unmeasured().device(Self::SIZE, move || Self::SIZE.saturating_sub(device.taken()))
    }
}

fn spill(disk: &Disk, mib: u64) -> std::io::Result<SpillFile> {
    let mut run = disk.spill_with_buffer(BLOCK);
    (0..mib).try_for_each(|_| run.write_all(&[7; MIB as usize]))?;
    Ok(run.finish()?)
}

#[test]
fn a_large_spill_returns_its_space_although_small_blocks_lie_among_it() {
    let device = SmallDevice::new();
    let disk = Disk::new(device.path()).unwrap();
    for read_once in [false, true] {
        let (mut large, mut small) = (disk.spill(), Vec::new());
        for seed in 0..32 {
            large.write_all(&vec![7; 4 * MIB as usize]).unwrap();
            small.push(disk.write(&noise(seed, 1000)).unwrap());
        }
        let large = large.finish().unwrap();
        if read_once {
            std::io::copy(&mut large.into_reader(), &mut std::io::sink()).unwrap();
        } else {
            drop(large);
        }
        assert!(device.taken() <= 17 * MIB, "{} B", device.taken());
        assert!((0..).zip(small).all(|(seed, block)| block.read().unwrap() == noise(seed, 1000)));
    }
}

#[test]
fn cached_blocks_return_their_space_in_whatever_order_they_go() {
    let device = SmallDevice::new();
    let disk = Disk::new(device.path()).unwrap();
    let mut blocks: Vec<_> = (0..).zip(Client::new(&disk).fill(0..1000, 100_001)).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut blocks);
    blocks.truncate(50);
    assert!(device.taken() <= disk.used() * 9 / 8 + 17 * MIB, "{} B", device.taken());
    assert!(blocks.iter().all(|(tag, block)| block.read(0).unwrap() == Some(noise(*tag, 100_001))));
}

#[test]
fn without_a_quota_a_cache_leaves_a_tenth_of_the_device_and_a_spill_may_use_it() {
    let device = SmallDevice::new();
    let disk = device.measured().build().unwrap();
    let cache = Client::new(&disk);
    let _blocks = cache.fill(0..500, BLOCK);
    assert!((89 * MIB..91 * MIB).contains(&device.taken()), "{} B", device.taken());
    let _first = spill(&disk, 50).unwrap();
    assert!(device.taken() < 91 * MIB && disk.cached() > 38 * MIB);
    let _second = spill(&disk, 48).unwrap();
    assert_eq!(disk.cached(), 0);
    assert!(matches!(cache.area.write(&[0], 0), Err(Error::Full { .. })));
}

#[test]
fn a_cache_makes_way_when_other_programs_fill_the_device_and_returns_when_they_go() {
    let device = SmallDevice::new();
    let disk = device.measured().margin(40 * MIB).build().unwrap();
    let cache = Client::new(&disk);
    let _blocks = cache.fill(0..300, BLOCK);
    device.others.store(35 * MIB, SeqCst);
    let _blocks = cache.fill(0..50, BLOCK);
    assert!(device.taken() < 61 * MIB && disk.cached() > 24 * MIB, "{} B", device.taken());
    device.others.store(0, SeqCst);
    let _blocks = cache.fill(0..200, BLOCK);
    assert!(disk.cached() > 59 * MIB);
}

#[test]
fn a_file_system_that_runs_out_without_warning_evicts_as_a_quota_does() {
    let device = SmallDevice::new();
    device.others.store(80 * MIB, SeqCst);
    let disk = device.unmeasured().build().unwrap();
    let cache = Client::new(&disk);
    let blocks = cache.fill(0..200, 200_000);
    assert!(blocks[0].is_evicted() && !blocks[110].is_evicted());
    let run = spill(&disk, 19).unwrap();
    assert_eq!(spill(&disk, 2).unwrap_err().kind(), ErrorKind::StorageFull);
    let mut bytes = Vec::new();
    run.into_reader().read_to_end(&mut bytes).unwrap();
    assert!(bytes == vec![7; 19 * MIB as usize]);
}
