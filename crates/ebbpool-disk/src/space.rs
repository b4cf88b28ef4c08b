//! Which bytes of which file are in use. Bookkeeping only: nothing here does I/O.
//!
//! A write takes the smallest hole that fits it. If none does, it extends a file, unless holes are
//! already more than an eighth of the data; then it is scattered over the largest of them. So the
//! files never total more than 9/8 of the peak of the data. A file that empties is closed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::segment::Segment;

/// The least that a file may grow to. A new file may also grow to an eighth of all the others
/// together, which keeps their number logarithmic in the data.
const MIN_FILE_LIMIT: u64 = 32 << 20;
/// How many files may be growing at once. File systems serialise the writes to one file.
const MAX_GROWING_FILES: usize = 8;
/// The file that stays open when empty, so that light use does not create one for every write.
const FIRST_FILE: u64 = 0;

/// A range of a file.
#[derive(Debug)]
pub(crate) struct Extent {
    pub(crate) segment: Arc<Segment>,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

#[derive(Debug)]
struct FileSpace {
    segment: Arc<Segment>,
    len: u64,
    /// The file is not extended once it is this long.
    limit: u64,
    /// The bytes in extents that have not been freed.
    used: u64,
    /// The extents that are being written.
    writers: usize,
}

/// Free ranges, no two of them adjacent.
#[derive(Debug, Default)]
struct Holes {
    /// (file, offset) to length.
    by_place: BTreeMap<(u64, u64), u64>,
    /// (length, file, offset).
    by_len: BTreeSet<(u64, u64, u64)>,
    total: u64,
}

impl Holes {
    fn add(&mut self, file: u64, mut offset: u64, mut len: u64) {
        len += self.take(file, offset + len).unwrap_or(0);
        let previous = self.by_place.range((file, 0)..(file, offset)).next_back();
        if let Some((&(_, start), &previous_len)) = previous
            && start + previous_len == offset
        {
            self.take(file, start);
            (offset, len) = (start, previous_len + len);
        }
        self.by_place.insert((file, offset), len);
        self.by_len.insert((len, file, offset));
        self.total += len;
    }

    fn take(&mut self, file: u64, offset: u64) -> Option<u64> {
        let len = self.by_place.remove(&(file, offset))?;
        self.by_len.remove(&(len, file, offset));
        self.total -= len;
        Some(len)
    }

    fn forget(&mut self, file: u64) {
        while let Some((&(_, offset), _)) = self.by_place.range((file, 0)..(file + 1, 0)).next() {
            self.take(file, offset);
        }
    }
}

/// The allocator of one disk.
#[derive(Debug)]
pub(crate) struct Space {
    files: BTreeMap<u64, FileSpace>,
    next_file: u64,
    holes: Holes,
    used: u64,
    /// A write has failed and the holes have not run out since. On a full file system they are
    /// the only room there is, so they are filled before any file is extended.
    cramped: bool,
}

impl Space {
    /// An empty space, and the file that it keeps open throughout.
    pub(crate) fn new() -> (Self, Arc<Segment>) {
        let mut space = Self {
            files: BTreeMap::new(),
            next_file: FIRST_FILE,
            holes: Holes::default(),
            used: 0,
            cramped: false,
        };
        space.add_file();
        let first = Arc::clone(&space.file(FIRST_FILE).segment);
        (space, first)
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    pub(crate) fn file_bytes(&self) -> u64 {
        self.files.values().map(|file| file.len).sum()
    }

    /// Finds room for `len` bytes. The caller ends with [`Self::commit`] or [`Self::abandon`].
    pub(crate) fn allocate(&mut self, mut len: u64) -> Box<[Extent]> {
        let scatter = self.cramped || self.holes.total > self.used / 8;
        self.used += len;
        let mut extents = Vec::with_capacity(usize::from(len > 0));
        while len > 0 {
            let fitting = self.holes.by_len.range((len, 0, 0)..).next();
            let hole = fitting.or_else(|| self.holes.by_len.last().filter(|_| scatter));
            let extent = match hole {
                Some(&(hole_len, file, offset)) => self.fill(file, offset, hole_len, len),
                None => self.extend(len),
            };
            len -= extent.len;
            extents.push(extent);
        }
        extents.into()
    }

    /// Records that `extents` have been written.
    pub(crate) fn commit(&mut self, extents: &[Extent]) {
        for extent in extents {
            self.file(extent.segment.id).writers -= 1;
        }
    }

    /// Takes back `extents` that could not be written.
    pub(crate) fn abandon(&mut self, extents: &[Extent]) {
        self.commit(extents);
        self.cramped = true;
        for extent in extents {
            // The end of a file may have no disk behind it, so it must not pass for a hole.
            let file = self.file(extent.segment.id);
            if extent.offset + extent.len == file.len {
                file.len = extent.offset;
            } else {
                self.holes.add(extent.segment.id, extent.offset, extent.len);
            }
            self.release(extent);
        }
    }

    /// Takes back written `extents`. A file that empties closes when the caller drops them.
    pub(crate) fn free(&mut self, extents: &[Extent]) {
        for extent in extents {
            self.holes.add(extent.segment.id, extent.offset, extent.len);
            self.release(extent);
        }
    }

    fn release(&mut self, extent: &Extent) {
        let id = extent.segment.id;
        self.used -= extent.len;
        let file = self.file(id);
        file.used -= extent.len;
        // One huge block can take even the first file far past its limit.
        if file.used == 0 && (id != FIRST_FILE || file.len > 2 * MIN_FILE_LIMIT) {
            self.files.remove(&id);
            self.holes.forget(id);
        }
    }

    fn fill(&mut self, file: u64, offset: u64, hole_len: u64, wanted: u64) -> Extent {
        self.holes.take(file, offset);
        if hole_len > wanted {
            self.holes.add(file, offset + wanted, hole_len - wanted);
        }
        self.claim(file, offset, wanted.min(hole_len))
    }

    fn extend(&mut self, len: u64) -> Extent {
        self.cramped = false;
        let growing = || self.files.values().filter(|file| file.len < file.limit);
        let id = match growing().min_by_key(|file| file.writers) {
            Some(file) if file.writers == 0 || growing().count() >= MAX_GROWING_FILES => {
                file.segment.id
            }
            _ => self.add_file(),
        };
        let file = self.file(id);
        let offset = file.len;
        file.len += len;
        self.claim(id, offset, len)
    }

    fn claim(&mut self, file: u64, offset: u64, len: u64) -> Extent {
        let file = self.file(file);
        file.used += len;
        file.writers += 1;
        Extent { segment: Arc::clone(&file.segment), offset, len }
    }

    fn add_file(&mut self) -> u64 {
        let id = self.next_file;
        self.next_file += 1;
        let limit = MIN_FILE_LIMIT.max(self.file_bytes() / 8);
        let segment = Arc::new(Segment::new(id));
        self.files.insert(id, FileSpace { segment, len: 0, limit, used: 0, writers: 0 });
        id
    }

    fn file(&mut self, id: u64) -> &mut FileSpace {
        self.files.get_mut(&id).expect("a file is listed while it has extents or holes")
    }
}

#[cfg(test)]
mod tests;
