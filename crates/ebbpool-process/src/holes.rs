//! Evicted blocks whose pages the process has kept.
//!
//! A page goes back to the system only when every block on it has gone. Small blocks that are evicted
//! in the order of their use leave holes, which look like unreported memory until new blocks fill them.

#[derive(Debug, Default)]
pub(crate) struct Holes {
    bytes: u64,
    /// What caches held when last seen.
    storage: u64,
    deeper_cut: u64,
}

impl Holes {
    /// Returns the bytes in holes, now that caches hold `storage`.
    pub(crate) fn update(&mut self, storage: u64, unreported: u64) -> u64 {
        let filled = storage.saturating_sub(std::mem::replace(&mut self.storage, storage));
        self.bytes = self.bytes.saturating_sub(filled).min(unreported);
        self.bytes
    }

    /// Records that unreported memory `rose` while `evicted` bytes were evicted and purged.
    pub(crate) fn note_eviction(&mut self, evicted: u64, rose: i64) {
        let kept = rose.min(evicted as i64);
        self.bytes = self.bytes.saturating_add_signed(kept);
        // The same again would return as little. This also answers a burst that keeps pace with us.
        self.deeper_cut = if kept > evicted as i64 / 2 { 3 * evicted } else { 0 };
    }

    /// How much more than seems needed the next cut should take, if it follows the last at once.
    pub(crate) fn take_deeper_cut(&mut self) -> u64 {
        std::mem::take(&mut self.deeper_cut)
    }
}
