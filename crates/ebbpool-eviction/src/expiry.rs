//! When a block stops being valid.

use std::sync::atomic::AtomicU64 as PlainU64;
use std::time::{Duration, Instant};

use ebbpool_sync::atomic::AtomicU64;
use ebbpool_sync::atomic::Ordering::Relaxed;

/// How long blocks stay valid. A block expires at the earlier of its two limits.
///
/// ```
/// # use ebbpool_eviction::{Cache, Expiry, Lru};
/// # use std::time::Duration;
/// # let pool = ebbpool_pool::Pool::new(1000)?;
/// let cache = Cache::new(&pool, Lru::default());
/// let briefly = cache.with_expiry(Expiry::NEVER.time_to_live(Duration::from_secs(5)));
/// briefly.insert("listing", 7_u32)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Expiry {
    live_nanos: u64,
    idle_nanos: u64,
}

/// Nanoseconds since a cache was built, by its own clock.
pub(crate) type Time = u64;

/// No clock ever shows this time.
pub(crate) const NEVER: Time = u64::MAX;

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(NEVER)
}

impl Expiry {
    /// Blocks stay until they are evicted or removed.
    pub const NEVER: Self = Self { live_nanos: NEVER, idle_nanos: NEVER };

    /// A block expires this long after it was stored.
    pub fn time_to_live(self, limit: Duration) -> Self {
        Self { live_nanos: nanos(limit), ..self }
    }

    /// A block expires this long after it was stored or last used.
    pub fn time_to_idle(self, limit: Duration) -> Self {
        Self { idle_nanos: nanos(limit), ..self }
    }

    /// The lifetime of a block that is stored now. The clock is read only if it has one.
    #[inline]
    pub(crate) fn start(self, clock: &TimeSource) -> Option<Lifetime> {
        (self != Self::NEVER).then(|| {
            let now = clock.now();
            let latest = now.saturating_add(self.live_nanos);
            let deadline = latest.min(now.saturating_add(self.idle_nanos));
            Lifetime { deadline, latest, idle_nanos: self.idle_nanos }
        })
    }
}

impl Default for Expiry {
    fn default() -> Self {
        Self::NEVER
    }
}

pub(crate) type ReadClock = Box<dyn Fn() -> Instant + Send + Sync>;

/// A cache's clock. It is the user's code, so it is never read under a lock.
pub(crate) struct TimeSource {
    read: ReadClock,
    origin: Instant,
}

impl TimeSource {
    pub(crate) fn new(read: ReadClock) -> Self {
        Self { origin: read(), read }
    }

    /// `None` for a time that never comes.
    fn instant(&self, time: Time) -> Option<Instant> {
        self.origin.checked_add(Duration::from_nanos(time)).filter(|_| time != NEVER)
    }

    pub(crate) fn now(&self) -> Time {
        nanos((self.read)().saturating_duration_since(self.origin)).min(NEVER - 1)
    }
}

/// A time before which none of some blocks expires. Relaxed: it is written under the cache's lock,
/// and a reader that misses a change only leaves an expired block for later.
pub(crate) struct NextExpiry(PlainU64);

impl NextExpiry {
    pub(crate) fn new() -> Self {
        Self(NEVER.into())
    }

    #[inline]
    pub(crate) fn get(&self) -> Time {
        self.0.load(Relaxed)
    }

    /// Passes the time to `announce` if it has changed.
    pub(crate) fn set(
        &self,
        time: Time,
        clock: &TimeSource,
        announce: impl FnOnce(Option<Instant>),
    ) {
        if time != self.get() {
            self.0.store(time, Relaxed);
            announce(clock.instant(time));
        }
    }

    /// The time now, if a block may have expired. The clock is read only if some block expires.
    #[inline]
    pub(crate) fn now_if_due(&self, clock: &TimeSource) -> Option<Time> {
        let due = self.get();
        (due != NEVER).then(|| clock.now()).filter(|&now| now >= due)
    }
}

/// When one block expires.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lifetime {
    pub(crate) deadline: Time,
    /// The time beyond which no use extends it.
    latest: Time,
    idle_nanos: u64,
}

/// A [`Lifetime`] that readers extend without a lock.
///
/// Whoever finds the deadline passed sets it to 0, with the same compare-and-swap by which readers
/// extend it. So a reader that read the clock earlier cannot revive a block that has been seen to
/// expire. Relaxed throughout: the deadline publishes nothing, and the rest never changes while the
/// block can be read.
#[derive(Debug, Default)]
pub(crate) struct SharedLifetime {
    deadline: AtomicU64,
    latest: AtomicU64,
    idle_nanos: AtomicU64,
}

impl SharedLifetime {
    pub(crate) fn get(&self) -> Lifetime {
        Lifetime {
            deadline: self.deadline.load(Relaxed),
            latest: self.latest.load(Relaxed),
            idle_nanos: self.idle_nanos.load(Relaxed),
        }
    }

    pub(crate) fn set(&self, lifetime: Lifetime) {
        self.deadline.store(lifetime.deadline, Relaxed);
        self.latest.store(lifetime.latest, Relaxed);
        self.idle_nanos.store(lifetime.idle_nanos, Relaxed);
    }

    /// Whether the block is still valid. If it is and this `is_use`, its idle time starts again.
    pub(crate) fn check(&self, now: Time, is_use: bool) -> bool {
        let Lifetime { latest, idle_nanos, .. } = self.get();
        let extended = if is_use { latest.min(now.saturating_add(idle_nanos)) } else { 0 };
        let update = |deadline| {
            let next = if now < deadline { extended.max(deadline) } else { 0 };
            (next != deadline).then_some(next)
        };
        let (Ok(deadline) | Err(deadline)) = self.deadline.fetch_update(Relaxed, Relaxed, update);
        now < deadline
    }
}

impl From<Lifetime> for SharedLifetime {
    fn from(lifetime: Lifetime) -> Self {
        let shared = Self::default();
        shared.set(lifetime);
        shared
    }
}
