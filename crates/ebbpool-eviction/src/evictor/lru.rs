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
const GROUP: usize = 32;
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
    /// For each block in `backlog`, where it comes last.
    last_hits: BlockMap<u16>,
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
        // Without a branch, which the processor could not predict.
        let mut kept = 0;
        for at in 0..backlog.len() {
            let block = backlog[at];
            backlog[kept] = block;
            kept += usize::from(usize::from(self.last_hits[block]) == at);
        }
        backlog[..kept].chunks(GROUP).for_each(|blocks| self.promote(blocks));
        backlog.clear();
        backlog.shrink_to(self.longest_backlog());
        self.backlog = backlog;
    }

    /// Makes different blocks the most recently used, in order. Each step is done for all of them
    /// before the next, so that the processor's cache misses overlap.
    fn promote(&mut self, blocks: &[BlockId]) {
        let mut places = [Place::default(); GROUP];
        blocks.iter().zip(&mut places).for_each(|(&block, place)| *place = self.places[block]);
        if self.oldest != self.newest {
            for place in &places[..blocks.len()] {
                black_box(self.segments[place.segment as usize].order.contains(&place.key));
            }
        }
        for (&block, place) in blocks.iter().zip(places) {
            if place.segment == self.newest {
                self.segment(place.segment).order.promote(&place.key);
            } else {
                self.take_out(place);
                self.push(block);
            }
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
        let (places, blocks, last_key, vacant, backlog, last_hits) = Default::default();
        Self {
            segments,
            oldest: first,
            newest: first,
            places,
            blocks,
            last_key,
            vacant,
            backlog,
            last_hits,
        }
    }
}

impl Evictor for Lru {
    fn insert(&mut self, block: BlockId, _: BlockInfo) {
        self.catch_up();
        self.blocks += 1;
        self.last_hits.insert(block, 0);
        self.push(block);
    }

    #[inline]
    fn touch(&mut self, block: BlockId) {
        self.last_hits[block] = self.backlog.len() as u16;
        self.backlog.push(block);
        if self.backlog.len() == self.backlog.capacity()
            && self.backlog.len() >= self.longest_backlog()
        {
            self.apply_backlog();
        }
    }

    fn remove(&mut self, block: BlockId, _: Departure) {
        self.catch_up();
        self.blocks -= 1;
        self.last_hits.remove(block);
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
        self.last_hits.rename(from, to);
        let Place { segment, key } = self.places[to];
        *self.segment(segment).order.peek_mut(&key).expect("the block is tracked") = to;
        true
    }
}
