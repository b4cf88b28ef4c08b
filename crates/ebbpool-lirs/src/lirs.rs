//! The rules that move blocks between probation and the hot queue.

use std::ops::ControlFlow;

use ebbpool_eviction::{BlockId, BlockInfo, Coldest, Departure, Evictor};

use crate::history::{Ghost, History};
use crate::queues::Queue::{self, Hot, Probation};
use crate::queues::{PerQueue, Queues};
use crate::share::Share;
use crate::time::Time;

/// The most turns through the hot queue that a block can save up.
const MAX_CREDIT: u8 = 2;
/// Uses are one burst if fewer requests lie between them than this part of the cache's blocks.
const BURSTS_PER_CACHE: usize = 16;
/// The cache is growing once it has taken in this part of its weight without an eviction.
const SLACK_PER_CACHE: u64 = 16;
/// The most blocks that one call moves to the hot queue, or that a search for one victim passes
/// over. It bounds the time that a call takes.
const MOST_MOVES: usize = 1024;
/// Against other caches, a block that was never used again counts as this many times its age. So a
/// scan takes little from them, and yet a new working set gets in.
const UNUSED_AGE_FACTOR: u64 = 32;
/// Against other caches, no block counts as older than the time in which the cache takes in this
/// many times its weight. So a busy cache displaces an idle one even if its own hot blocks are idle.
const MOST_TURNOVERS: u64 = 16;

#[derive(Debug, Clone, Copy, Default)]
struct Block {
    /// At least 1, so that weightless blocks take turns too, and at most 4 GiB.
    weight: u32,
    /// Half of the key's hash.
    tag: u32,
    /// Each queue is in this order.
    used_at: Time,
    queue: Queue,
    credit: u8,
    /// Whether its key has been seen more than once.
    is_reused: bool,
}

/// Keeps the blocks that are used again soonest, and lets the rest pass through a probation queue.
///
/// This is LIRS (Jiang and Zhang, SIGMETRICS 2002). A new block is on probation. If it is evicted
/// and comes back sooner than the coldest hot block is used again, it takes that block's place. A
/// scan therefore displaces nothing, and a loop that is too long keeps hitting the part that fits.
/// It differs from the paper in these ways:
///
/// - Probation's share moves between 1% and 90% of the cached bytes, towards whichever queue would
///   have gained more hits from the room.
/// - Uses in quick succession, such as a read straight after the insert, count as one.
/// - A hot block that is used often earns up to two more turns before it is evicted.
/// - There is no capacity, and history is a table of two or three keys for each block.
///
/// Every call takes bounded time for each block that it handles. A block costs 24 bytes,
/// and up to 24 more for history once blocks start to leave.
#[derive(Debug, Default)]
pub struct Lirs {
    blocks: Queues<Block>,
    count: usize,
    weights: PerQueue<u64>,
    share: Share,
    history: History,
    now: Time,
    /// The weight that may still come in before the cache counts as growing, rather than as
    /// filling the gaps that victims of uneven weight leave. `None` until the first eviction.
    slack: Option<u64>,
}

#[inline]
fn total(weights: PerQueue<u64>) -> u64 {
    weights[Probation] + weights[Hot]
}

impl Lirs {
    /// When the coldest hot block was used: the bottom of the paper's stack.
    fn horizon(&self) -> Option<Time> {
        self.blocks.oldest(Hot).map(|coldest| self.blocks[coldest].used_at)
    }

    fn is_within_horizon(&self, used_at: Time) -> bool {
        self.horizon().is_none_or(|horizon| self.now.since(used_at) < self.now.since(horizon))
    }

    /// The most requests that lie between two uses in one burst.
    #[inline]
    fn burst(&self) -> u32 {
        (self.count / BURSTS_PER_CACHE) as u32
    }

    /// The queue that a key has earned by coming back.
    fn queue_for(&self, ghost: Ghost) -> Queue {
        let hot = match ghost {
            Ghost { evicted: true, used_at, .. } => self.is_within_horizon(used_at),
            // It would have been a hit.
            Ghost { queue, used_at, .. } => queue == Hot || self.now.since(used_at) > self.burst(),
        };
        if hot { Hot } else { Probation }
    }

    /// Makes a block that is in no queue the newest of `queue`.
    #[inline]
    fn enqueue(&mut self, id: BlockId, queue: Queue) {
        let block = &mut self.blocks[id];
        (block.queue, block.used_at) = (queue, self.now);
        self.weights[queue] += u64::from(block.weight);
        self.blocks.push_newest(queue, id);
    }

    #[inline]
    fn dequeue(&mut self, id: BlockId) {
        let block = &self.blocks[id];
        self.weights[block.queue] -= u64::from(block.weight);
        self.blocks.unlink(id);
    }

