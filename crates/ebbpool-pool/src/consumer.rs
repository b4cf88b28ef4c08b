//! The part of a reservation that other threads can see.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use compact_str::CompactString;
use ebbpool_sync::Mutex;
use smallvec::SmallVec;

use crate::lease::LeaseCell;
use crate::stats::ActivityStats;

/// The words of the fast path lie between fields that rarely change, which keeps other allocations
/// off their cache lines. Aligning them instead makes the allocation four times slower.
#[repr(C)]
pub(crate) struct Consumer {
    pub(crate) name: CompactString,
    pub(crate) stats: ActivityStats,
    pub(crate) lease: LeaseCell,
    /// Its reservation has gone. Only reports depend on it.
    has_ended: AtomicBool,
    padding: [u64; 6],
}

impl Consumer {
    #[inline]
    pub(crate) fn end(&self) {
        self.has_ended.store(true, Relaxed);
    }

    fn is_in_use(&self) -> bool {
        !self.has_ended.load(Relaxed)
    }
}

/// The consumers of one task, oldest first, for reports. Those that have ended are swept out
/// later, which spares each reservation a lock as it is dropped.
#[derive(Default)]
pub(crate) struct Consumers(Mutex<SmallVec<[Arc<Consumer>; 2]>>);

impl Consumers {
    #[inline]
    pub(crate) fn add(&self, name: &str) -> Arc<Consumer> {
        let consumer = Arc::new(Consumer {
            name: CompactString::new(name),
            stats: ActivityStats::default(),
            lease: LeaseCell::new(),
            has_ended: AtomicBool::new(false),
            padding: Default::default(),
        });
        let mut consumers = self.0.lock();
        if consumers.len() == consumers.capacity() {
            consumers.retain(|consumer| consumer.is_in_use());
            // Room for as many again, so that the next sweep is paid for.
            let in_use = consumers.len();
            consumers.reserve(in_use);
        }
        consumers.push(consumer.clone());
        consumer
    }

    pub(crate) fn map<T>(&self, read: impl Fn(&Consumer) -> T) -> Vec<T> {
        let mut consumers = self.0.lock();
        consumers.retain(|consumer| consumer.is_in_use());
        consumers.iter().map(|consumer| read(consumer)).collect()
    }
}
