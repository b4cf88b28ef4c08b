//! Guesses at where a key's block is, which let most hits skip the index and its lock.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;

use ebbpool_sync::atomic::AtomicU32;
use ebbpool_sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::KeyHash;
use crate::BlockId;

const SMALLEST: usize = 4;
/// The largest table takes 2 MiB. Beyond that, hits wait for memory rather than for the lock.
const SIZES: usize = 18;

/// A direct-mapped table from hash to id. Any entry may be wrong, so a guess is only a guess.
///
/// An entry is the id XOR the half of the hash that did not choose the entry. Another key decodes
/// it to a random id, which is nearly always out of range and costs no look at a slot.
pub(super) struct Hints {
    /// Outgrown tables stay, because a reader may still be in one.
    tables: [OnceLock<Box<[AtomicU32]>>; SIZES],
    current: AtomicUsize,
}

impl Hints {
    pub(super) fn new() -> Self {
        let hints = Self { tables: [const { OnceLock::new() }; SIZES], current: 0.into() };
        hints.grow_for(0);
        hints
    }

    /// Keeps the table half as large again as the number of slots. One caller at a time.
    pub(super) fn grow_for(&self, slots: usize) {
        let wanted = (slots + slots / 2).div_ceil(SMALLEST).next_power_of_two();
        let size = (wanted.ilog2() as usize).min(SIZES - 1);
        self.tables[size].get_or_init(|| {
            self.current.store(size, Relaxed);
            (0..SMALLEST << size).map(|_| AtomicU32::new(0)).collect()
        });
    }

    #[inline]
    pub(super) fn guess(&self, hash: KeyHash) -> Option<BlockId> {
        // Acquire: pairs with `note`, so that the slot has been allocated as far as we can see.
        Some(BlockId::new(self.entry(hash)?.load(Acquire) ^ hash.rest))
    }

    #[inline]
    pub(super) fn note(&self, hash: KeyHash, id: BlockId) {
        if let Some(entry) = self.entry(hash) {
            entry.store(u32::from(id) ^ hash.rest, Release);
        }
    }

    #[inline]
    fn entry(&self, hash: KeyHash) -> Option<&AtomicU32> {
        let table = self.tables.get(self.current.load(Relaxed))?.get()?;
        table.get(hash.tag as usize & table.len().wrapping_sub(1))
    }
}
