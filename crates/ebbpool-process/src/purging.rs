//! When to have the allocator return its free pages.
//!
//! Those pages look like unreported memory, and would cost caches their blocks and tasks their
//! requests. But a purge takes time, and so does touching the pages again.

use std::time::{Duration, Instant};

use crate::estimate::Reading;
use crate::limit::Limit;

/// Unless tasks are about to lose memory, purges are this many times their own length apart.
const SPACING: u32 = 8;
/// Freeing changes no figure if the allocator keeps the pages. So while there is much unreported
/// memory, a purge looks for them now and then, and less often each time that it finds nothing.
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_millis(800);

#[derive(Debug)]
pub(crate) struct Purging {
    limit: Limit,
    /// The least that has been used beyond what is charged: ever, and since the last purge.
    least_ever: i64,
    least_since: i64,
    last_end: Instant,
    last_length: Option<Duration>,
    retry: Duration,
}

impl Purging {
    pub(crate) fn new(limit: Limit, now: Instant) -> Self {
        let (least_ever, least_since) = (i64::MAX, i64::MAX);
        Self {
            limit,
            least_ever,
            least_since,
            last_end: now,
            last_length: None,
            retry: FIRST_RETRY,
        }
    }

    pub(crate) fn is_due(&mut self, reading: &Reading, now: Instant) -> bool {
        let (target, step) = (self.limit.target(), self.limit.step());
        let excess = reading.excess().max(0);
        self.least_ever = self.least_ever.min(excess);
        self.least_since = self.least_since.min(excess);
        let (risen, above_least) = (excess - self.least_since, excess - self.least_ever);

        let expected = reading.expected().max(reading.execution + reading.storage);
        let is_first = self.last_length.is_none();
        if expected - reading.storage + step > target && (is_first || risen > step as i64) {
            return true;
        }
        let is_tight = expected + self.limit.headroom > target;
        let worthwhile = if is_tight { 2 * step } else { 16 * step } as i64;
        let waited = now - self.last_end;
        self.is_affordable(now)
            && (risen > worthwhile || (above_least > worthwhile && waited >= self.retry))
    }

    pub(crate) fn is_affordable(&self, now: Instant) -> bool {
        now - self.last_end >= self.last_length.unwrap_or_default() * SPACING
    }

    /// Much has just been freed, so the next look for free pages should not wait.
    pub(crate) fn hasten(&mut self) {
        (self.retry, self.last_length) = (Duration::ZERO, None);
    }

    /// Records a purge that ran from `start` to `end`.
    pub(crate) fn note(&mut self, [before, after]: [&Reading; 2], start: Instant, end: Instant) {
        let step = self.limit.step() as i64;
        let is_steady = before.excess() - after.excess() < step
            && (after.excess().max(0) - self.least_since).abs() < step;
        self.retry = (self.retry * 2 * u32::from(is_steady)).clamp(FIRST_RETRY, LAST_RETRY);
        (self.least_since, self.last_end) = (after.excess().max(0), end);
        self.last_length = Some(end - start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The purges in `millis` of `reading`, after a start at 100 bytes. None of them frees a byte.
    fn purges(millis: u64, reading: Reading) -> usize {
        let start = Instant::now();
        let mut purging = Purging::new(Limit::new(1280, Some(160)), start);
        assert!(!purging.is_due(&Reading { used: 100, ..Reading::default() }, start));
        let purge_at = |&millis: &u64| {
            let now = start + Duration::from_millis(millis);
            let is_due = purging.is_due(&reading, now);
            if is_due {
                purging.note([&reading; 2], now, now);
            }
            is_due
        };
        (1..=millis).filter(purge_at).count()
    }

    #[test]
    fn neither_ample_memory_nor_a_full_cache_is_ever_purged() {
        assert_eq!(purges(10_000, Reading { used: 250, ..Reading::default() }), 0);
        assert_eq!(purges(10_000, Reading { used: 1110, storage: 1000, ..Reading::default() }), 0);
    }

    #[test]
    fn a_rise_is_purged_at_once_and_then_ever_less_often() {
        let reading = Reading { used: 1110, storage: 950, ..Reading::default() };
        assert_eq!(purges(1, reading), 1);
        assert_eq!(purges(1000, reading), 4);
        assert_eq!(purges(9000, reading), 14);
    }
}