    /// Gives the room that a growing cache has for hot blocks to the oldest blocks on probation.
    fn fill_hot_queue(&mut self) {
        let share = self.share.of(total(self.weights));
        let mut moves = 0..MOST_MOVES;
        while moves.next().is_some()
            && let Some(id) = self.blocks.oldest(Probation)
            && let weight = u64::from(self.blocks[id].weight)
            && self.weights[Probation] - weight > share
        {
            self.dequeue(id);
            // Blocks that have been through an ebb have proved more, so they stay ahead.
            let Some(horizon) = self.slack.and(self.horizon()) else {
                self.enqueue(id, Hot);
                continue;
            };
            let block = &mut self.blocks[id];
            (block.queue, block.used_at) = (Hot, horizon);
            self.weights[Hot] += weight;
            self.blocks.push_oldest(Hot, id);
        }
    }

    /// The next victim in `queue` after `last`. Blocks with credit spend it on another turn.
    fn victim_after(&mut self, queue: Queue, last: Option<BlockId>) -> Option<BlockId> {
        for _ in 0..MOST_MOVES {
            let id = self.blocks.after(queue, last)?;
            let Some(credit) = self.blocks[id].credit.checked_sub(1) else { return Some(id) };
            self.blocks[id].credit = credit;
            self.dequeue(id);
            self.enqueue(id, queue);
        }
        self.blocks.after(queue, last)
    }
}

impl Evictor for Lirs {
    fn insert(&mut self, id: BlockId, info: BlockInfo) {
        self.now.tick();
        self.count += 1;
        let weight = info.weight.clamp(1, u32::MAX.into());
        let tag = (info.hash >> u32::BITS) as u32;
        let ghost = self.history.take(tag);
        if let Some(ghost) = ghost.filter(|ghost| ghost.evicted) {
            self.share.note_return(ghost, weight, total(self.weights) + weight, self.now);
        }
        let is_reused = ghost.is_some();
        self.blocks.insert(id, Block { weight: weight as u32, tag, is_reused, ..Block::default() });
        self.enqueue(id, ghost.map_or(Probation, |ghost| self.queue_for(ghost)));
        match &mut self.slack {
            None | Some(0) => self.fill_hot_queue(),
            Some(slack) => *slack = slack.saturating_sub(weight),
        }
    }

    #[inline(always)]
    fn touch(&mut self, id: BlockId) {
        self.now.tick();
        let (now, burst) = (self.now, self.burst());
        self.blocks.requeue(id, |block| {
            // Bursts are hard to predict, so a hot block's hit takes no branch on them.
            let counts = now.since(block.used_at) > burst;
            (block.used_at, block.is_reused) = (now, true);
            if block.queue == Hot {
                block.credit = MAX_CREDIT.min(block.credit + u8::from(counts));
            } else if counts {
                block.queue = Hot;
                self.weights[Probation] -= u64::from(block.weight);
                self.weights[Hot] += u64::from(block.weight);
            }
            block.queue
        });
    }

    fn remove(&mut self, id: BlockId, why: Departure) {
        let Block { weight, tag, used_at, queue, .. } = self.blocks[id];
        let ghost = Ghost { used_at, queue, evicted: why == Departure::Evicted };
        if ghost.evicted {
            let (weight, total) = (u64::from(weight), total(self.weights));
            self.slack = Some(weight + total / SLACK_PER_CACHE);
            self.share.note_eviction(ghost, weight, total);
        }
        self.history.record(tag, ghost, self.now, self.count);
        self.dequeue(id);
        self.blocks.remove(id);
        self.count -= 1;
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        // Each victim comes from the queue that is over its share once the earlier ones have gone.
        let mut left = self.weights;
        let mut last = PerQueue::default();
        loop {
            let queue = if left[Probation] > self.share.of(total(left)) { Probation } else { Hot };
            let Some(id) = self.victim_after(queue, last[queue]) else { return };
            if offer(id).is_break() {
                return;
            }
            last[queue] = Some(id);
            left[queue] -= u64::from(self.blocks[id].weight);
        }
    }

    /// Probation turns over quickly even when all that passes through it is worthless.
    fn coldest(&self) -> Option<Coldest> {
        let block = self.blocks.oldest(Hot).or(self.blocks.oldest(Probation))?;
        let age_factor = if self.blocks[block].is_reused { 1 } else { UNUSED_AGE_FACTOR };
        // Were it one queue, a block would stay this many times as long as it stays on probation.
        let turnover = total(self.weights) / self.weights[Probation].max(1);
        let victim_age_limit = turnover.saturating_mul(MOST_TURNOVERS);
        Some(Coldest { block, age_factor, victim_age_limit })
    }

    fn release_memory(&mut self) {
        *self = Self::default();
    }

    fn rename(&mut self, from: BlockId, to: BlockId) -> bool {
        self.blocks.rename(from, to);
        true
    }
}
