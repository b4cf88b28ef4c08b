//! The highest of some recent figures.

use std::time::{Duration, Instant};

/// Remembers a figure for at least one period, and for at most two.
#[derive(Debug, Clone, Copy)]
pub struct RecentPeak {
    period: Duration,
    start: Option<Instant>,
    current: u64,
    previous: u64,
}

impl RecentPeak {
    /// One that has seen nothing.
    pub fn new(period: Duration) -> Self {
        Self { period, start: None, current: 0, previous: 0 }
    }

    /// Records `value`.
    pub fn note(&mut self, value: u64, now: Instant) {
        *self = self.at(now);
        self.current = self.current.max(value);
    }

    /// The highest figure that it remembers, or 0.
    pub fn get(&self, now: Instant) -> u64 {
        let Self { current, previous, .. } = self.at(now);
        current.max(previous)
    }

    fn at(self, now: Instant) -> Self {
        match self.start.map(|start| start + self.period) {
            Some(end) if now < end => self,
            Some(end) if now < end + self.period => {
                Self { start: Some(end), current: 0, previous: self.current, ..self }
            }
            _ => Self { start: Some(now), ..Self::new(self.period) },
        }
    }
}
