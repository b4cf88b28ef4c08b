//! Telling when the gauges are out of date.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::Usage;

/// The gauges are set again once a figure has moved by this part of the budget.
const RESOLUTION: u64 = 1024;

/// The figures that the gauges were last given.
#[derive(Default)]
pub(crate) struct Published {
    figures: [AtomicU64; 3],
    /// Whether something else that they show has changed.
    is_owed: AtomicBool,
    is_busy: AtomicBool,
}

impl Published {
    /// Calls `publish` until the gauges match `usage`, and at least once if it is `forced`. It never
    /// waits: a thread that is publishing already looks again when it has finished.
    #[inline]
    pub(crate) fn refresh(&self, forced: bool, usage: impl Fn() -> Usage, publish: impl Fn(Usage)) {
        if forced {
            self.is_owed.store(true, SeqCst);
        }
        let is_due = || self.is_owed.load(SeqCst) || self.is_stale(usage());
        while is_due() && !self.is_busy.swap(true, SeqCst) {
            self.is_owed.store(false, SeqCst);
            let usage = usage();
            self.figures.iter().zip(figures(usage)).for_each(|(old, new)| old.store(new, SeqCst));
            publish(usage);
            self.is_busy.store(false, SeqCst);
        }
    }

    #[inline]
    fn is_stale(&self, usage: Usage) -> bool {
        self.figures.iter().zip(figures(usage)).any(|(old, new)| {
            let old = old.load(SeqCst);
            old.abs_diff(new) > usage.budget / RESOLUTION || (new == 0 && old > 0)
        })
    }
}

#[inline]
fn figures(usage: Usage) -> [u64; 3] {
    [usage.execution, usage.storage, usage.debt]
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_forced_refresh_that_finds_another_under_way_is_made_up_for() {
        let (published, calls) = (Published::default(), Cell::new(0));
        published.refresh(true, Usage::default, |_| {
            if calls.replace(calls.get() + 1) == 0 {
                published.refresh(true, Usage::default, |_| unreachable!("one is under way"));
            }
        });
        assert_eq!(calls.get(), 2);
    }
}
