//! The words that every caller shares.

use ebbpool_policy::{Layout, Load};
use ebbpool_sync::CachePadded;
use ebbpool_sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use ebbpool_sync::atomic::{AtomicI64, AtomicU64};

use crate::stats::Usage;

/// The largest budget, a byte short of 1 EiB. It leaves room in one word for a count and flags.
pub const MAX_BUDGET: u64 = (1 << 60) - 1;

/// Which of the two kinds of memory a call is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Execution,
    Storage,
}

/// A flag that sends lock-free callers to the pool's lock, under which it is set and cleared.
#[derive(Clone, Copy)]
pub(crate) enum Alert {
    /// Somebody waits: free bytes may be earmarked, and a release has to wake.
    Waiters = 1,
    /// A lease may be open: whoever lowers a cap has to check that it still holds.
    Leases = 2,
}

/// The conditions on which bytes are taken from `free`.
#[derive(Clone, Copy)]
pub(crate) struct Take {
    /// Whether the caller holds the pool's lock and has allowed for the earmarks. If not, it may
    /// take nothing while anybody waits.
    pub(crate) locked: bool,
    /// The bytes that have to stay free, so that execution keeps to the policy's limit.
    pub(crate) leaving: u64,
}

/// Bits 0 and 1: the [`Alert`]s. Bits 2 to 63: free bytes, negative for a debt. Each side holds
/// at most [`MAX_BUDGET`], so the count cannot overflow.
#[derive(Clone, Copy)]
pub(crate) struct Free(i64);

impl Free {
    const SHIFT: u32 = 2;

    #[inline]
    pub(crate) fn bytes(self) -> i64 {
        self.0 >> Self::SHIFT
    }

    /// The free bytes, or 0 in debt.
    #[inline]
    pub(crate) fn available(self) -> u64 {
        self.bytes().max(0).unsigned_abs()
    }

    #[inline]
    pub(crate) fn has(self, alert: Alert) -> bool {
        self.0 & alert as i64 != 0
    }

    #[inline]
    pub(crate) fn debt(self) -> u64 {
        self.bytes().min(0).unsigned_abs()
    }
}

/// `free` alone keeps the pool within its budget: bytes are granted only by a compare-and-swap
/// that leaves it at 0 or above. Execution has no counter; it is what remains.
///
/// `free` is also where threads synchronize. Every change to it is an `AcqRel` read-modify-write, so of
/// two threads that each write something and then update `free`, the later one sees what the
/// earlier wrote. The other words are `Relaxed` and rely on that.
pub(crate) struct Ledger {
    counts: CachePadded<Counts>,
    /// The layout, which only a resize changes. A lock-free reader may see a mix of old and new,
    /// which can skew a cap but not `free`.
    regions: CachePadded<[AtomicU64; 4]>,
    shared: bool,
}

#[derive(Default)]
struct Counts {
    free: AtomicI64,
    /// The free bytes of the storage region of a split layout, with no alerts.
    free_storage: AtomicI64,
    storage: AtomicU64,
    /// The storage that evictions which must respect the protected region are about to take.
    evicting: AtomicU64,
    unroll: AtomicU64,
    /// The total weight of the active tasks. A task with an open lease counts as active.
    weight: AtomicU64,
}

impl Ledger {
    pub(crate) fn new(layout: Layout) -> Self {
        let ledger =
            Self { counts: Default::default(), regions: Default::default(), shared: layout.shared };
        ledger.resize(layout);
        ledger
    }

    #[inline]
    pub(crate) fn layout(&self) -> Layout {
        let [execution, storage, protected, unroll] = &*self.regions;
        Layout {
            shared: self.shared,
            execution: execution.load(Relaxed),
            storage: storage.load(Relaxed),
            protected: protected.load(Relaxed),
            unroll: unroll.load(Relaxed),
        }
    }

    /// Moves to `new`, in debt if need be. One caller at a time.
    pub(crate) fn resize(&self, new: Layout) {
        let old = self.layout();
        let sizes = [new.execution, new.storage, new.protected, new.unroll];
        self.regions.iter().zip(sizes).for_each(|(word, bytes)| word.store(bytes, Relaxed));
        self.add(Side::Execution, new.execution as i64 - old.execution as i64);
        if !self.shared {
            self.add(Side::Storage, new.storage as i64 - old.storage as i64);
        }
    }

    #[inline]
    pub(crate) fn free(&self, side: Side) -> Free {
        Free(self.word(side).load(Acquire))
    }

