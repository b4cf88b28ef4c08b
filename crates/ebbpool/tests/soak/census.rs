//! The bytes that exist, as counted by the values themselves and not by the pool.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use ebbpool::MIB;

/// The budget, except while a worker has lowered it.
pub(crate) const BUDGET: u64 = 4 * MIB;

/// Relaxed is enough: the pool has to order the freeing of a byte before its next grant.
#[derive(Default)]
pub(crate) struct Census {
    bytes: AtomicI64,
    peak: AtomicI64,
}

impl Census {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed).try_into().unwrap()
    }

    pub(crate) fn peak(&self) -> u64 {
        self.peak.load(Relaxed) as u64
    }

    /// Allows for a value that its owner has made and is handing to a cache. It takes over the
    /// charge of the value that it replaces a moment before that one is dropped.
    pub(crate) fn excuse(&self, bytes: u64) -> Excuse<'_> {
        self.add(-(bytes as i64));
        Excuse(self, bytes)
    }

    fn add(&self, bytes: i64) {
        let total = self.bytes.fetch_add(bytes, Relaxed) + bytes;
        assert!(bytes <= 0 || total <= BUDGET as i64, "{total} B exist in a budget of {BUDGET} B");
        self.peak.fetch_max(total, Relaxed);
    }
}

pub(crate) struct Excuse<'a>(&'a Census, u64);

impl Drop for Excuse<'_> {
    fn drop(&mut self) {
        self.0.add(self.1 as i64);
    }
}

/// Stands for an allocation. It is raised after bytes are granted, and lowered before they go back.
pub(crate) struct Allocation {
    census: Arc<Census>,
    bytes: AtomicU64,
}

impl Allocation {
    pub(crate) fn new(census: &Arc<Census>, bytes: u64) -> Self {
        let allocation = Self { census: census.clone(), bytes: AtomicU64::new(0) };
        allocation.raise_to(bytes);
        allocation
    }

    pub(crate) fn raise_to(&self, bytes: u64) {
        self.census.add(bytes.saturating_sub(self.bytes.fetch_max(bytes, Relaxed)) as i64);
    }

    pub(crate) fn set(&mut self, bytes: u64) {
        self.census.add(bytes as i64 - std::mem::replace(self.bytes.get_mut(), bytes) as i64);
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.set(0);
    }
}
