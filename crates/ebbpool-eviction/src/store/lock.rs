//! The cache's lock.
//!
//! A call that works through many blocks releases the lock after each batch. It would usually take
//! it again before a sleeping thread had woken, so it first passes a turnstile, which a thread
//! holds while it waits for the lock.
//!
//! An insert writes a dozen cache lines. When two threads take the lock by turns, each has to fetch
//! them all from the other's core, and together they do less than one would alone. So a thread that
//! keeps finding the lock taken stands aside for a moment, and the other has a run with warm lines.
//! A thread that does other work between its inserts never gets that far.

use std::cell::Cell;
use std::time::{Duration, Instant};

use ebbpool_sync::{IS_MODEL, Mutex, MutexGuard};

/// Collisions this close together make a streak.
const CLOSE: Duration = Duration::from_micros(40);
/// More than one insert can have.
const LONG_STREAK: u32 = 4;
/// Long enough for the other thread to gain from having fetched the lines.
const PAUSE: Duration = Duration::from_micros(100);

thread_local! {
    /// When this thread's last collision ended, and the length of its streak.
    static LAST: Cell<Option<(Instant, u32)>> = const { Cell::new(None) };
}

pub(crate) struct Lock<T> {
    inner: Mutex<T>,
    turnstile: Mutex<()>,
}

/// What a thread does about others who want the lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    /// It takes the lock as soon as it can.
    Plain,
    /// It is inserting, and stands aside after a streak of collisions.
    BackingOff,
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
        guard.unwrap_or_else(|| self.wait(manner))
    }

    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.inner.try_lock()
    }

    #[cold]
    fn wait(&self, manner: Manner) -> MutexGuard<'_, T> {
        if manner == Manner::BackingOff {
            collide();
        }
        let _turn = self.turnstile.lock();
        self.inner.lock()
    }
}

fn collide() {
    let start = Instant::now();
    let recent = LAST.get().filter(|&(ended, _)| start - ended < CLOSE);
    let streak = recent.map_or(1, |(_, streak)| LONG_STREAK.min(streak + 1));
    let end = if streak == LONG_STREAK { start + PAUSE } else { start };
    while Instant::now() < end {
        std::hint::spin_loop();
    }
    LAST.set(Some((end, streak)));
}
