//! Lines held in memory, and the index that puts them in order.

use std::io;

use bytemuck::{Pod, Zeroable};
use memchr::memchr_iter;

use super::merge::Cursor;
use crate::demo::pages::Pages;

const OFFSET_BITS: u32 = 20;
const OFFSET_MASK: u64 = (1 << OFFSET_BITS) - 1;
/// Every line of a batch starts within this many bytes, so only the last can be longer.
pub(super) const MAX_BATCH: u64 = 1 << OFFSET_BITS;

/// The bytes of a line that a key holds. Its eighth byte is how many the line has, or 8 for more.
const KEY_BYTES: usize = 7;
/// Ties that survive this many keys are settled by comparing whole lines, to bound the recursion.
const MAX_ROUNDS: u32 = 32;

/// Batches of whole lines, each ending with a newline.
#[derive(Default)]
pub(super) struct Batches {
    texts: Vec<Pages<u8>>,
    lines: usize,
    index: Option<Pages<Entry>>,
}

/// A line in the index. Most comparisons need only the key, so they never touch the text.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    key: u64,
    /// The batch, the line's offset in it, and its length with the newline: all ones if longer.
    place: u64,
}

impl Batches {
    /// The bytes to reserve for the index of `lines` lines.
    pub(super) fn index_cost(lines: usize) -> u64 {
        Pages::<Entry>::cost(lines)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lines == 0
    }

    pub(super) fn push(&mut self, text: Pages<u8>, lines: usize) {
        self.texts.push(text);
        self.lines += lines;
        self.index = None;
    }

    /// Sorts the lines, unless that is done, and returns a cursor over them.
    pub(super) fn sorted(&mut self) -> io::Result<Sorted<'_>> {
        let texts = Texts(self.texts.iter().map(|text| &text[..]).collect());
        let index = match &mut self.index {
            Some(index) => index,
            unsorted => {
                let mut index = Pages::new(self.lines)?;
                texts.list(&mut index);
                texts.sort(&mut index, 0, MAX_ROUNDS);
                unsorted.insert(index)
            }
        };
        Ok(Sorted { texts, entries: index.iter(), line: &[] })
    }
}

struct Texts<'a>(Vec<&'a [u8]>);

impl<'a> Texts<'a> {
    /// An entry's line, with its newline.
    #[inline]
    fn line(&self, Entry { place, .. }: &Entry) -> &'a [u8] {
        let text = self.0[(place >> (2 * OFFSET_BITS)) as usize];
        let rest = &text[((place >> OFFSET_BITS) & OFFSET_MASK) as usize..];
        match place & OFFSET_MASK {
            OFFSET_MASK => rest,
            len => &rest[..len as usize],
        }
    }

    /// An entry's line from `depth` on, without its newline.
    #[inline]
    fn tail(&self, entry: &Entry, depth: usize) -> &'a [u8] {
        let line = self.line(entry);
        &line[depth..line.len() - 1]
    }

    fn list(&self, index: &mut [Entry]) {
        let mut entries = index.iter_mut();
        for (batch, text) in (0_u64..).zip(&self.0) {
            let mut start = 0;
            for (end, entry) in memchr_iter(b'\n', text).zip(&mut entries) {
                let len = OFFSET_MASK.min((end + 1 - start) as u64);
                let place = (batch << OFFSET_BITS | start as u64) << OFFSET_BITS | len;
                *entry = Entry { key: key(&text[start..end]), place };
                start = end + 1;
            }
        }
    }

    /// Sorts lines that agree on their first `depth` bytes and whose keys hold the bytes after.
    fn sort(&self, entries: &mut [Entry], depth: usize, rounds_left: u32) {
        entries.sort_unstable_by_key(|entry| entry.key);
        for tied in entries.chunk_by_mut(|a, b| a.key == b.key) {
            let lines_go_on = usize::from(tied[0].key as u8) > KEY_BYTES;
            if tied.len() > 1 && lines_go_on {
                self.break_tie(tied, depth + KEY_BYTES, rounds_left);
            }
        }
    }

    fn break_tie(&self, tied: &mut [Entry], mut depth: usize, rounds_left: u32) {
        if tied.len() <= 4 || rounds_left == 0 {
            return tied.sort_unstable_by_key(|entry| self.tail(entry, depth));
        }
        depth += self.shared_prefix(tied, depth);
        for entry in &mut *tied {
            entry.key = key(self.tail(entry, depth));
        }
        self.sort(tied, depth, rounds_left - 1);
    }

    /// How many bytes after `depth` all lines share. Skipping them saves a round for every seven.
    fn shared_prefix(&self, entries: &[Entry], depth: usize) -> usize {
        let mut shared = self.tail(&entries[0], depth);
        for entry in &entries[1..] {
            let tail = self.tail(entry, depth);
            if !tail.starts_with(shared) {
                shared = &shared[..shared.iter().zip(tail).take_while(|(a, b)| a == b).count()];
            }
            if shared.is_empty() {
                break;
            }
        }
        shared.len()
    }
}

/// A number that orders as the first seven bytes of `bytes` do, shorter before longer.
#[inline]
fn key(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(&first) => u64::from_be_bytes(first) & !0xff | 8,
        None => {
            let packed = bytes.iter().zip(1..).map(|(&byte, n)| u64::from(byte) << (64 - 8 * n));
            packed.sum::<u64>() | bytes.len() as u64
        }
    }
}

/// The lines of some batches, in order.
pub(super) struct Sorted<'a> {
    texts: Texts<'a>,
    entries: std::slice::Iter<'a, Entry>,
    line: &'a [u8],
}

impl Cursor for Sorted<'_> {
    #[inline]
    fn advance(&mut self) -> io::Result<bool> {
        Ok(self.entries.next().map(|entry| self.line = self.texts.line(entry)).is_some())
    }

    #[inline]
    fn line(&self) -> &[u8] {
        self.line
    }
}
