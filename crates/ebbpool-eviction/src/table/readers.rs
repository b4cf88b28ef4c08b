//! The threads that look blocks up, and the grace period that lets a table shrink under them.
//!
//! A look-up reads buckets and slots that it has not pinned. So that they are not freed meanwhile,
//! it does so inside a *read section*, as in RCU. A section lasts a few loads and runs no user code.
//!
//! | Reader | Thread that frees chunks |
//! | --- | --- |
//! | 1. Sets its flag | 1. Detaches the chunks |
//! | 2. Light fence | 2. Heavy fence |
//! | 3. Loads the addresses of chunks | 3. Waits until it has seen each flag clear |
//!
//! Either the reader finds the chunks detached, or it is waited for.

use std::sync::Arc;

use ebbpool_sync::atomic::AtomicBool;
use ebbpool_sync::atomic::Ordering::{Acquire, Relaxed, Release};
use ebbpool_sync::{AsymmetricFence, Mutex, yield_now};

use super::chunks::Guard;
use super::hazards::{Hazards, RecordId};
use crate::hits::HitLog;
use crate::per_thread::PerThread;

/// One thread's part of a table. It is aligned so as to share no cache line with another's.
#[repr(align(64))]
pub(crate) struct Reader {
    is_reading: AtomicBool,
    fence: AsymmetricFence,
    pub(super) record: RecordId,
    pub(crate) log: HitLog,
}

/// A read section. Only the reader's own thread enters one, and they never nest.
pub(super) struct Section<'a>(&'a Reader);

impl Reader {
    #[inline]
    pub(super) fn enter(&self) -> Section<'_> {
        self.is_reading.store(true, Relaxed);
        self.fence.light();
        Section(self)
    }
}

impl Section<'_> {
    #[inline]
    pub(super) fn guard(&self) -> Guard<'_> {
        // SAFETY: `wait_for_sections` waits for this section to end.
        unsafe { Guard::new(self) }
    }
}

impl Drop for Section<'_> {
    #[inline]
    fn drop(&mut self) {
        // Release: pairs with `wait_for_sections`, so that our reads come before the chunk is freed.
        self.0.is_reading.store(false, Release);
    }
}

pub(super) struct Readers {
    by_thread: PerThread<Arc<Reader>>,
    /// A thread that has ended leaves its entry to the next one that starts.
    all: Mutex<Vec<Arc<Reader>>>,
}

impl Readers {
    pub(super) fn new() -> Self {
        Self { by_thread: PerThread::new(), all: Mutex::default() }
    }

    #[inline]
    pub(super) fn current(&self) -> Option<&Arc<Reader>> {
        self.by_thread.get()
    }

    #[cold]
    pub(super) fn register(&self, hazards: &Hazards) -> &Arc<Reader> {
        let reader = Arc::new(Reader {
            is_reading: AtomicBool::new(false),
            fence: AsymmetricFence::default(),
            record: hazards.register(),
            log: HitLog::new(),
        });
        self.all.lock().push(Arc::clone(&reader));
        self.by_thread.set(reader)
    }

    pub(super) fn all(&self) -> Vec<Arc<Reader>> {
        self.all.lock().clone()
    }

    /// Returns once every read section that began before the call has ended.
    pub(super) fn wait_for_sections(&self) {
        let mut others = self.all();
        others.retain(|reader| self.current().is_none_or(|own| !Arc::ptr_eq(own, reader)));
        if !others.is_empty() {
            AsymmetricFence::default().heavy();
        }
        for reader in others {
            while reader.is_reading.load(Acquire) {
                yield_now();
            }
        }
    }
}
