//! Free ranges of files, by place and by size.

use std::collections::{BTreeMap, BTreeSet};

/// A free range. The order is by length first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hole {
    pub(crate) len: u64,
    pub(crate) file: u64,
    pub(crate) offset: u64,
}

/// Free ranges, no two of them adjacent.
#[derive(Debug, Default)]
pub(crate) struct Holes {
    /// (file, offset) to length.
    by_place: BTreeMap<(u64, u64), u64>,
    by_len: BTreeSet<Hole>,
    total: u64,
}

impl Holes {
    pub(crate) fn total(&self) -> u64 {
        self.total
    }

    /// The smallest hole of at least `len` bytes.
    pub(crate) fn best_fit(&self, len: u64) -> Option<Hole> {
        self.by_len.range(Hole { len, file: 0, offset: 0 }..).next().copied()
    }

    pub(crate) fn largest(&self) -> Option<Hole> {
        self.by_len.last().copied()
    }

    /// Adds a range, and merges it with its neighbours.
    pub(crate) fn add(&mut self, file: u64, mut offset: u64, mut len: u64) {
        len += self.remove(file, offset + len).unwrap_or(0);
        let previous = self.by_place.range((file, 0)..(file, offset)).next_back();
        if let Some((&(_, start), &previous_len)) = previous
            && start + previous_len == offset
        {
            self.remove(file, start);
            (offset, len) = (start, previous_len + len);
        }
        self.insert(file, offset, len);
    }

    /// Takes the `len` bytes at `offset` out of `hole`. What is on either side stays.
    pub(crate) fn cut(&mut self, hole: Hole, offset: u64, len: u64) {
        self.remove(hole.file, hole.offset);
        self.insert(hole.file, hole.offset, offset - hole.offset);
        self.insert(hole.file, offset + len, hole.offset + hole.len - (offset + len));
    }

    /// Removes every hole of `file`.
    pub(crate) fn forget(&mut self, file: u64) {
        while let Some((&(_, offset), _)) = self.by_place.range((file, 0)..(file + 1, 0)).next() {
            self.remove(file, offset);
        }
    }

    fn insert(&mut self, file: u64, offset: u64, len: u64) {
        if len > 0 {
            self.by_place.insert((file, offset), len);
            self.by_len.insert(Hole { len, file, offset });
            self.total += len;
        }
    }

    fn remove(&mut self, file: u64, offset: u64) -> Option<u64> {
        let len = self.by_place.remove(&(file, offset))?;
        self.by_len.remove(&Hole { len, file, offset });
        self.total -= len;
        Some(len)
    }
}
