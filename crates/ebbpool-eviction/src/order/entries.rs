//! What the cache knows of each block, apart from what readers need.

use std::collections::BTreeMap;

use crate::{BlockId, BlockMap};

/// What evicting a block does about the disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Backing {
    /// The block is dropped.
    #[default]
    None,
    /// The block is written first, or dropped by a request that may not write.
    Unwritten,
    /// The disk has it already.
    Written,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Place {
    /// No cached block has this id.
    #[default]
    Nowhere,
    /// The evictor tracks it.
    Tracked,
    /// The evictor tracks it, and has offered it in the `propose` that is running.
    Offered,
    Parked,
    /// It has been chosen, and stays readable while it is written to disk.
    Writing,
}

/// How many times a cache has been cleared. It wraps, which is harmless because each `clear`
/// removes the blocks of all earlier generations.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Generation(u16);

impl Generation {
    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    pub(super) fn is_before(self, other: Self) -> bool {
        other.0.wrapping_sub(self.0).cast_signed() > 0
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Entry {
    pub(super) place: Place,
    pub(super) backing: Backing,
    pub(super) generation: Generation,
}

#[derive(Debug, Default)]
pub(super) struct Entries {
    pub(super) list: BlockMap<Entry>,
    /// When each was last used, by the pool's count. Empty while the pool has only one cache.
    pub(super) used_at: BlockMap<u64>,
    datasets: BlockMap<Option<u64>>,
    /// The weight of each dataset that has any.
    dataset_bytes: BTreeMap<u64, u64>,
}

impl Entries {
    #[inline]
    pub(super) fn place(&self, block: BlockId) -> Place {
        self.list.get(block).place
    }

    #[inline]
    pub(super) fn put(&mut self, block: BlockId, place: Place) {
        self.list[block].place = place;
    }

    #[inline]
    pub(super) fn dataset(&self, block: BlockId) -> Option<u64> {
        self.datasets.get(block)
    }

    pub(super) fn bytes_of(&self, dataset: u64) -> u64 {
        self.dataset_bytes.get(&dataset).copied().unwrap_or(0)
    }

    #[inline]
    pub(super) fn insert(
        &mut self,
        block: BlockId,
        entry: Entry,
        dataset: Option<u64>,
        weight: u64,
    ) {
        self.list.insert(block, entry);
        if let Some(dataset) = dataset {
            self.datasets.insert(block, Some(dataset));
            *self.dataset_bytes.entry(dataset).or_default() += weight;
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, block: BlockId, weight: u64) {
        self.list.remove(block);
        self.used_at.remove(block);
        if let Some(dataset) = self.datasets.remove(block) {
            match self.bytes_of(dataset) - weight {
                0 => self.dataset_bytes.remove(&dataset),
                rest => self.dataset_bytes.insert(dataset, rest),
            };
        }
    }

    pub(super) fn rename(&mut self, from: BlockId, to: BlockId) {
        self.list.rename(from, to);
        self.used_at.rename(from, to);
        self.datasets.rename(from, to);
    }
}
