use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use ebbpool::{Cache, Elastic, Lru, MIB, ManagerBuilder, MemoryManager};

/// It has 32 MiB of headroom, and its budget moves in steps of 2 MiB.
pub(crate) const LIMIT: u64 = 256 * MIB;
pub(crate) const TARGET: u64 = 224 * MIB;
pub(crate) const STEP: u64 = 2 * MIB;

/// An allocator that keeps what is freed until it is purged.
#[derive(Clone, Default)]
pub(crate) struct Heap {
    resident: Arc<AtomicU64>,
    free: Arc<AtomicU64>,
}

/// Bytes of a [`Heap`].
pub(crate) struct Allocation(Heap, u64);

impl Heap {
    pub(crate) fn allocate(&self, bytes: u64) -> Allocation {
        self.resident.fetch_add(bytes, SeqCst);
        Allocation(self.clone(), bytes)
    }

    pub(crate) fn resident(&self) -> u64 {
        self.resident.load(SeqCst)
    }

    pub(crate) fn builder(&self) -> ManagerBuilder {
        let (measured, purged) = (self.clone(), self.clone());
        MemoryManager::builder()
            .process_limit(LIMIT)
            .measure_hook(move || measured.resident())
            .purge_hook(move || _ = purged.resident.fetch_sub(purged.free.swap(0, SeqCst), SeqCst))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.0.free.fetch_add(self.1, SeqCst);
    }
}

pub(crate) struct Process {
    pub(crate) heap: Heap,
    pub(crate) manager: MemoryManager,
}

impl Process {
    pub(crate) fn new() -> Self {
        let heap = Heap::default();
        let manager = heap.builder().policy(Elastic::new(0.0).unwrap()).build().unwrap();
        Self { heap, manager }
    }

    pub(crate) fn refresh(&self) {
        self.manager.monitor().unwrap().refresh();
    }

    pub(crate) fn budget(&self) -> u64 {
        self.manager.usage().budget
    }

    /// Allocates without reporting, and lets the monitor see it.
    pub(crate) fn leak(&self, bytes: u64) -> Allocation {
        let allocation = self.heap.allocate(bytes);
        self.refresh();
        allocation
    }

    /// A cache of 200 MiB, or of as much as fits.
    pub(crate) fn full_cache(&self) -> Cache<u64, Allocation> {
        let cache = self.manager.cache(Lru::default());
        for key in 0..200 {
            let load = || Ok::<_, String>(self.heap.allocate(MIB));
            assert!(cache.get_or_load_weighted(key, MIB, load).is_ok());
        }
        self.refresh();
        cache
    }
}

/// Waits for the monitor's own threads to bring something about.
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    while !condition() {
        std::thread::yield_now();
    }
}
