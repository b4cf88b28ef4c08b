//! Remembering that a request could not be met, so that the next one like it needs no search.

use crate::BlockId;

/// What an eviction needs, and what it must leave alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) bytes: u64,
    /// The dataset being inserted.
    pub(crate) dataset: Option<u64>,
    /// The block being replaced.
    pub(crate) replaced: Option<BlockId>,
}

impl Request {
    /// Whether it must leave the blocks of `dataset`.
    #[inline]
    pub(super) fn bars(&self, dataset: Option<u64>) -> bool {
        dataset.is_some() && dataset == self.dataset
    }
}

/// Counts of all that can make more bytes evictable. Pins can only make fewer, and the unpins of
/// blocks that a search found pinned are watched.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Gains {
    /// It wraps.
    pub(super) inserted_bytes: u64,
    pub(super) unpins: u64,
}

#[derive(Debug, Default)]
pub(crate) struct LastRefusal {
    pub(crate) gains: Gains,
    /// The request, with the bytes that were found for it, and the gains when the search began.
    last: Option<(Request, Gains)>,
}

impl LastRefusal {
    pub(crate) fn remember(&mut self, request: &Request, found: u64, since: Gains) {
        self.last = Some((Request { bytes: found, ..*request }, since));
    }

    #[inline]
    pub(crate) fn inserted_since(&self, since: Gains) -> u64 {
        self.gains.inserted_bytes.wrapping_sub(since.inserted_bytes)
    }

    /// The most that a search for `request` could find, if that is known.
    #[inline]
    pub(super) fn limit(&self, request: &Request) -> Option<u64> {
        let (last, since) = self.last?;
        let applies =
            since.unpins == self.gains.unpins && last == Request { bytes: last.bytes, ..*request };
        applies.then(|| last.bytes.saturating_add(self.inserted_since(since)))
    }
}
