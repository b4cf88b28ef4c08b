//! Finding out which of many caches has something that has expired, without asking each.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

/// The caches whose blocks expire, by the time before which none does.
///
/// Each cache has a clock of its own, so only it can say whether that time has come. If the clocks
/// agree and the earliest cache has nothing that has expired, then no cache has. In case they do
/// not, each [`Round`] also asks one other cache, taking them in turn.
#[derive(Debug, Default)]
pub struct ExpiryQueue {
    deadlines: BTreeMap<usize, Instant>,
    by_deadline: BTreeSet<(Instant, usize)>,
    next_turn: usize,
}

/// How far one search of an [`ExpiryQueue`] has got.
#[derive(Debug, Default)]
pub struct Round {
    asked: Option<(Instant, usize)>,
    is_over: bool,
}

impl ExpiryQueue {
    /// Adds a cache, moves it or removes it.
    pub fn set(&mut self, cache: usize, deadline: Option<Instant>) {
        self.deadlines.remove(&cache).inspect(|&old| _ = self.by_deadline.remove(&(old, cache)));
        self.deadlines.extend(deadline.map(|deadline| (cache, deadline)));
        self.by_deadline.extend(deadline.map(|deadline| (deadline, cache)));
    }

    /// The next cache to ask, apart from `except`. A cache whose deadline has passed without a block
    /// expiring has to [`set`](Self::set) a later one when it is asked.
    pub fn next(&mut self, round: &mut Round, except: Option<usize>) -> Option<usize> {
        let mut others = self.by_deadline.iter().filter(|&&(_, cache)| Some(cache) != except);
        let earliest = *others.next().filter(|_| !round.is_over)?;
        if round.asked.replace(earliest) != Some(earliest) {
            return Some(earliest.1);
        }
        round.is_over = true;
        let in_turn = self.deadlines.range(self.next_turn..).chain(&self.deadlines);
        let cache = in_turn.map(|it| *it.0).find(|&it| it != earliest.1 && Some(it) != except)?;
        self.next_turn = cache + 1;
        Some(cache)
    }
}
