use std::hint::black_box;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use lru::LruCache;
use slab::Slab;

use super::{BlockId, BlockInfo, BlockMap, Departure, Evictor};

/// The most blocks in a segment: as many as a hash table of 2¹⁵ buckets holds. It bounds the time
/// that rehashing takes.
const SEGMENT: usize = 7 << 12;
const LIMIT: NonZeroUsize = NonZeroUsize::new(SEGMENT).unwrap();
/// A segment this small keeps its table.
const SMALL_SEGMENT: usize = 7 << 3;
/// The most hits that are put off. It bounds the time that catching up takes.
const BACKLOG: usize = 1 << 14;
/// How many hits are applied together.
const GROUP: usize = u64::BITS as usize;
/// Stands in an entry whose block has left.
const VACANT: BlockId = BlockId::new(u32::MAX);

/// Evicts the least recently used block, as Spark does. The order is exact with one thread.
#[derive(Debug)]
pub struct Lru {
    /// A list, from `oldest` to `newest`. A block that is inserted or hit joins the newest.
    segments: Slab<Segment>,
    oldest: u32,
    newest: u32,
    places: BlockMap<Place>,
    blocks: usize,
    last_key: u32,
    /// An entry of the newest segment that is `VACANT`. A cache soon needs another, and moving an
    /// entry is much cheaper than freeing one and making another.
    vacant: Option<u32>,
    /// Hits that the segments do not show yet. Only a block's last hit matters, so putting them off
    /// until the order is needed spares most of the moves.
    backlog: Vec<BlockId>,
}

#[derive(Debug)]
struct Segment {
    /// Its keys are arbitrary, so that a block can change its id and keep its place.
    order: LruCache<u32, BlockId>,
    /// The entries that its table has room for, which `LruCache` does not tell.
    capacity: usize,
    older: Option<u32>,
    newer: Option<u32>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Place {
    segment: u32,
    key: u32,
}

impl Segment {
    fn first() -> Self {
        Self { order: LruCache::unbounded(), capacity: SMALL_SEGMENT, older: None, newer: None }
    }

    /// The cache is large, so the segment's table is made at its full size.
    fn after(older: u32) -> Self {
        Self { order: LruCache::new(LIMIT), capacity: SEGMENT, older: Some(older), newer: None }
    }

    /// Shrinks the table once half of it would do, with some room to spare.
    #[inline]
    fn trim(&mut self) {
        while self.capacity > SMALL_SEGMENT && self.order.len() < self.capacity / 16 * 7 {
            // `resize` shrinks the table when it lowers the limit.
            self.order.resize(NonZeroUsize::MAX);
            self.order.resize(LIMIT);
            self.capacity /= 2;
        }
    }
}

impl Lru {
    #[inline]
    fn segment(&mut self, segment: u32) -> &mut Segment {
        &mut self.segments[segment as usize]
    }

    /// Makes a block that is in no segment the most recently used.
    #[inline]
    fn push(&mut self, block: BlockId) {
        let key = match self.vacant.take() {
            Some(key) => {
                *self.segment(self.newest).order.get_mut(&key).expect("it was kept") = block;
                key
            }
            None => self.add_entry(block),
        };
        self.places.insert(block, Place { segment: self.newest, key });
    }

    fn add_entry(&mut self, block: BlockId) -> u32 {
        if self.segment(self.newest).order.len() == SEGMENT {
            let newer = self.segments.insert(Segment::after(self.newest)) as u32;
            self.segment(self.newest).newer = Some(newer);
            self.newest = newer;
        }
        let segment = &mut self.segments[self.newest as usize];
        if segment.order.len() == segment.capacity {
            segment.capacity *= 2;
        }
        // A key can be in use only once the count has wrapped.
        loop {
            self.last_key = self.last_key.wrapping_add(1);
            if *segment.order.get_or_insert(self.last_key, || block) == block {
                return self.last_key;
            }
        }
    }

    #[inline]
    fn take_out(&mut self, Place { segment: at, key }: Place) {
        let segment = &mut self.segments[at as usize];
        if at == self.newest && self.vacant.is_none() {
            *segment.order.peek_mut(&key).expect("the block is tracked") = VACANT;
            self.vacant = Some(key);
            return;
        }
        segment.order.pop(&key);
        segment.trim();
        if let Segment { older, newer: Some(newer), .. } = *segment
            && segment.order.is_empty()
        {
            self.segments.remove(at as usize);
            self.segment(newer).older = older;
            match older {
                Some(older) => self.segment(older).newer = Some(newer),
                None => self.oldest = newer,
            }
        }
    }

