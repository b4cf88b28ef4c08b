use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use lru::LruCache;
use slab::Slab;

use super::{BlockId, BlockInfo, BlockMap, Departure, Evictor};

/// The most blocks in a segment: as many as a hash table of 2¹⁵ buckets holds. It bounds the time
/// that rehashing takes.
const SEGMENT: usize = 7 << 12;
/// A segment this small keeps its table.
const SMALL_SEGMENT: usize = 64;
/// The most hits that are put off. It bounds the time that catching up takes.
const BACKLOG: usize = 1 << 14;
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
    /// The most entries that its table has had to hold.
    peak: usize,
    older: Option<u32>,
    newer: Option<u32>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Place {
    segment: u32,
    key: u32,
    /// Where the block comes last in the backlog, if it is there.
    last_hit: u16,
}

impl Segment {
    fn after(older: Option<u32>) -> Self {
        Self { order: LruCache::unbounded(), peak: 0, older, newer: None }
    }

    /// Shrinks the table once half of it would do.
    #[inline]
    fn trim(&mut self) {
        let len = self.order.len();
        if self.peak > SMALL_SEGMENT && len < self.peak / 2 {
            // `resize` shrinks the table, but only if it is given a new limit.
            self.order.resize(NonZeroUsize::MIN.saturating_add(SEGMENT));
            self.order.resize(NonZeroUsize::MAX);
            self.peak = len;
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
        self.places.insert(block, Place { segment: self.newest, key, last_hit: 0 });
    }

    fn add_entry(&mut self, block: BlockId) -> u32 {
        if self.segment(self.newest).order.len() == SEGMENT {
            let newer = self.segments.insert(Segment::after(Some(self.newest))) as u32;
            self.segment(self.newest).newer = Some(newer);
            self.newest = newer;
        }
        let segment = &mut self.segments[self.newest as usize];
        segment.peak = segment.peak.max(segment.order.len() + 1);
        // A key can be in use only once the count has wrapped.
        loop {
            self.last_key = self.last_key.wrapping_add(1);
            if *segment.order.get_or_insert(self.last_key, || block) == block {
                return self.last_key;
            }
        }
    }

    #[inline]
    fn take_out(&mut self, Place { segment: at, key, .. }: Place) {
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
            kept += usize::from(usize::from(self.places[block].last_hit) == at);
        }
        for &block in &backlog[..kept] {
            let place = self.places[block];
            if place.segment == self.newest {
                self.segment(place.segment).order.promote(&place.key);
            } else {
                self.take_out(place);
                self.push(block);
            }
        }
        backlog.clear();
        backlog.shrink_to(self.longest_backlog());
        self.backlog = backlog;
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
        let first = segments.insert(Segment::after(None)) as u32;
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
        self.places[block].last_hit = self.backlog.len() as u16;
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
        let Place { segment, key, .. } = self.places[to];
        *self.segment(segment).order.peek_mut(&key).expect("the block is tracked") = to;
        true
    }
}
