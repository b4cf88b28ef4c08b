//! Keeps threads that insert as fast as they can from slowing each other down.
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

#[inline]
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    if !IS_MODEL {
        if let Some(guard) = mutex.try_lock() {
            return guard;
        }
        collide();
    }
    mutex.lock()
}

#[cold]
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
