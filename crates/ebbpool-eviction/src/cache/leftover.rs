//! Handing back the items of a block that could not be stored.

use std::fmt;
use std::iter::Fuse;

use crate::weigh::total_bytes;
use crate::{CacheError, UnrollReservation, Weigh};

/// A list of items may have one uncharged place for every so many that are filled.
pub(super) const SLACK: usize = 32;

/// Every item of a block that did not fit, in order: those that were read, then the source's rest.
///
/// An item that was read stays charged until it is taken, so whoever takes it can reserve its
/// bytes in turn.
pub struct Leftover<K, T, I: Iterator> {
    /// In reverse order, because only the end of an allocation can be given back.
    read: Vec<T>,
    reservation: UnrollReservation<K, Vec<T>>,
    weigh: fn(&T) -> u64,
    /// Turns an item back into what the source yields.
    wrap: fn(T) -> I::Item,
    rest: Fuse<I>,
    pub(super) error: CacheError,
}

impl<K, T: Weigh, I: Iterator> Leftover<K, T, I> {
    pub(super) fn new(
        mut read: Vec<T>,
        mut reservation: UnrollReservation<K, Vec<T>>,
        wrap: fn(T) -> I::Item,
        rest: Fuse<I>,
        error: CacheError,
    ) -> Self {
        read.reverse();
        read.shrink_to_fit();
        reservation.charge.shrink_to(total_bytes(read.as_slice()));
        Self { read, reservation, weigh: total_bytes, wrap, rest, error }
    }
}

impl<K, T, I: Iterator> Iterator for Leftover<K, T, I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        let Some(item) = self.read.pop() else { return self.rest.next() };
        let left = self.read.len();
        if self.read.capacity() - left > left / SLACK {
            self.read.shrink_to_fit();
        }
        let charge = &mut self.reservation.charge;
        let freed = if left == 0 { u64::MAX } else { (self.weigh)(&item) };
        charge.shrink_to(charge.bytes().saturating_sub(freed));
        Some((self.wrap)(item))
    }
}

impl<K, T, I: Iterator> fmt::Debug for Leftover<K, T, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leftover")
            .field("read", &self.read.len())
            .field("error", &self.error)
            .finish_non_exhaustive()
    }
}
