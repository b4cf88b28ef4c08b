//! Revocable leases: growing and shrinking with no read-modify-write and no shared cache line.
//!
//! A lease grants a task a little more than its reservation uses. The owner then moves within that
//! window by storing its size, and the pool may take the unused credit back at any time:
//!
//! | The owner | The pool, under its lock |
//! | --- | --- |
//! | 1. stores the new size | 1. changes the state from `OPEN` to `CLOSING` |
//! | 2. light fence | 2. heavy fence |
//! | 3. loads the state | 3. loads the size |
//! | 4. is done if it is `OPEN`, else ends the lease | 4. changes `CLOSING` to that size |
//!
//! By the fences, the pool sees every size that the owner went on to rely on. If it also sees one
//! that the owner is about to withdraw, the owner learns so from the state and returns the
//! difference. Whoever replaces `OPEN` or `CLOSING` returns the credit, so that happens once.

mod mark;
mod sparing;
mod window;

use std::sync::atomic::{AtomicU64 as LockedU64, AtomicUsize as LockedUsize};

use ebbpool_sync::atomic::AtomicU64;
use ebbpool_sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use ebbpool_sync::{AsymmetricFence, ThreadId};
pub(crate) use mark::LeaseMark;
pub(crate) use sparing::{Revocation, ThreadFilter, Worker};
pub(crate) use window::{Pattern, Window};

use crate::stats::Peak;

const OPEN: u64 = u64::MAX;
const CLOSING: u64 = u64::MAX - 1;
/// The owner has accounted for the lease, or there has never been one.
const ENDED: u64 = u64::MAX - 2;

/// The first grow goes without a lease: many reservations never have a second.
const GROWS_BEFORE_A_LEASE: u16 = 1;
/// Taking a lease back costs a heavy fence, which this many grows without one amortise.
const GROWS_AFTER_REVOCATION: u16 = 1024;
/// How many grows pass before another try, when there was no room for a lease.
const GROWS_AFTER_REFUSAL: u16 = 16;

/// The words that both sides of a lease see.
#[repr(C)]
pub(crate) struct LeaseCell {
    /// The size of the reservation. Written by the owner alone.
    size: AtomicU64,
    /// `OPEN`, `CLOSING`, `ENDED`, or the bytes that the pool left with the reservation.
    state: AtomicU64,
    /// The largest size that the owner has shrunk from.
    peak: Peak,
    /// What its latest lease was granted, while [`Leases`] lists the cell, and otherwise 0. It is
    /// used only under the pool's lock.
    granted: LockedU64,
    /// The [`Worker`] of that lease. It too is used only under the pool's lock.
    worker: LockedUsize,
}

impl LeaseCell {
    #[inline]
    pub(crate) fn new() -> Self {
        let (size, state) = (AtomicU64::new(0), AtomicU64::new(ENDED));
        let (peak, granted, worker) = Default::default();
        Self { size, state, peak, granted, worker }
    }

    fn worker(&self) -> Worker {
        Some(ThreadId(self.worker.load(Relaxed))).filter(|thread| thread.0 > 0)
    }

    /// Acquire: what the owner freed before shrinking is freed before we hand the bytes on.
    pub(crate) fn size(&self) -> u64 {
        self.size.load(Acquire)
    }

    pub(crate) fn peak(&self) -> u64 {
        self.peak.get().max(self.size())
    }

    /// The pool's steps 3 and 4. Returns the size, unless the owner has got in first.
    pub(crate) fn close(&self) -> Option<u64> {
        let size = self.size();
        self.state.compare_exchange(CLOSING, size, AcqRel, Acquire).ok().map(|_| size)
    }
}

/// The owner's side. The task is charged `size` bytes for it, or `window.high` during a lease.
pub(crate) struct LeaseOwner {
    size: u64,
    window: Window,
    fence: AsymmetricFence,
    /// What it has given back outside a lease since it last grew.
    released: u64,
    grows_until_lease: u16,
    was_revoked: bool,
    /// Whether it has found too little free memory for a lease since it last lost one.
    was_short: bool,
}

