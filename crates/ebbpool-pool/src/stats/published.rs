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
    is_busy: AtomicBool,
}

impl Published {
    /// Calls `publish` until the gauges match `usage`, and at least once if it is `forced`. It never
    /// waits: a thread that is publishing already looks again when it has finished.
    #[inline]
    pub(crate) fn refresh(
        &self,
        mut forced: bool,
        usage: impl Fn() -> Usage,
        publish: impl Fn(Usage),
    ) {
        while (forced || self.is_stale(usage())) && !self.is_busy.swap(true, SeqCst) {
            let usage = usage();
            self.figures.iter().zip(figures(usage)).for_each(|(old, new)| old.store(new, SeqCst));
            publish(usage);
            forced = false;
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