    /// Takes `bytes`, at least one, if they are free.
    #[inline]
    pub(crate) fn take(&self, side: Side, bytes: u64, take: Take) -> bool {
        let update = self.word(side).fetch_update(AcqRel, Acquire, |word| {
            let free = Free(word);
            let in_turn = take.locked || !free.has(Alert::Waiters);
            let covered = free.available() >= bytes.saturating_add(take.leaving);
            (in_turn && covered).then(|| word - ((bytes as i64) << Free::SHIFT))
        });
        update.is_ok()
    }

    /// Takes `bytes` whether or not they are free.
    pub(crate) fn overdraw(&self, bytes: u64) {
        self.add(Side::Execution, -(bytes as i64));
    }

    /// Gives `bytes` back, and returns the alerts that the caller has to act on.
    #[inline]
    pub(crate) fn give(&self, side: Side, bytes: u64) -> Free {
        self.add(side, bytes as i64)
    }

    /// Publishes the caller's earlier writes to whoever updates `free` next, and shows the caller
    /// those of whoever did before.
    #[inline]
    pub(crate) fn synchronize(&self) -> Free {
        self.add(Side::Execution, 0)
    }

    pub(crate) fn raise(&self, alert: Alert) {
        self.counts.free.fetch_or(alert as i64, AcqRel);
    }

    pub(crate) fn lower(&self, alert: Alert) {
        if self.free(Side::Execution).has(alert) {
            self.counts.free.fetch_and(!(alert as i64), AcqRel);
        }
    }

    #[inline]
    pub(crate) fn storage(&self) -> u64 {
        self.counts.storage.load(Relaxed)
    }

    /// Counts bytes that have been taken from `free` as storage, and returns the new total.
    #[inline]
    pub(crate) fn add_storage(&self, bytes: u64) -> u64 {
        self.counts.storage.fetch_add(bytes, Relaxed) + bytes
    }

    /// Stops counting bytes as storage. The caller frees them, or grants them to a task.
    #[inline]
    pub(crate) fn remove_storage(&self, bytes: u64) {
        self.counts.storage.fetch_sub(bytes, Relaxed);
    }

    pub(crate) fn evicting(&self) -> u64 {
        self.counts.evicting.load(Relaxed)
    }

    /// Claims storage for one eviction, and returns how much no other had claimed.
    pub(crate) fn start_evicting(&self, bytes: u64) -> u64 {
        // Acquire: an eviction that no longer counts here has been taken off storage.
        let others = self.counts.evicting.fetch_add(bytes, AcqRel);
        self.storage().saturating_sub(others)
    }

    pub(crate) fn finish_evicting(&self, bytes: u64) {
        self.counts.evicting.fetch_sub(bytes, Release);
    }

    pub(crate) fn unroll(&self) -> u64 {
        self.counts.unroll.load(Relaxed)
    }

    pub(crate) fn add_unroll(&self, bytes: u64) {
        self.counts.unroll.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn remove_unroll(&self, bytes: u64) {
        self.counts.unroll.fetch_sub(bytes, Relaxed);
    }

    /// Adds a task's weight to the total, or takes it off.
    #[inline]
    pub(crate) fn count_weight(&self, weight: u64, active: bool) {
        self.counts.weight.fetch_add(if active { weight } else { weight.wrapping_neg() }, AcqRel);
    }

    /// The figures for a policy, and the word that they were derived from.
    #[inline]
    pub(crate) fn load(&self) -> (Load, Free) {
        let free = self.free(Side::Execution);
        let layout = self.layout();
        let used = layout.execution.saturating_add_signed(-free.bytes());
        let storage = self.counts.storage.load(Relaxed);
        let (execution, storage) = if self.shared {
            (used.saturating_sub(storage), storage.min(used))
        } else {
            (used, storage)
        };
        (Load { layout, execution, storage, weight: self.counts.weight.load(Acquire) }, free)
    }

    pub(crate) fn usage(&self) -> Usage {
        let (Load { layout, execution, mut storage, .. }, free) = self.load();
        let mut regions = [free, Free(0)];
        if !self.shared {
            regions[1] = self.free(Side::Storage);
            storage = layout.storage.saturating_add_signed(-regions[1].bytes());
        }
        Usage {
            budget: layout.budget(),
            execution,
            storage,
            unroll: self.unroll().min(storage),
            free: regions.map(Free::available).iter().sum(),
            debt: regions.map(Free::debt).iter().sum(),
        }
    }

    #[inline]
    fn word(&self, side: Side) -> &AtomicI64 {
        let own_region = side == Side::Storage && !self.shared;
        if own_region { &self.counts.free_storage } else { &self.counts.free }
    }

    #[inline]
    fn add(&self, side: Side, bytes: i64) -> Free {
        Free(self.word(side).fetch_add(bytes << Free::SHIFT, AcqRel))
    }
}
