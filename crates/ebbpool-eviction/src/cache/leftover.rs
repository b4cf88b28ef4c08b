//! Handing back the items of a block that could not be stored.

use std::collections::VecDeque;
use std::fmt;
use std::iter::Fuse;

use crate::tier::Part;
use crate::weigh::total_bytes;
use crate::{Cache, CacheError, Key, UnrollReservation, Weigh};

/// A list of items may have one uncharged place for every so many that are filled.
pub(super) const SLACK: usize = 32;
/// How often a part is read before its items count as lost.
const READ_ATTEMPTS: usize = 3;

/// Items that free their memory as they are taken.
pub(super) struct Backlog<T> {
    /// In reverse order, because only the end of an allocation can be given back.
    items: Vec<T>,
    bytes: u64,
    weigh: fn(&T) -> u64,
}

impl<T: Weigh> Backlog<T> {
    pub(super) fn new(mut items: Vec<T>) -> Self {
        items.reverse();
        items.shrink_to_fit();
        Self { bytes: total_bytes(items.as_slice()), items, weigh: total_bytes }
    }

    /// Puts back the items that were taken last.
    pub(super) fn put_back(&mut self, items: Vec<T>) {
        self.bytes = self.bytes.saturating_add(total_bytes(items.as_slice()));
        self.items.reserve_exact(items.len());
        self.items.extend(items.into_iter().rev());
    }
}

impl<T> Backlog<T> {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let item = self.items.pop()?;
        let left = self.items.len();
        if self.items.capacity() - left > left / SLACK {
            self.items.shrink_to_fit();
        }
        self.bytes = if left == 0 { 0 } else { self.bytes.saturating_sub((self.weigh)(&item)) };
        Some(item)
    }
}

/// Every item of a block that was not stored, in order: those that were read, then the source's rest.
///
/// An item that was read stays charged until it is taken, so whoever takes it can reserve its
/// bytes in turn. Items that had been streamed to disk are read back a part at a time, and the disk
/// does not evict them.
///
/// # Panics
///
/// [`next`](Iterator::next) panics rather than skip items that the disk has lost since `unroll`
/// checked them. [`try_next`](Self::try_next) returns an error instead.
pub struct Leftover<K, T, I: Iterator> {
    /// The first items: the part that has been read back, and then those still on disk.
    read_back: Backlog<T>,
    written: VecDeque<Part>,
    largest_part: u64,
    /// The items that follow those.
    unwritten: Backlog<T>,
    reservation: UnrollReservation<K, Vec<T>>,
    read: ReadPart<K, T>,
    /// Turns an item back into what the source yields.
    wrap: fn(T) -> I::Item,
    rest: Fuse<I>,
    error: CacheError,
}

/// [`read_part`], kept as a pointer so that iterating needs no bounds.
type ReadPart<K, T> = fn(&Cache<K, Vec<T>>, &Part) -> Result<Backlog<T>, CacheError>;

fn read_part<K: Key, T: Weigh + Send + Sync + 'static>(
    cache: &Cache<K, Vec<T>>,
    part: &Part,
) -> Result<Backlog<T>, CacheError> {
    let read = || cache.store.tier()?.read_part(part);
    (1..READ_ATTEMPTS).fold(read(), |outcome, _| outcome.or_else(|_| read())).map(Backlog::new)
}

impl<K: Key, T: Weigh + Send + Sync + 'static, I: Iterator> Leftover<K, T, I> {
    /// The items of `written`, `unwritten` and `rest`. Fails if a part cannot be read back.
    pub(super) fn new(
        (written, unwritten, rest): (Vec<Part>, Backlog<T>, Fuse<I>),
        reservation: UnrollReservation<K, Vec<T>>,
        wrap: fn(T) -> I::Item,
        error: CacheError,
    ) -> Result<Self, CacheError> {
        written.iter().try_for_each(|part| read_part(&reservation.cache, part).map(drop))?;
        let mut leftover = Self {
            read_back: Backlog::new(Vec::new()),
            largest_part: written.iter().map(|part| part.weight).max().unwrap_or(0),
            written: written.into(),
            unwritten,
            reservation,
            read: read_part,
            wrap,
            rest,
            error,
        };
        leftover.release_surplus();
        Ok(leftover)
    }
}

impl<K, T, I: Iterator> Leftover<K, T, I> {
    /// Why the block was not stored.
    pub fn error(&self) -> &CacheError {
        &self.error
    }

    /// As [`next`](Iterator::next), but it does not panic.
    ///
    /// # Errors
    ///
    /// If the next items are on disk and cannot be read. Nothing is skipped: the next call tries
    /// them again.
    pub fn try_next(&mut self) -> Result<Option<I::Item>, CacheError> {
        while self.read_back.items.is_empty()
            && let Some(part) = self.written.front()
        {
            self.read_back = (self.read)(&self.reservation.cache, part)?;
            self.written.pop_front();
        }
        let (unwritten, charged) = (self.unwritten.bytes, self.reservation.charge.bytes());
        let Some(item) = self.read_back.pop().or_else(|| self.unwritten.pop()) else {
            return Ok(self.rest.next());
        };
        // An item frees its bytes even if the last one that was read never had room.
        self.reservation.charge.shrink_to(charged.saturating_sub(unwritten - self.unwritten.bytes));
        self.release_surplus();
        Ok(Some((self.wrap)(item)))
    }

    /// Keeps room for the items in memory, and for the next part while there is one.
    fn release_surplus(&mut self) {
        let part = if self.written.is_empty() { self.read_back.bytes } else { self.largest_part };
        self.reservation.charge.shrink_to(self.unwritten.bytes.saturating_add(part));
    }
}

impl<K, T, I: Iterator> Iterator for Leftover<K, T, I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        self.try_next().unwrap_or_else(|error| panic!("a block's items were lost on disk: {error}"))
    }
}

impl<K, T, I: Iterator> fmt::Debug for Leftover<K, T, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leftover")
            .field("in_memory", &(self.read_back.items.len() + self.unwritten.items.len()))
            .field("parts_on_disk", &self.written.len())
            .field("error", &self.error)
            .finish_non_exhaustive()
    }
}
