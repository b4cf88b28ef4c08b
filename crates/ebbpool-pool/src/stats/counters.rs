use std::ops::AddAssign;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// What has happened to a reservation, a task or a whole pool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Activity {
    /// Requests that slept. They count once they end.
    pub waits: u64,
    /// How long those took in all.
    pub waited: Duration,
    /// Times that it was made to spill.
    pub spills: u64,
    /// The bytes of memory that those spills freed, whatever they wrote.
    pub spilled: u64,
    /// Requests for execution memory that failed.
    pub refusals: u64,
}

/// What has been evicted from a cache or a whole pool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Evictions {
    /// How many blocks.
    pub blocks: u64,
    /// Their total size.
    pub bytes: u64,
}

impl AddAssign for Evictions {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.blocks = self.blocks.wrapping_add(other.blocks);
        self.bytes = self.bytes.wrapping_add(other.bytes);
    }
}

/// The highest of the values seen.
#[derive(Default)]
pub(crate) struct Peak(AtomicU64);

impl Peak {
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Writes only when there is a new peak, so that the cache line stays shared.
    #[inline]
    pub(crate) fn raise(&self, value: u64) {
        if value > self.0.load(Relaxed) {
            self.0.fetch_max(value, Relaxed);
        }
    }

    /// [`raise`](Self::raise) for a peak with one writer.
    #[inline]
    pub(crate) fn raise_as_owner(&self, value: u64) {
        if value > self.0.load(Relaxed) {
            self.0.store(value, Relaxed);
        }
    }
}

#[derive(Default)]
pub(crate) struct EvictionStats {
    blocks: AtomicU64,
    bytes: AtomicU64,
}

impl EvictionStats {
    #[inline]
    pub(crate) fn get(&self) -> Evictions {
        Evictions { blocks: self.blocks.load(Relaxed), bytes: self.bytes.load(Relaxed) }
    }

    pub(crate) fn add(&self, evictions: Evictions) {
        self.blocks.fetch_add(evictions.blocks, Relaxed);
        self.bytes.fetch_add(evictions.bytes, Relaxed);
    }

    /// [`add`](Self::add), for counters with one writer at a time.
    #[inline]
    pub(crate) fn add_as_owner(&self, evictions: Evictions) {
        let mut total = self.get();
        total += evictions;
        self.blocks.store(total.blocks, Relaxed);
        self.bytes.store(total.bytes, Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct ActivityStats {
    waits: AtomicU64,
    waited_micros: AtomicU64,
    spills: AtomicU64,
    spilled: AtomicU64,
    refusals: AtomicU64,
}

impl ActivityStats {
    pub(crate) fn get(&self) -> Activity {
        Activity {
            waits: self.waits.load(Relaxed),
            waited: Duration::from_micros(self.waited_micros.load(Relaxed)),
            spills: self.spills.load(Relaxed),
            spilled: self.spilled.load(Relaxed),
            refusals: self.refusals.load(Relaxed),
        }
    }

    pub(crate) fn count_wait(&self, time: Duration) {
        self.waits.fetch_add(1, Relaxed);
        self.waited_micros.fetch_add(time.as_micros() as u64, Relaxed);
    }

    pub(crate) fn count_spill(&self, bytes: u64) {
        self.spills.fetch_add(1, Relaxed);
        self.spilled.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn count_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
    }
}
