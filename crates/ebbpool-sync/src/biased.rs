//! A mutex that costs no read-modify-write while one thread alone uses it.
//!
//! A thread that has taken the lock many times in a row is given the *bias*. It then enters with
//! plain stores, and any other thread pays for taking the bias away:
//!
//! | The thread with the bias | Another, with the mutex |
//! | --- | --- |
//! | 1. Announces the lock in its own record | 1. Clears the bias |
//! | 2. Light fence | 2. Heavy fence |
//! | 3. Checks that it still has the bias | 3. Waits until the record does not name the lock |
//!
//! The `adapter` benchmark measures it, beside a pool that does nothing.

#![expect(unsafe_code, reason = "the thread with the bias holds no mutex")]

use std::cell::UnsafeCell;
use std::fmt;
use std::sync::Arc;

use crate::atomic::AtomicUsize;
use crate::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::{
    AsymmetricFence, CachePadded, IS_MODEL, Mutex, MutexGuard, RaceCheck, ThreadId, yield_now,
};

/// Taking the bias away costs a heavy fence, which this many calls amortise.
const CALLS_BEFORE_BIAS: u32 = if IS_MODEL { 1 } else { 1024 };

struct Record {
    /// The address of the lock that the thread has entered by its bias, or 0. Only it writes this.
    inside: AtomicUsize,
    fence: AsymmetricFence,
}

crate::thread_local! {
    static RECORD: Arc<CachePadded<Record>> =
        Arc::new(Record { inside: AtomicUsize::new(0), fence: AsymmetricFence::default() }.into());
}

/// Mutual exclusion for a value that one thread at a time uses for a long run of brief calls.
#[derive(Default)]
pub struct BiasedLock<T> {
    /// The address of the record in [`History::biased`], or 0. Written under the mutex.
    bias: AtomicUsize,
    history: Mutex<History>,
    check: RaceCheck,
    value: UnsafeCell<T>,
}

#[derive(Default)]
struct History {
    biased: Option<Arc<CachePadded<Record>>>,
    /// Who took the mutex last, and how many times in a row.
    last: Option<(ThreadId, u32)>,
}

// SAFETY: `with` lends the value to one thread at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// Leaves the lock, also after a panic.
struct Inside<'a>(&'a Record);

impl Drop for Inside<'_> {
    #[inline]
    fn drop(&mut self) {
        // Release: pairs with `wait_for`, which hands the value on.
        self.0.inside.store(0, Release);
    }
}

impl<T> BiasedLock<T> {
    /// Lends the value to `call`. As with any mutex, `call` must not use this lock again.
    #[inline(always)]
    pub fn with<R>(&self, call: impl FnOnce(&mut T) -> R) -> R {
        let record = RECORD.try_with(Arc::as_ptr);
        // SAFETY: a thread's record lives until its destructor runs, which is not during this call.
        let record = record.ok().map(|record| unsafe { &*record });
        let inside = record.and_then(|record| self.enter(record));
        let history = inside.is_none().then(|| self.lock_unbiased());
        self.check.write();
        // SAFETY: either we have the bias, and whoever takes it away waits until we have left, or we
        // have the mutex and nobody has the bias.
        let result = call(unsafe { &mut *self.value.get() });
        if let Some(history) = history {
            self.count_call(history);
        }
        result
    }

    #[inline]
    fn enter<'a>(&self, record: &'a CachePadded<Record>) -> Option<Inside<'a>> {
        // It may be inside another lock, and has room to announce only one.
        if record.inside.load(Relaxed) != 0 {
            return None;
        }
        // Release: whoever waits for us to leave another lock may see this store instead.
        record.inside.store(address(self), Release);
        let inside = Inside(record);
        record.fence.light();
        // Relaxed: only this thread gives itself the bias, and it did so under the mutex.
        (self.bias.load(Relaxed) == address(record)).then_some(inside)
    }

    #[cold]
    fn lock_unbiased(&self) -> MutexGuard<'_, History> {
        let mut history = self.history.lock();
        if let Some(record) = history.biased.take() {
            self.bias.store(0, Relaxed);
            self.wait_for(&record);
        }
        history
    }

    /// Gives this thread the bias, if it is time for that.
    #[cold]
    fn count_call(&self, mut history: MutexGuard<'_, History>) {
        let thread = ThreadId::current();
        let calls = history.last.filter(|last| last.0 == thread).map_or(0, |last| last.1) + 1;
        history.last = Some((thread, calls % CALLS_BEFORE_BIAS));
        if calls == CALLS_BEFORE_BIAS {
            history.biased = RECORD.try_with(Arc::clone).ok();
            self.bias.store(history.biased.as_deref().map_or(0, address), Relaxed);
        }
    }

    fn wait_for(&self, record: &Record) {
        { record.fence }.heavy();
        while record.inside.load(Acquire) == address(self) {
            yield_now();
        }
    }
}

impl<T> fmt::Debug for BiasedLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BiasedLock").finish_non_exhaustive()
    }
}

#[inline]
fn address<T>(value: &T) -> usize {
    std::ptr::from_ref(value).addr()
}

#[cfg(all(test, not(ebbpool_loom)))]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_as_the_bias_moves_between_threads_and_locks_nest() {
        const CALLS: u64 = 200_000;
        let [outer, inner]: [BiasedLock<u64>; 2] = Default::default();
        let add = |count: &mut u64| *count = std::hint::black_box(*count) + 1;
        std::thread::scope(|scope| {
            scope.spawn(|| (0..CALLS).for_each(|_| inner.with(add)));
            scope.spawn(|| (0..CALLS).for_each(|_| outer.with(add)));
            (0..CALLS).for_each(|_| outer.with(|count| (add(count), inner.with(add)).0));
        });
        assert_eq!([outer, inner].map(|lock| lock.with(|count| *count)), [2 * CALLS; 2]);
    }
}