    #[inline]
    fn catch_up(&mut self) {
        if !self.backlog.is_empty() {
            self.apply_backlog();
        }
    }

    fn apply_backlog(&mut self) {
        let mut backlog = std::mem::take(&mut self.backlog);
        if backlog.len() < GROUP {
            backlog.iter().for_each(|&block| self.promote(block));
        } else {
            self.promote_last_hits(&backlog);
        }
        backlog.clear();
        backlog.shrink_to(self.longest_backlog());
        self.backlog = backlog;
    }

    /// Passes over most hits on a block that is hit again later.
    fn promote_last_hits(&mut self, hits: &[BlockId]) {
        // For the blocks whose ids end in the same bits, where the last hit on any of them is.
        let mut last = vec![0_u16; hits.len().next_power_of_two()];
        let mask = last.len() - 1;
        hits.iter().enumerate().for_each(|(at, block)| last[block.index() & mask] = at as u16);

        for (group, first) in hits.chunks(GROUP).zip((0..).step_by(GROUP)) {
            // Without a branch, which the processor could not predict.
            let kept = group.iter().enumerate().fold(0, |kept, (at, &block)| {
                let last = usize::from(last[block.index() & mask]);
                kept | u64::from((last == first + at) | (hits[last] != block)) << at
            });
            let blocks = || BlockId::in_mask(0, kept).map(|at| group[at.index()]);
            if self.oldest != self.newest {
                // Reading a large cache's entries first lets the processor's cache misses overlap.
                for Place { segment, key } in blocks().map(|block| self.places[block]) {
                    black_box(self.segments[segment as usize].order.contains(&key));
                }
            }
            blocks().for_each(|block| self.promote(block));
        }
    }

    #[inline]
    fn promote(&mut self, block: BlockId) {
        let place = self.places[block];
        if place.segment == self.newest {
            self.segment(place.segment).order.promote(&place.key);
        } else {
            self.take_out(place);
            self.push(block);
        }
    }

    /// In proportion to the blocks, so that a small cache stays small.
    #[inline]
    fn longest_backlog(&self) -> usize {
        (2 * self.blocks).next_power_of_two().min(BACKLOG)
    }
}

impl Default for Lru {
    fn default() -> Self {
        let mut segments = Slab::with_capacity(1);
        let first = segments.insert(Segment::first()) as u32;
        let (places, blocks, last_key, vacant, backlog) = Default::default();
        Self { segments, oldest: first, newest: first, places, blocks, last_key, vacant, backlog }
    }
}

impl Evictor for Lru {
    fn insert(&mut self, block: BlockId, _: BlockInfo) {
        self.catch_up();
        self.blocks += 1;
        self.push(block);
    }

    fn touch(&mut self, block: BlockId) {
        self.touch_all(&[block]);
    }

    fn touch_all(&mut self, blocks: &[BlockId]) {
        for blocks in blocks.chunks(GROUP) {
            if self.backlog.len() + blocks.len() > self.longest_backlog() {
                self.catch_up();
            }
            self.backlog.extend_from_slice(blocks);
        }
    }

    fn remove(&mut self, block: BlockId, _: Departure) {
        self.catch_up();
        self.blocks -= 1;
        let place = self.places.remove(block);
        self.take_out(place);
        if self.blocks == 0 {
            self.backlog = Vec::new();
        }
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        self.catch_up();
        let segment = |at: u32| &self.segments[at as usize];
        let segments =
            std::iter::successors(Some(segment(self.oldest)), |it| it.newer.map(segment));
        let blocks = segments.flat_map(|segment| segment.order.iter().rev());
        let _ =
            blocks.map(|(_, &block)| block).filter(|&block| block != VACANT).try_for_each(offer);
    }

    fn rename(&mut self, from: BlockId, to: BlockId) -> bool {
        self.catch_up();
        self.places.rename(from, to);
        let Place { segment, key } = self.places[to];
        *self.segment(segment).order.peek_mut(&key).expect("the block is tracked") = to;
        true
    }
}