impl LeaseOwner {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            size: 0,
            window: Window::CLOSED,
            fence: AsymmetricFence::ORDINARY,
            released: 0,
            grows_until_lease: GROWS_BEFORE_A_LEASE,
            was_revoked: false,
            was_short: false,
        }
    }

    /// Who would work in a lease that opened now. An owner that asks for one again after a
    /// revocation has shown that it is working.
    pub(crate) fn worker(&self) -> Worker {
        self.was_revoked.then(ThreadId::current)
    }

    #[inline]
    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    #[inline]
    pub(crate) fn has_lease(&self) -> bool {
        self.window != Window::CLOSED
    }

    /// Grows within the lease. After `false`, the caller has to [`end`](Self::end) any lease.
    #[inline]
    pub(crate) fn grow(&mut self, cell: &LeaseCell, bytes: u64) -> bool {
        let size = self.size.saturating_add(bytes);
        size <= self.window.high && self.publish(cell, size)
    }

    /// Shrinks within the lease. After `false`, the caller has to [`end`](Self::end) any lease.
    #[inline]
    pub(crate) fn shrink(&mut self, cell: &LeaseCell, bytes: u64) -> bool {
        cell.peak.raise_as_owner(self.size);
        let size = self.size - bytes;
        size >= self.window.low && self.publish(cell, size)
    }

    /// The owner's steps 1 to 3.
    #[inline]
    fn publish(&mut self, cell: &LeaseCell, size: u64) -> bool {
        cell.size.store(size, Release);
        self.fence.light();
        // Relaxed: the fences order it, and any other state is read again by `end`.
        let is_open = cell.state.load(Relaxed) == OPEN;
        if is_open {
            self.size = size;
        }
        is_open
    }

    /// The owner's step 4. Returns the bytes that the task is still charged for the reservation.
    #[inline]
    pub(crate) fn end(&mut self, cell: &LeaseCell) -> u64 {
        let window = std::mem::replace(&mut self.window, Window::CLOSED);
        if window == Window::CLOSED {
            return self.size;
        }
        let state = cell.state.swap(ENDED, AcqRel);
        // A busy owner finds it closing, since the heavy fence takes longer than its next call.
        if state != OPEN {
            self.grows_until_lease = GROWS_AFTER_REVOCATION;
            (self.was_revoked, self.was_short) = (true, false);
        }
        if state == OPEN || state == CLOSING { window.high } else { state }
    }

    /// Records a grow outside any lease.
    #[inline]
    pub(crate) fn add(&mut self, cell: &LeaseCell, bytes: u64) {
        self.size += bytes;
        cell.size.store(self.size, Release);
    }

    /// Records a shrink outside any lease.
    #[inline]
    pub(crate) fn subtract(&mut self, cell: &LeaseCell, bytes: u64) {
        cell.peak.raise_as_owner(self.size);
        self.released = self.released.saturating_add(bytes);
        self.size -= bytes;
        cell.size.store(self.size, Release);
    }

    /// Counts a lock-free grow of `bytes`, and describes the lease to ask for if it is time for one.
    #[inline]
    pub(crate) fn count_grow(&mut self, bytes: u64) -> Option<Pattern> {
        let released = std::mem::take(&mut self.released);
        self.count_down().then_some(Pattern::Grown { bytes, released })
    }

    /// Counts a grow that free memory did not cover.
    pub(crate) fn count_short_grow(&mut self) {
        self.was_short |= self.count_down();
    }

    /// Whether to ask for a lease of what it is about to release, because that was hard to get. A
    /// cache would take it at once, and the next grow would have to evict again.
    #[inline]
    pub(crate) fn keeps_releases(&self) -> bool {
        self.was_short
    }

    /// Returns whether it is time for a lease.
    #[inline]
    fn count_down(&mut self) -> bool {
        let is_time = self.grows_until_lease == 0;
        self.grows_until_lease = self.grows_until_lease.saturating_sub(1);
        is_time
    }

    pub(crate) fn note_refusal(&mut self, pattern: Pattern) {
        self.was_short = matches!(pattern, Pattern::Grown { .. });
        self.grows_until_lease = GROWS_AFTER_REFUSAL;
    }
}

