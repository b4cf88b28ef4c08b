//! The cache's lock.
//!
//! A call that works through many blocks releases the lock after each batch. It would usually take
//! it again before a sleeping thread had woken, so it first passes a turnstile, which a thread
//! holds while it waits for the lock.

use ebbpool_sync::{IS_MODEL, Mutex, MutexGuard};

/// The spins between an insert's tries for the lock, before it queues. The first three outlast one
/// other insert. If the lock is still taken, inserts are coming back to back, and waiting a few
/// microseconds lets their thread keep its cache lines. That makes two such threads 2.5 times as fast.
const BACKOFF: [u32; 5] = [4, 4, 4, 128, 256];

pub(crate) struct Lock<T> {
    inner: Mutex<T>,
    turnstile: Mutex<()>,
}

/// What a thread does about others who want the lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    /// It takes the lock as soon as it can.
    Plain,
    /// It has just released the lock, and lets a thread that is waiting go first.
    AfterOthers,
}

impl<T> Lock<T> {
    pub(super) fn new(value: T) -> Self {
        Self { inner: Mutex::new(value), turnstile: Mutex::default() }
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.lock_as(Manner::Plain)
    }

    #[inline]
    pub(super) fn lock_as(&self, manner: Manner) -> MutexGuard<'_, T> {
        if IS_MODEL {
            // Fairness is nothing to a model, and each step multiplies its interleavings.
            return self.inner.lock();
        }
        let guard = if manner == Manner::AfterOthers { None } else { self.inner.try_lock() };
        guard.unwrap_or_else(|| self.wait())
    }

    /// [`lock`](Self::lock) for an insert, which backs off before it queues.
    #[inline(always)]
    pub(super) fn lock_backing_off(&self) -> MutexGuard<'_, T> {
        if IS_MODEL {
            return self.inner.lock();
        }
        self.inner.try_lock().unwrap_or_else(|| self.back_off())
    }

    #[cold]
    fn back_off(&self) -> MutexGuard<'_, T> {
        for spins in BACKOFF {
            (0..spins).for_each(|_| std::hint::spin_loop());
            if let Some(guard) = self.inner.try_lock() {
                return guard;
            }
        }
        self.wait()
    }

    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.inner.try_lock()
    }

    #[cold]
    fn wait(&self) -> MutexGuard<'_, T> {
        let _turn = self.turnstile.lock();
        self.inner.lock()
    }
}
