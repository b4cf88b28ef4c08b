//! Judging how much of a cache is evictable without going through it, to compare it with others.

use super::{Order, Place, Request};
use crate::BlockId;
use crate::table::Table;

/// How many blocks stand for the rest. A small cache is its own sample.
const SAMPLE: usize = 16;

/// The bytes that a request could take.
pub(crate) struct Evictable {
    pub(crate) at_least: u64,
    pub(crate) about: u64,
}

impl Order {
    pub(crate) fn sample<K, V>(&self, table: &Table<K, V>, request: &Request) -> Evictable {
        let ids = self.entries.list.len();
        // An odd step does not fall in with datasets that were filled by turns.
        let sample =
            (0..ids).step_by(ids.div_ceil(SAMPLE) | 1).map(|index| BlockId::new(index as u32));
        let (mut seen, mut kept, mut at_least) = (0, 0, 0);
        for block in sample.filter(|&block| self.entries.place(block) != Place::Nowhere) {
            let header = table.header(block);
            let (word, weight) = (header.load(), header.weight());
            seen += weight;
            if word.is_pinned()
                || request.replaced == Some(block)
                || request.bars(self.entries.group(block))
            {
                kept += weight;
            } else if !word.may_have_hazards() {
                at_least += weight;
            }
        }
        let kept = u128::from(self.bytes) * u128::from(kept) / u128::from(seen.max(1));
        Evictable { at_least, about: self.bytes - kept as u64 }
    }
}
