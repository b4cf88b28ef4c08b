mod backlog;
mod shard;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::ControlFlow;

use smallvec::SmallVec;

use self::backlog::Backlog;
use self::shard::{RehashCredit, SHARD, Shard};
use super::{BlockId, BlockInfo, BlockMap, Departure, Evictor};

/// Counts uses, from 1.
type Time = u64;

/// Evicts the least recently used block, as Spark does. The order is exact with one thread.
#[derive(Debug, Default)]
pub struct Lru {
    order: Order,
    backlog: Backlog,
}

/// Each block and the time of its last use. Merging the shards and `renamed` gives the whole order.
#[derive(Debug, Default)]
struct Order {
    /// One for each range of ids.
    shards: Vec<Shard>,
    /// Each shard, by a time no later than that of any of its blocks.
    by_age: BinaryHeap<Reverse<(Time, usize)>>,
    /// The blocks that have not been used since they changed their ids. A shard can take a block
    /// only as its newest.
    renamed: BTreeMap<Time, BlockId>,
    /// Their times, and 0 for other blocks.
    renamed_at: BlockMap<Time>,
    now: Time,
    /// A block that has left and still has its entry. A cache soon uses the id again, and moving an
    /// entry is much cheaper than freeing one and making another.
    departed: Option<BlockId>,
    credit: RehashCredit,
}

impl Order {
    /// Makes a block the most recently used, whether or not it is here.
    #[inline(always)]
    fn push(&mut self, block: BlockId) {
        self.now += 1;
        let shard = self.shards.get_mut(block.index() / SHARD);
        if !shard.is_some_and(|shard| shard.promote(block, self.now)) {
            self.add(block);
        }
    }

    #[inline(never)]
    fn add(&mut self, block: BlockId) {
        self.take_renamed(block);
        while self.shards.len() <= block.index() / SHARD {
            self.by_age.push(Reverse((self.now, self.shards.len())));
            self.shards.push(Shard::new(self.shards.len()));
        }
        self.shards[block.index() / SHARD].add(block, self.now);
    }

    /// Removes a block, and returns its time.
    fn take(&mut self, block: BlockId) -> Time {
        self.take_renamed(block).unwrap_or_else(|| {
            self.shards[block.index() / SHARD].take(block, self.now, &mut self.credit)
        })
    }

    #[inline]
    fn take_renamed(&mut self, block: BlockId) -> Option<Time> {
        let time = Some(self.renamed_at.remove(block)).filter(|&time| time > 0)?;
        self.renamed.remove(&time).map(|_| time)
    }

    fn push_all(&mut self, blocks: &[BlockId]) {
        if self.shards.len() > 1 {
            // Reading a large cache's entries first lets the processor's cache misses overlap.
            for &block in blocks {
                self.shards.get(block.index() / SHARD).inspect(|shard| shard.prefetch(block));
            }
        }
        blocks.iter().for_each(|&block| self.push(block));
    }

    /// Offers every block in order. It looks into a shard only once that may be next.
    fn merge(&mut self, mut offer: impl FnMut(BlockId) -> ControlFlow<()>) {
        let Self { shards, by_age, renamed, now, .. } = self;
        let mut renamed = renamed.iter().map(|(&time, &block)| (time, block));
        // Each shard that has been looked into: its new place in `by_age`, and its other blocks.
        let mut opened = SmallVec::<[_; 4]>::new();
        let mut next: BinaryHeap<_> =
            renamed.next().map(|it| Reverse((it, None))).into_iter().collect();
        loop {
            while let Some(&Reverse((bound, shard))) = by_age.peek()
                && next.peek().is_none_or(|&Reverse(((time, _), _))| bound < time)
            {
                by_age.pop();
                let mut blocks = shards[shard].blocks(*now);
                let first = blocks.next();
                next.extend(first.map(|first| Reverse((first, Some(opened.len())))));
                opened.push((Reverse((first.map_or(*now, |(time, _)| time), shard)), blocks));
            }
            let Some(Reverse(((_, block), source))) = next.pop() else { break };
            if offer(block).is_break() {
                break;
            }
            let after = source.map_or_else(|| renamed.next(), |source| opened[source].1.next());
            next.extend(after.map(|after| Reverse((after, source))));
        }
        by_age.extend(opened.into_iter().map(|(age, _)| age));
    }
}

impl Lru {
    #[inline]
    fn catch_up(&mut self) {
        self.backlog.drain(|blocks| self.order.push_all(blocks));
    }
}

impl Evictor for Lru {
    fn insert(&mut self, block: BlockId, _: BlockInfo) {
        self.catch_up();
        self.backlog.track(block);
        self.order.departed.take_if(|departed| *departed == block);
        self.order.push(block);
    }

    fn touch(&mut self, block: BlockId) {
        self.touch_all(&[block]);
    }

    fn touch_all(&mut self, blocks: &[BlockId]) {
        self.backlog.add(blocks, |blocks| self.order.push_all(blocks));
    }

    fn remove(&mut self, block: BlockId, _: Departure) {
        self.backlog.forget(block);
        self.order.departed.replace(block).inspect(|&earlier| _ = self.order.take(earlier));
    }

    fn swap(&mut self, block: BlockId, _: BlockInfo) {
        self.catch_up();
        self.order.push(block);
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        self.catch_up();
        let departed = self.order.departed;
        let offer =
            |block| if Some(block) == departed { ControlFlow::Continue(()) } else { offer(block) };
        match &self.order.shards[..] {
            [only] if self.order.renamed.is_empty() => {
                _ = only.blocks(self.order.now).map(|(_, block)| block).try_for_each(offer);
            }
            _ => self.order.merge(offer),
        }
    }

    fn release_memory(&mut self) {
        *self = Self::default();
    }

    fn rename(&mut self, from: BlockId, to: BlockId) -> bool {
        self.catch_up();
        self.backlog.track(to);
        self.backlog.forget(from);
        let order = &mut self.order;
        order.departed.take().inspect(|&departed| _ = order.take(departed));
        let time = order.take(from);
        order.renamed.insert(time, to);
        order.renamed_at.insert(to, time);
        true
    }
}
