//! Waking the thread that polls. An allocator calls this, so it neither allocates nor blocks.

use std::cell::Cell;
use std::sync::Mutex;
use std::thread::{self, Thread};

static POLLER: Mutex<Option<Thread>> = Mutex::new(None);

thread_local! {
    static IS_SHEDDING: Cell<bool> = const { Cell::new(false) };
}

/// Makes this thread the one to wake.
pub(crate) fn listen() {
    if let Ok(mut poller) = POLLER.lock() {
        *poller = Some(thread::current());
    }
}

/// If the lock is busy, another thread is doing the same.
pub(crate) fn wake() {
    if let Ok(poller) = POLLER.try_lock() {
        poller.iter().for_each(Thread::unpark);
    }
}

/// Whether this thread is one that others wait for, and so must not wait for the monitor itself.
pub(crate) fn is_shedding() -> bool {
    IS_SHEDDING.get()
}

/// Runs `work` as such a thread. A panic in a user's hook or destructor goes no further.
pub(crate) fn shed<T>(work: impl FnOnce() -> T) -> Option<T> {
    let outer = IS_SHEDDING.replace(true);
    let result = ebbpool_sync::contain(work);
    IS_SHEDDING.set(outer);
    result
}
