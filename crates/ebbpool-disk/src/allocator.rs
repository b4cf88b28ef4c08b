//! Whether a write gets room, and which cached blocks leave for it. Bookkeeping only.
//!
//! Two things limit a disk. The quota binds every write. The device's room binds cached blocks:
//! other writes evict to stay within it, but go on if that is not enough.
//!
//! The parts of an unfinished block cannot be evicted, and must not refuse an operator's write. So
//! that write may pass the quota by their size, which makes the block's next write fail.

use std::sync::{Arc, Weak};

use ebbpool_sync::{Round, Signal};

use crate::queue::{Entry, EvictionListener, Queue};
use crate::segment::{Extents, Segment};
use crate::space::{Space, Surplus};

/// The most blocks that are evicted before the lock is released.
const EVICTION_BATCH: usize = 128;
/// How many bytes are written between two measurements of the device.
const MEASURE_EVERY: u64 = 4 << 20;
/// How many times its own size a write evicts, at most, to restore the margin. When another
/// process fills the device, the cost of making way is thus spread over many writes.
const CATCH_UP: u64 = 8;
/// How often a cached block's write is tried on a file system that says it is full.
const CACHE_ATTEMPTS: u32 = 3;

/// Who is writing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    /// An operator. It evicts any cached block, and waits for those that are being written.
    Work,
    /// A cache. It evicts only unpinned blocks, leaves the margin and never waits.
    Cache,
}

/// One write's progress towards its room.
#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) bytes: u64,
    pub(crate) priority: Priority,
    /// The footprint at which the file system last refused this write.
    limit: u64,
    /// What it may still evict for the device's sake.
    catch_up: u64,
    attempts: u32,
    may_measure: bool,
    has_earmark: bool,
    /// Whether cached blocks took space during this attempt.
    met_cache: bool,
    /// The caches that it has asked for expired blocks.
    pub(crate) expiry_round: Round,
}

impl Request {
    pub(crate) fn new(bytes: u64, priority: Priority) -> Self {
        Self {
            bytes,
            priority,
            limit: u64::MAX,
            catch_up: bytes.saturating_mul(CATCH_UP),
            attempts: 1,
            may_measure: true,
            has_earmark: false,
            met_cache: false,
            expiry_round: Round::default(),
        }
    }
}

/// What a writer does next, with the lock released.
pub(crate) enum Step {
    /// Writes, and ends with [`Allocator::commit`] or [`Allocator::abandon`].
    Write(Extents),
    /// Asks again. A batch has been evicted, and more must follow.
    Repeat,
    /// Has a cache remove its expired blocks, and asks again.
    Expire(Weak<dyn EvictionListener>),
    /// Measures the device, tells [`Allocator::set_headroom`], and asks again.
    Measure,
    /// Sleeps until a cached block has been written, and asks again.
    Wait(Arc<Signal>),
    OverQuota {
        used: u64,
    },
    DeviceFull,
}

/// A block whose owner has yet to hear that it was evicted.
pub(crate) struct Eviction {
    pub(crate) listener: Weak<dyn EvictionListener>,
    pub(crate) tag: u32,
}

/// All that a disk's lock guards.
#[derive(Debug)]
pub(crate) struct Allocator {
    pub(crate) space: Space,
    pub(crate) queue: Queue,
    quota: u64,
    /// The footprint that leaves the device its margin, as last measured.
    limit: u64,
    /// The bytes asked for since then.
    unmeasured: u64,
    /// The bytes that operators are making room for. Caches may not take them.
    earmarked: u64,
    /// The bytes that caches are writing, which cannot be evicted until that ends.
    caching: u64,
    /// The bytes in the parts of unfinished blocks.
    pub(crate) part_bytes: u64,
    waiters: Vec<Arc<Signal>>,
}

impl Allocator {
    /// An empty allocator, and the file that it keeps open throughout.
    pub(crate) fn new(quota: u64) -> (Self, Arc<Segment>) {
        let (space, first_file) = Space::new();
        let allocator = Self {
            space,
            queue: Queue::default(),
            quota,
            limit: u64::MAX,
            unmeasured: MEASURE_EVERY,
            earmarked: 0,
            caching: 0,
            part_bytes: 0,
            waiters: Vec::new(),
        };
        (allocator, first_file)
    }

    /// Records by how much the files may grow, or should shrink.
    pub(crate) fn set_headroom(&mut self, headroom: Option<i128>) {
        let limit = |headroom| u64::try_from(i128::from(self.space.footprint()) + headroom);
        self.limit = headroom.map_or(u64::MAX, |headroom| limit(headroom).unwrap_or(0));
    }