/// The pool's side: a record `R` of each reservation that may have a lease.
///
/// An owner ends its lease without the lock, so it leaves its record behind to be swept out.
pub(crate) struct Leases<R> {
    records: Vec<R>,
    fence: AsymmetricFence,
}

impl<R: AsRef<LeaseCell>> Leases<R> {
    pub(crate) fn new() -> Self {
        Self { records: Vec::new(), fence: AsymmetricFence::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Opens a lease whose credit has been granted. The caller is the owner.
    pub(crate) fn open(
        &mut self,
        (owner, cell): (&mut LeaseOwner, &LeaseCell),
        window: Window,
        record: impl FnOnce() -> R,
    ) {
        if cell.granted.load(Relaxed) == 0 {
            self.sweep_if_full();
            self.records.push(record());
        }
        cell.granted.store(window.high, Relaxed);
        cell.worker.store(owner.worker().map_or(0, |thread| thread.0), Relaxed);
        (owner.window, owner.fence) = (window, self.fence);
        // Relaxed: the lock publishes it to whoever revokes.
        cell.state.store(OPEN, Relaxed);
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = Worker> {
        self.records.iter().map(|record| record.as_ref().worker())
    }

    /// The pool's steps 1 and 2, for the leases that `revocation` covers. Returns those that were
    /// open, with what each was granted, for the caller to [`close`](LeaseCell::close).
    pub(crate) fn revoke(&mut self, revocation: Revocation) -> Vec<(R, u64)> {
        let revoke = |record: R| {
            let LeaseCell { state, granted, .. } = record.as_ref();
            let granted = granted.swap(0, Relaxed);
            state.compare_exchange(OPEN, CLOSING, AcqRel, Acquire).ok().map(|_| (record, granted))
        };
        let is_covered = |record: &mut R| revocation.covers(record.as_ref().worker());
        let closing: Vec<_> = self.records.extract_if(.., is_covered).filter_map(revoke).collect();
        if !closing.is_empty() {
            self.fence.heavy();
        }
        closing
    }

    fn sweep_if_full(&mut self) {
        if self.records.len() == self.records.capacity() {
            let has_ended = |record: &mut R| record.as_ref().state.load(Relaxed) == ENDED;
            for record in self.records.extract_if(.., has_ended) {
                record.as_ref().granted.store(0, Relaxed);
            }
            // Room for as many again, so that the next sweep is paid for.
            self.records.reserve(self.records.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl AsRef<Self> for LeaseCell {
        fn as_ref(&self) -> &Self {
            self
        }
    }

    const WINDOW: Window = Window { low: 0, high: 100 };

    #[test]
    fn an_owner_that_interrupts_a_revocation_returns_the_credit_and_goes_without_a_lease() {
        let (cell, mut owner, mut leases) = (LeaseCell::new(), LeaseOwner::new(), Leases::new());
        leases.open((&mut owner, &cell), WINDOW, || &cell);
        assert!(owner.grow(&cell, 10));
        assert_eq!(leases.revoke(Revocation::All).len(), 1);
        assert!(!owner.grow(&cell, 10));
        assert_eq!((owner.end(&cell), cell.close()), (100, None));
        assert!((0..1000).all(|_| owner.count_grow(10).is_none()));
    }

    #[test]
    fn the_records_of_leases_that_have_ended_do_not_pile_up() {
        let (cells, mut leases) = ([(); 1000].map(|()| LeaseCell::new()), Leases::new());
        for (number, cell) in cells.iter().enumerate() {
            let mut owner = LeaseOwner::new();
            leases.open((&mut owner, cell), WINDOW, || cell);
            if number % 100 > 0 {
                owner.end(cell);
            }
        }
        assert!(leases.records.capacity() <= 64);
        assert_eq!(leases.revoke(Revocation::All).len(), 10);
    }
}
