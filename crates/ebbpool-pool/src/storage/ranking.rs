//! Which cache yields next, and how much each could yield, as far as the pool knows without asking.
//!
//! Both figures are bounds, and are brought up to date only when they matter. A cache's coldest block
//! can only get warmer, and what it can yield can only shrink, until it reports a gain. So an
//! eviction asks only the caches at the front, and a refusal only those that have gained.

use std::collections::BTreeSet;

/// The rank of a cache that has no block to evict.
pub(super) const LAST: u64 = u64::MAX;

/// Names a cache while it is in the ranking.
pub(crate) type CacheId = usize;

/// Counts a cache's gains. An answer is kept only if there was none while the question was asked.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Version(u64);

#[derive(Clone, Copy, Default)]
struct Bounds {
    /// Its coldest block was last used no earlier than this.
    rank: u64,
    /// The most bytes that it could yield, if that is known.
    limit: Option<u64>,
    version: Version,
}

#[derive(Default)]
pub(super) struct Ranking {
    caches: Vec<Bounds>,
    /// The caches that may have something to yield.
    by_rank: BTreeSet<(u64, CacheId)>,
    /// The same caches, by whether they have a limit.
    by_limit: BTreeSet<(bool, CacheId)>,
    /// The sum of the limits.
    limited_bytes: u128,
    last_version: u64,
}

impl Ranking {
    pub(super) fn add(&mut self, cache: CacheId) {
        let absent = Bounds { limit: Some(0), ..Bounds::default() };
        self.caches.resize(self.caches.len().max(cache + 1), absent);
        self.change(cache, |bounds| bounds.rank = 0);
        self.note_gain(cache);
    }

    pub(super) fn remove(&mut self, cache: CacheId) {
        self.note_gain(cache);
        self.change(cache, |bounds| bounds.limit = Some(0));
    }

    pub(super) fn version(&self, cache: CacheId) -> Version {
        self.caches[cache].version
    }

    /// Notes that more of a cache may have become evictable.
    pub(super) fn note_gain(&mut self, cache: CacheId) {
        self.last_version += 1;
        let version = Version(self.last_version);
        self.change(cache, |bounds| {
            let rank = if bounds.rank == LAST { 0 } else { bounds.rank };
            *bounds = Bounds { rank, limit: None, version };
        });
    }

    /// Returns whether the rank was kept.
    pub(super) fn set_rank(&mut self, (cache, version): (CacheId, Version), rank: u64) -> bool {
        // A block that has been stored meanwhile is warmer than any that the cache had.
        let holds = rank != LAST || self.version(cache) == version;
        if holds {
            self.change(cache, |bounds| bounds.rank = rank);
        }
        holds
    }

    /// Returns whether the limit was kept.
    pub(super) fn set_limit(&mut self, (cache, version): (CacheId, Version), bytes: u64) -> bool {
        let holds = self.version(cache) == version;
        if holds {
            self.change(cache, |bounds| bounds.limit = Some(bytes));
        }
        holds
    }

    /// The caches that may have something to yield, each with its rank, coldest first.
    pub(super) fn coldest_first(&self) -> impl Iterator<Item = (u64, CacheId)> {
        self.by_rank.iter().copied()
    }

    /// The first such cache from `first` on that has a limit, or that has none.
    pub(super) fn next(&self, has_limit: bool, first: CacheId) -> Option<CacheId> {
        self.by_limit.range((has_limit, first)..=(has_limit, CacheId::MAX)).next().map(|it| it.1)
    }

    /// The most that the caches with a limit could yield together, `except` for one.
    pub(super) fn limited_bytes(&self, except: Option<CacheId>) -> u64 {
        let excepted = except.and_then(|cache| self.caches[cache].limit).unwrap_or(0);
        (self.limited_bytes - u128::from(excepted)).try_into().unwrap_or(u64::MAX)
    }

    /// Edits a cache's bounds, and keeps the sets and the sum true.
    fn change(&mut self, cache: CacheId, edit: impl FnOnce(&mut Bounds)) {
        let old = self.caches[cache];
        edit(&mut self.caches[cache]);
        let new = self.caches[cache];
        self.limited_bytes += u128::from(new.limit.unwrap_or(0));
        self.limited_bytes -= u128::from(old.limit.unwrap_or(0));
        let listed = |bounds: Bounds| (bounds.limit != Some(0)).then_some(bounds);
        let [old, new] = [old, new].map(listed);
        replace(&mut self.by_rank, [old, new].map(|bounds| Some((bounds?.rank, cache))));
        replace(
            &mut self.by_limit,
            [old, new].map(|bounds| Some((bounds?.limit.is_some(), cache))),
        );
    }
}

fn replace<T: Ord>(set: &mut BTreeSet<T>, [old, new]: [Option<T>; 2]) {
    if old != new {
        old.inspect(|old| _ = set.remove(old));
        set.extend(new);
    }
}
