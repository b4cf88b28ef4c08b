//! Blocks that the evictor has offered but that could not be taken.

use std::collections::{BTreeMap, BTreeSet};

use crate::{BlockId, BlockMap};

/// A dataset, or the blocks that have none.
type Group = Option<u64>;

/// Blocks set aside in the order in which they were offered.
///
/// Each is a better victim than any that the evictor still tracks. They queue by dataset, so a
/// request passes over a whole dataset in one step, and a pinned block leaves its queue until it is
/// unpinned, so nobody passes over it twice.
#[derive(Debug, Default)]
pub(super) struct Parked {
    ranks: BlockMap<u64>,
    queues: BTreeMap<Group, BTreeMap<u64, BlockId>>,
    /// The first rank in each queue.
    heads: BTreeSet<(u64, Group)>,
    last_rank: u64,
}

impl Parked {
    pub(super) fn add(&mut self, block: BlockId) {
        self.last_rank += 1;
        self.ranks.insert(block, self.last_rank);
    }

    pub(super) fn remove(&mut self, block: BlockId, group: Group) {
        let rank = self.ranks.remove(block);
        self.change(group, |queue| queue.remove(&rank));
    }

    pub(super) fn rename(&mut self, from: BlockId, to: BlockId, group: Group) {
        self.ranks.rename(from, to);
        let queued = self.queues.get_mut(&group).and_then(|queue| queue.get_mut(&self.ranks[to]));
        queued.into_iter().for_each(|block| *block = to);
    }

    /// Puts a block at its place in its queue, if it is not there.
    pub(super) fn enqueue(&mut self, block: BlockId, group: Group) {
        let rank = self.ranks[block];
        self.change(group, |queue| queue.insert(rank, block));
    }

    #[inline]
    pub(super) fn has_queued(&self) -> bool {
        !self.queues.is_empty()
    }

    /// Takes the best victim outside `dataset` off its queue. It stays parked.
    pub(super) fn dequeue(&mut self, dataset: Option<u64>) -> Option<BlockId> {
        let allowed = |(_, group): &&(u64, Group)| dataset.is_none() || *group != dataset;
        let &(_, group) = self.heads.iter().find(allowed)?;
        self.change(group, |queue| queue.pop_first().map(|(_, block)| block))
    }

    /// Edits a queue and keeps `heads` true.
    fn change<R>(
        &mut self,
        group: Group,
        edit: impl FnOnce(&mut BTreeMap<u64, BlockId>) -> R,
    ) -> R {
        let queue = self.queues.entry(group).or_default();
        let head = |queue: &BTreeMap<u64, _>| queue.keys().next().map(|&rank| (rank, group));
        let before = head(queue);
        let result = edit(queue);
        let after = head(queue);
        if before != after {
            before.inspect(|head| _ = self.heads.remove(head));
            self.heads.extend(after);
        }
        if after.is_none() {
            self.queues.remove(&group);
        }
        result
    }
}
