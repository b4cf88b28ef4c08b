//! The levels of use at which the monitor acts.

use std::time::Duration;

/// The default headroom is an eighth of the limit. A small limit gets up to this much, but at most
/// a sixth, because a burst is no slower in a small process.
const LEAST_HEADROOM: u64 = 32 << 20;

/// The time between two measurements.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_INTERVAL: Duration = Duration::from_millis(50);
/// About as fast as one core can touch new pages.
const BYTES_PER_CORE_SECOND: f64 = 2e9;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Limit {
    pub(crate) bytes: u64,
    pub(crate) headroom: u64,
}

impl Limit {
    pub(crate) fn new(bytes: u64, headroom: Option<u64>) -> Self {
        let default = (bytes / 8).max(LEAST_HEADROOM.min(bytes / 6));
        Self { bytes, headroom: headroom.unwrap_or(default) }
    }

    /// What the budgets and the unreported memory come to together.
    pub(crate) fn target(self) -> u64 {
        self.bytes.saturating_sub(self.headroom)
    }

    /// Above this, work that can pause does so until the monitor has caught up.
    pub(crate) fn pause_level(self) -> u64 {
        self.target() + self.headroom / 4
    }

    /// Above this, a task is stopped if nothing more can be shed.
    pub(crate) fn stop_level(self) -> u64 {
        self.target() + self.headroom / 2
    }

    /// A task that leaves the others less than this is stopped too.
    pub(crate) fn least_budget(self) -> u64 {
        self.bytes / 16
    }

    /// A change of less than this is noise.
    pub(crate) fn step(self) -> u64 {
        (self.bytes / 128).max(1)
    }
}

/// How long the process can go unmeasured while it is `gap` bytes below the level at which it pauses.
pub(crate) fn interval(gap: u64, cores: usize) -> Duration {
    let seconds = gap as f64 / (BYTES_PER_CORE_SECOND * cores as f64);
    Duration::from_secs_f64(seconds).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
}
