//! A wrapper for the global allocator, which sees a burst before it is resident.

#![allow(unsafe_code, reason = "`GlobalAlloc` is an unsafe trait")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::{Duration, Instant};

use crate::wake;

/// A thread adds to the total only when its own count has moved by this much.
const BATCH: i64 = 256 << 10;
/// A thread may hold a lock that the monitor needs. So it is only slowed down, to 25 MB/s, and goes
/// on at once if nothing is freed for a while.
const PAUSE_NANOS_PER_BYTE: u64 = 40;
const LONGEST_STALL: Duration = Duration::from_millis(100);
/// After this many polls with no word from the monitor nobody waits. A forked child has none.
const MOST_UNANSWERED: u64 = 50_000;
const PAUSE_POLL: Duration = Duration::from_micros(100);

/// The bytes allocated less the bytes freed, but for each thread's latest batch.
static TOTAL: AtomicI64 = AtomicI64::new(0);
/// The total above which an allocation waits for the monitor.
static CEILING: AtomicI64 = AtomicI64::new(i64::MAX);
/// The sizes of the allocations that are waiting. They are added before `TOTAL` and read after it.
static ANNOUNCED: AtomicU64 = AtomicU64::new(0);
/// The monitor is at work. What is freed meanwhile makes no room until it has measured again, since
/// evicted blocks may leave their pages behind.
static IS_MEASURING: AtomicBool = AtomicBool::new(false);
static FREED_MEANWHILE: AtomicI64 = AtomicI64::new(0);
static UNANSWERED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// This thread's count: what is not in the total yet, and what is.
    static UNSENT: Cell<i64> = const { Cell::new(0) };
    static SENT: Cell<i64> = const { Cell::new(0) };
}

/// Wraps the global allocator, so that a process limit also holds against the fastest bursts.
///
/// An allocation that would take the process close to its limit waits until caches have made room.
/// No thread is slowed to less than 25 MB/s, and no allocation is refused. The counts also tell
/// better which task has allocated. In a process without a limit, it only counts.
///
/// ```
/// # use ebbpool_process::CountingAllocator;
/// #[global_allocator]
/// static ALLOCATOR: CountingAllocator = CountingAllocator::new(std::alloc::System);
/// # fn main() {}
/// ```
#[derive(Debug, Default)]
pub struct CountingAllocator<A = System>(A);

impl<A> CountingAllocator<A> {
    /// Counts what `inner` allocates.
    pub const fn new(inner: A) -> Self {
        Self(inner)
    }
}

// SAFETY: each call goes to the inner allocator unchanged, and `count` neither allocates nor unwinds.
unsafe impl<A: GlobalAlloc> GlobalAlloc for CountingAllocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that the inner allocator asks for.
        counted(layout.size() as i64, || unsafe { self.0.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        counted(layout.size() as i64, || unsafe { self.0.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above, and `block` came from the inner allocator.
        counted(size as i64 - layout.size() as i64, || unsafe {
            self.0.realloc(block, layout, size)
        })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as i64));
        // SAFETY: as above.
        unsafe { self.0.dealloc(block, layout) }
    }
}

#[inline]
fn counted(bytes: i64, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    count(bytes);
    let block = allocate();
    if block.is_null() {
        count(-bytes);
    }
    block
}

#[inline]
fn count(bytes: i64) {
    let unsent = UNSENT.get().wrapping_add(bytes);
    if (-BATCH..BATCH).contains(&unsent) { UNSENT.set(unsent) } else { send(unsent) }
}

#[cold]
fn send(bytes: i64) {
    UNSENT.set(0);
    SENT.set(SENT.get().wrapping_add(bytes));
    let is_over = TOTAL.load(SeqCst).saturating_add(bytes) > CEILING.load(SeqCst);
    if bytes < 0 && IS_MEASURING.load(SeqCst) {
        CEILING.fetch_add(bytes, SeqCst);
        FREED_MEANWHILE.fetch_sub(bytes, SeqCst);
    }
    if bytes < 0 || !is_over || wake::is_shedding() {
        TOTAL.fetch_add(bytes, SeqCst);
        return;
    }
    ANNOUNCED.fetch_add(bytes.unsigned_abs(), SeqCst);
    TOTAL.fetch_add(bytes, SeqCst);
    pause(Duration::from_nanos(bytes.unsigned_abs().saturating_mul(PAUSE_NANOS_PER_BYTE)));
    ANNOUNCED.fetch_sub(bytes.unsigned_abs(), SeqCst);
}

/// Waits for the total to be below the ceiling, for at most `longest`.
fn pause(longest: Duration) {
    let start = Instant::now();
    let (mut least, mut fell) = (i64::MAX, start);
    loop {
        let total = TOTAL.load(SeqCst);
        if total < least {
            (least, fell) = (total, Instant::now());
        }
        if total <= CEILING.load(SeqCst)
            || start.elapsed() > longest
            || fell.elapsed() > LONGEST_STALL
        {
            return;
        }
        if UNANSWERED.fetch_add(1, Relaxed) > MOST_UNANSWERED {
            lift_ceiling();
        }
        wake::wake();
        std::thread::sleep(PAUSE_POLL);
    }
}

/// The bytes that this thread has allocated less those that it has freed; 0 without the wrapper.
pub(crate) fn allocated_by_thread() -> i64 {
    SENT.get().wrapping_add(UNSENT.get())
}

pub(crate) fn announced() -> u64 {
    ANNOUNCED.load(SeqCst).min(ebbpool_pool::MAX_BUDGET)
}

/// Lets the process allocate as many more bytes as `measure` returns.
pub(crate) fn allow(measure: impl FnOnce() -> u64) {
    let before = TOTAL.load(SeqCst);
    IS_MEASURING.store(true, SeqCst);
    let more = measure();
    IS_MEASURING.store(false, SeqCst);
    UNANSWERED.store(0, Relaxed);
    // What has been freed meanwhile is part of `more`, as far as its pages have gone.
    let kept = before.wrapping_sub(FREED_MEANWHILE.swap(0, SeqCst));
    CEILING.store(kept.saturating_add_unsigned(more), SeqCst);
}

pub(crate) fn lift_ceiling() {
    CEILING.store(i64::MAX, Relaxed);
}
