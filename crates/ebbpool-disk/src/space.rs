//! Which bytes of which file are in use. Bookkeeping only: nothing here does I/O.
//!
//! A write takes the smallest hole that fits it. If none does, it extends a file, unless holes are
//! already more than an eighth of the data; then it is scattered over the largest of them. So the
//! files never total more than 9/8 of the peak of the data.
//!
//! A hole keeps its space on the device at first, since most are soon filled again. Once there are
//! too many, the largest are punched out of their files. A file that empties is closed.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::holes::{Hole, Holes};
use crate::segment::{Extent, Extents, PAGE, Segment, whole_pages};

/// The least that a file may grow to. A new file may also grow to an eighth of all the others
/// together, which keeps their number logarithmic in the data.
const MIN_FILE_LIMIT: u64 = 32 << 20;
/// How many files may be growing at once. File systems serialise the writes to one file.
const MAX_GROWING_FILES: usize = 8;
/// The file that stays open when empty, so that light use does not create one for every write.
const FIRST_FILE: u64 = 0;
/// The bytes of holes that keep their space on the device, besides an eighth of the data.
const RETAINED_BYTES: u64 = 16 << 20;
/// The most that is punched at once, which bounds the time that it takes.
const LARGEST_PUNCH: u64 = 4 << 20;

#[derive(Debug)]
struct FileSpace {
    segment: Arc<Segment>,
    len: u64,
    /// The file is not extended once it is this long.
    limit: u64,
    /// The bytes in extents that have not been freed, or that are being punched.
    used: u64,
    /// The extents that are being written.
    writers: usize,
}

/// Space that should go back to the file system.
pub(crate) enum Surplus {
    /// A file that has emptied.
    File(Arc<Segment>),
    /// Whole pages of a hole. The caller ends with [`Space::finish_punch`].
    Hole(Extent),
}

/// The files of one disk, and their free ranges.
#[derive(Debug)]
pub(crate) struct Space {
    files: BTreeMap<u64, FileSpace>,
    next_file: u64,
    /// Free ranges that take space on the device.
    holes: Holes,
    /// Free ranges that take none. They are whole pages.
    punched: Holes,
    emptied: Vec<Arc<Segment>>,
    used: u64,
    /// The bytes that may be punched now: twice what was freed since there last was no surplus.
    /// So no call pays for much more than it has freed itself.
    punch_credit: u64,
    /// False once the file system has said that it cannot.
    pub(crate) can_punch: bool,
}