    /// Takes `request` one step further. A request that the quota cannot hold evicts nothing.
    pub(crate) fn admit(&mut self, request: &mut Request, evictions: &mut Vec<Eviction>) -> Step {
        let is_work = request.priority == Priority::Work;
        if std::mem::take(&mut request.has_earmark) {
            self.earmarked -= request.bytes;
        }
        let (earmarked, evictable) = match request.priority {
            Priority::Work => (0, self.queue.bytes() + self.caching),
            Priority::Cache => (self.earmarked, self.queue.unpinned_bytes()),
        };
        request.met_cache |= evictable > 0;
        let (used, limit) = (self.space.used(), self.limit.min(request.limit));
        let wanted = used + earmarked + request.bytes;
        let (over_quota, over_limit) =
            (wanted.saturating_sub(self.quota), wanted.saturating_sub(limit));
        if over_quota > evictable + if is_work { self.part_bytes } else { 0 } {
            return Step::OverQuota { used };
        }
        let refused = !is_work && over_limit > evictable;
        if request.may_measure && (refused || self.unmeasured + request.bytes >= MEASURE_EVERY) {
            (request.may_measure, self.unmeasured) = (false, 0);
            return Step::Measure;
        }

        let goal = if refused {
            used.saturating_sub(limit).min(request.catch_up)
        } else {
            over_quota.max(over_limit.min(request.catch_up))
        };
        if goal > 0
            && let Some(listener) = self.queue.next_to_expire(&mut request.expiry_round)
        {
            return Step::Expire(listener);
        }
        let freed = self.evict(goal, is_work, evictions);
        request.catch_up = request.catch_up.saturating_sub(freed);
        let has_more = evictions.len() == EVICTION_BATCH;
        if freed < goal && (has_more || (is_work && self.caching > 0)) {
            request.has_earmark = is_work;
            self.earmarked += if is_work { request.bytes } else { 0 };
            return if has_more { Step::Repeat } else { Step::Wait(self.add_waiter()) };
        }
        if refused {
            return Step::DeviceFull;
        }
        self.unmeasured += request.bytes;
        self.caching += if is_work { 0 } else { request.bytes };
        Step::Write(self.space.allocate(request.bytes, limit))
    }

    /// Records that a write has succeeded. Returns the waiters to wake.
    pub(crate) fn commit(&mut self, request: &Request, extents: &Extents) -> Vec<Arc<Signal>> {
        self.space.commit(extents);
        self.end_write(request)
    }

    /// Takes back the room of a write that has failed. Returns the waiters to wake.
    pub(crate) fn abandon(
        &mut self,
        request: &Request,
        extents: &Extents,
        punched: bool,
    ) -> Vec<Arc<Signal>> {
        self.space.abandon(extents, punched);
        self.end_write(request)
    }

    /// Returns whether to try again a write for which the file system had no room. The next
    /// attempt evicts as much as it writes, and fills holes before it asks the device for more.
    pub(crate) fn retry_when_full(&mut self, request: &mut Request) -> bool {
        self.unmeasured = MEASURE_EVERY;
        let persists = request.priority == Priority::Work || request.attempts < CACHE_ATTEMPTS;
        let holes = self.space.footprint() - self.space.used();
        let has_room = request.met_cache || (request.attempts == 1 && holes >= request.bytes);
        let retry = persists && has_room && request.bytes > 0;
        *request = Request {
            limit: self.space.used(),
            attempts: request.attempts.saturating_add(1),
            may_measure: false,
            ..Request::new(request.bytes, request.priority)
        };
        retry
    }

    /// Frees a cached block, and returns its bytes: none if it has been freed already.
    pub(crate) fn remove(&mut self, entry: &Entry) -> u64 {
        if !self.queue.remove(entry) {
            return 0;
        }
        entry.parts.iter().for_each(|part| self.space.free(&part.extents));
        entry.stored_len()
    }

    /// The next thing to return to the file system.
    pub(crate) fn take_surplus(&mut self) -> Option<Surplus> {
        self.space.take_surplus(self.limit)
    }

    /// Evicts until it has freed `goal` bytes, a batch is full or no victim is left.
    fn evict(&mut self, goal: u64, even_if_pinned: bool, evictions: &mut Vec<Eviction>) -> u64 {
        let mut freed = 0;
        while freed < goal
            && evictions.len() < EVICTION_BATCH
            && let Some(victim) = self.queue.victim(even_if_pinned)
        {
            freed += self.remove(&victim);
            evictions.push(Eviction { listener: self.queue.listener(&victim), tag: victim.tag });
        }
        freed
    }

    fn add_waiter(&mut self) -> Arc<Signal> {
        let signal = Arc::default();
        self.waiters.push(Arc::clone(&signal));
        signal
    }

    fn end_write(&mut self, request: &Request) -> Vec<Arc<Signal>> {
        if request.priority == Priority::Work {
            return Vec::new();
        }
        self.caching -= request.bytes;
        std::mem::take(&mut self.waiters)
    }
}
