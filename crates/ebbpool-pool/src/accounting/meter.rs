//! The part of a reservation that other threads can see, and both sides' steps on its lease.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use compact_str::CompactString;
use ebbpool_sync::atomic::AtomicU64;
use ebbpool_sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use ebbpool_sync::{AsymmetricFence, Mutex};
use smallvec::SmallVec;

use crate::report::{Peak, Tally};

const OPEN: u64 = u64::MAX;
const CLOSING: u64 = u64::MAX - 1;
/// The owner has accounted for the lease, or there has never been one.
const ENDED: u64 = u64::MAX - 2;

/// The state in which an owner finds the lease that it ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    Open,
    /// The arbiter has begun to take it back, but the credit is still the owner's to return.
    Closing,
    /// The arbiter has returned the credit.
    Closed {
        booked: u64,
    },
}

/// The three words of the fast path lie between fields that rarely change, which keeps other
/// allocations off their cache lines. Aligning them instead makes the allocation four times slower.
#[repr(C)]
pub(crate) struct Meter {
    pub(crate) name: CompactString,
    pub(crate) tally: Tally,
    /// Written by the owner alone.
    size: AtomicU64,
    /// `OPEN`, `CLOSING`, `ENDED`, or the bytes that the arbiter left booked.
    state: AtomicU64,
    /// The largest size that the owner has shrunk from.
    peak: Peak,
    /// Its reservation has gone. Relaxed: only reports depend on it.
    retired: AtomicBool,
    padding: [u64; 7],
}

impl Meter {
    /// Acquire: what the owner freed before shrinking is freed before we hand the bytes on.
    pub(crate) fn size(&self) -> u64 {
        self.size.load(Acquire)
    }

    pub(crate) fn peak(&self) -> u64 {
        self.peak.get().max(self.size())
    }

    #[inline]
    pub(super) fn retire(&self) {
        self.retired.store(true, Relaxed);
    }

    fn is_in_use(&self) -> bool {
        !self.retired.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set_size(&self, size: u64) {
        self.size.store(size, Release);
    }

    #[inline]
    pub(crate) fn note_peak(&self, size: u64) {
        self.peak.raise_as_owner(size);
    }

    /// The owner's steps 1 to 3. Returns whether the lease covers the new size.
    #[inline]
    pub(crate) fn publish(&self, size: u64, fence: AsymmetricFence) -> bool {
        self.set_size(size);
        fence.light();
        // Relaxed: the fences order it, and any other state is read again by `end`.
        self.state.load(Relaxed) == OPEN
    }

    /// The owner's step 4.
    pub(super) fn end(&self) -> Found {
        match self.state.swap(ENDED, AcqRel) {
            OPEN => Found::Open,
            CLOSING => Found::Closing,
            booked => Found::Closed { booked },
        }
    }

    /// Relaxed: the owner is the caller, and the arbiter's lock publishes it to settlers.
    pub(crate) fn open(&self) {
        self.state.store(OPEN, Relaxed);
    }

    /// The arbiter's step 1. Returns whether the lease was open.
    pub(crate) fn start_closing(&self) -> bool {
        self.state.compare_exchange(OPEN, CLOSING, AcqRel, Acquire).is_ok()
    }

    /// The arbiter's steps 3 and 4. Returns the size, unless the owner has got in first.
    pub(crate) fn finish_closing(&self) -> Option<u64> {
        let size = self.size();
        self.state.compare_exchange(CLOSING, size, AcqRel, Acquire).ok().map(|_| size)
    }
}

/// The meters of one task's reservations, oldest first, for reports. Retired ones are swept out
/// later, which spares each reservation a lock as it ends.
#[derive(Default)]
pub(crate) struct Meters(Mutex<SmallVec<[Arc<Meter>; 2]>>);

impl Meters {
    #[inline]
    pub(super) fn add(&self, name: &str) -> Arc<Meter> {
        let meter = Arc::new(Meter {
            name: CompactString::new(name),
            tally: Tally::default(),
            size: AtomicU64::new(0),
            state: AtomicU64::new(ENDED),
            peak: Peak::default(),
            retired: AtomicBool::new(false),
            padding: Default::default(),
        });
        let mut meters = self.0.lock();
        if meters.len() == meters.capacity() {
            meters.retain(|meter| meter.is_in_use());
            // Room for as many again, so that the next sweep is paid for.
            let in_use = meters.len();
            meters.reserve(in_use);
        }
        meters.push(meter.clone());
        meter
    }

    pub(crate) fn map<T>(&self, read: impl Fn(&Meter) -> T) -> Vec<T> {
        let mut meters = self.0.lock();
        meters.retain(|meter| meter.is_in_use());
        meters.iter().map(|meter| read(meter)).collect()
    }
}