impl Space {
    /// An empty space, and the file that it keeps open throughout.
    pub(crate) fn new() -> (Self, Arc<Segment>) {
        let mut space = Self {
            files: BTreeMap::new(),
            next_file: FIRST_FILE,
            holes: Holes::default(),
            punched: Holes::default(),
            emptied: Vec::new(),
            used: 0,
            punch_credit: 0,
            can_punch: true,
        };
        space.add_file();
        let first = Arc::clone(&space.file(FIRST_FILE).segment);
        (space, first)
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    /// What the files take on the device.
    pub(crate) fn footprint(&self) -> u64 {
        self.used + self.holes.total()
    }

    /// Finds room for `len` bytes, and fills every hole before it lets the footprint pass `limit`.
    /// The caller ends with [`Self::commit`] or [`Self::abandon`].
    pub(crate) fn allocate(&mut self, mut len: u64, limit: u64) -> Extents {
        let tolerated = self.used / 8;
        let scatter = self.holes.total() > tolerated || self.footprint() + len > limit;
        let sparse = self.holes.total() + self.punched.total() > tolerated;
        self.used += len;
        let mut extents = Extents::new();
        while len > 0 {
            let find = |holes: &Holes, any_size| {
                holes.best_fit(len).or_else(|| holes.largest().filter(|_| any_size))
            };
            let extent = if let Some(hole) = find(&self.holes, scatter) {
                self.fill(hole, len.min(hole.len))
            } else if let Some(hole) = find(&self.punched, sparse) {
                self.fill_punched(hole, len.min(hole.len))
            } else {
                self.extend(len)
            };
            len -= extent.len;
            self.file(extent.segment.id).writers += 1;
            extents.push(extent);
        }
        extents.shrink_to_fit();
        extents
    }

    /// Records that `extents` have been written.
    pub(crate) fn commit(&mut self, extents: &[Extent]) {
        for extent in extents {
            self.file(extent.segment.id).writers -= 1;
        }
    }

    /// Takes back `extents` that could not be written. They may have no space behind them, so the
    /// caller has tried to punch them, and they do not pass for holes that have.
    pub(crate) fn abandon(&mut self, extents: &[Extent], punched: bool) {
        self.commit(extents);
        for extent in extents {
            self.used -= extent.len;
            let file = self.file(extent.segment.id);
            if extent.offset + extent.len == file.len {
                file.len = extent.offset;
                self.release(extent);
            } else {
                self.finish_punch(extent, punched);
            }
        }
    }

    /// Takes back written `extents`.
    pub(crate) fn free(&mut self, extents: &[Extent]) {
        for extent in extents {
            self.used -= extent.len;
            self.punch_credit = self.punch_credit.saturating_add(2 * extent.len);
            self.holes.add(extent.segment.id, extent.offset, extent.len);
            self.release(extent);
        }
    }

    /// The next thing to return to the file system, if the footprint should be within `limit`.
    pub(crate) fn take_surplus(&mut self, limit: u64) -> Option<Surplus> {
        if let Some(file) = self.emptied.pop() {
            return Some(Surplus::File(file));
        }
        let retained = (RETAINED_BYTES + self.used / 8).min(limit.saturating_sub(self.used));
        let punchable = self.can_punch && self.punch_credit > 0 && self.holes.total() > retained;
        let hole = punchable.then(|| self.holes.largest()).flatten();
        let pages = hole.map(|hole| (hole, whole_pages(hole.offset, hole.len)));
        let Some((hole, pages)) = pages.filter(|(_, pages)| !pages.is_empty()) else {
            self.punch_credit = 0;
            return None;
        };
        let len = (pages.end - pages.start).min(LARGEST_PUNCH);
        self.punch_credit = self.punch_credit.saturating_sub(len);
        self.holes.cut(hole, pages.start, len);
        Some(Surplus::Hole(self.claim(hole.file, pages.start, len)))
    }

    /// Takes back a free range, whose whole pages have been `punched` or not.
    pub(crate) fn finish_punch(&mut self, extent: &Extent, punched: bool) {
        let (file, start, end) = (extent.segment.id, extent.offset, extent.offset + extent.len);
        let pages = whole_pages(start, extent.len);
        if punched && !pages.is_empty() {
            self.holes.add(file, start, pages.start - start);
            self.punched.add(file, pages.start, pages.end - pages.start);
            self.holes.add(file, pages.end, end - pages.end);
        } else {
            self.holes.add(file, start, extent.len);
        }
        self.release(extent);
    }

    fn release(&mut self, extent: &Extent) {
        let id = extent.segment.id;
        let file = self.file(id);
        file.used -= extent.len;
        // One huge block can take even the first file far past its limit.
        if file.used == 0 && (id != FIRST_FILE || file.len > 2 * MIN_FILE_LIMIT) {
            self.emptied.extend(self.files.remove(&id).map(|file| file.segment));
            self.holes.forget(id);
            self.punched.forget(id);
        }
    }

    fn fill(&mut self, hole: Hole, len: u64) -> Extent {
        self.holes.cut(hole, hole.offset, len);
        self.claim(hole.file, hole.offset, len)
    }

    /// The write gives its last page space on the device, so the rest of that page is a hole.
    fn fill_punched(&mut self, hole: Hole, len: u64) -> Extent {
        let pages = len.next_multiple_of(PAGE);
        self.punched.cut(hole, hole.offset, pages);
        self.holes.add(hole.file, hole.offset + len, pages - len);
        self.claim(hole.file, hole.offset, len)
    }

    fn extend(&mut self, len: u64) -> Extent {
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

    fn file_bytes(&self) -> u64 {
        self.files.values().map(|file| file.len).sum()
    }

    fn file(&mut self, id: u64) -> &mut FileSpace {
        self.files.get_mut(&id).expect("a file is listed while it has extents or holes")
    }
}

#[cfg(test)]
mod tests;
