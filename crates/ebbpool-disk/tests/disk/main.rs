//! The disk through its public interface.

mod blocks;
mod faults;
mod folder;
mod spill_files;

use ebbpool_disk::{Disk, DiskBuilder};

fn builder() -> DiskBuilder {
    Disk::builder(std::env::temp_dir())
}

/// Bytes that do not compress.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
