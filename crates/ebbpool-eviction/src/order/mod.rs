//! The cache's side of the [`Evictor`] contract: what is tracked, and what happens if it is broken.

mod deadlines;
mod entries;
mod parked;
mod refusal;
mod select;

use ebbpool_sync::contain;

use self::deadlines::Deadlines;
pub(crate) use self::entries::{Backing, Generation};
use self::entries::{Entries, Entry, Place};
use self::parked::Parked;
use self::refusal::LastRefusal;
pub(crate) use self::refusal::Request;
pub(crate) use self::select::{BATCH, Selection, Victims};
use crate::table::{Header, Ids, Table};
use crate::{BlockId, BlockInfo, Clock, Coldest, Departure, Evictor};

/// Every cached block, in the order in which it would be evicted.
pub(crate) struct Order {
    evictor: Box<dyn Evictor>,
    /// See [`Evictor::defers_hits`].
    pub(crate) defers_hits: bool,
    entries: Entries,
    parked: Parked,
    pub(crate) deadlines: Deadlines,
    pub(crate) last_refusal: LastRefusal,
    /// How many blocks the evictor tracks.
    tracked: usize,
    /// Changes whenever an id stops naming a tracked block.
    version: u64,
    /// That of the blocks that are inserted now.
    generation: Generation,
    /// The time, by the pool's count, at which blocks are being inserted or hit.
    pub(crate) now: u64,
    pub(crate) blocks: u64,
    /// How many of them weigh nothing.
    pub(crate) weightless: u64,
    pub(crate) bytes: u64,
    pub(crate) evictor_faults: u64,
}

impl Order {
    pub(crate) fn new(evictor: Box<dyn Evictor>) -> Self {
        Self {
            defers_hits: evictor.defers_hits(),
            evictor,
            entries: Entries::default(),
            parked: Parked::default(),
            deadlines: Deadlines::default(),
            last_refusal: LastRefusal::default(),
            tracked: 0,
            version: 0,
            generation: Generation::default(),
            now: 0,
            blocks: 0,
            weightless: 0,
            bytes: 0,
            evictor_faults: 0,
        }
    }

    /// The cached blocks whose index is `first` or more, in order of index.
    pub(crate) fn blocks_from(&self, first: usize) -> impl Iterator<Item = BlockId> {
        self.entries.list.blocks_from(first)
    }

    #[inline]
    pub(crate) fn backing(&self, block: BlockId) -> Backing {
        self.entries.list[block].backing
    }

    pub(crate) fn set_backing(&mut self, block: BlockId, backing: Backing) {
        self.entries.list[block].backing = backing;
    }

    /// Starts a `clear`, which has to remove every block that [is before](Self::is_before) the result.
    pub(crate) fn next_generation(&mut self) -> Generation {
        self.generation = self.generation.next();
        self.generation
    }

    pub(crate) fn is_before(&self, block: BlockId, generation: Generation) -> bool {
        self.entries.list[block].generation.is_before(generation)
    }

    /// Whether a `clear` that is under way has yet to reach the block.
    pub(crate) fn is_being_cleared(&self, block: BlockId) -> bool {
        self.is_before(block, self.generation)
    }

    #[inline(always)]
    pub(crate) fn insert(
        &mut self,
        block: BlockId,
        header: &Header,
        dataset: Option<u64>,
        backing: Backing,
    ) {
        let weight = header.weight();
        let entry = Entry { place: Place::Nowhere, backing, generation: self.generation };
        self.entries.insert(block, entry, dataset, weight);
        self.count_in(block, weight);
        self.track(block, header);
    }

    /// Evicts a tracked block of `weight`, and inserts the one that has its id now. Neither has a
    /// dataset, a lifetime or a copy on disk.
    #[inline(always)]
    pub(crate) fn swap(&mut self, block: BlockId, weight: u64, info: BlockInfo) {
        self.version += 1;
        self.count_out(weight);
        self.count_in(block, info.weight);
        self.entries.list[block].generation = self.generation;
        self.call_evictor(|evictor| evictor.swap(block, info));
    }

    /// Names the present moment, for [`touch_all`](Self::touch_all).
    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    /// Records hits in order. If they all came `after` a version that still holds, no block has left
    /// since its hit, which spares looking each up.
    pub(crate) fn touch_all<K, V>(
        &mut self,
        blocks: &[BlockId],
        after: Option<u64>,
        table: (&Table<K, V>, &Ids),
    ) {
        let is_unchanged = after == Some(self.version) && self.tracked as u64 == self.blocks;
        if !(is_unchanged
            || blocks.iter().all(|&block| self.entries.place(block) == Place::Tracked))
        {
            return blocks.iter().for_each(|&block| self.touch(block, table));
        }
        self.call_evictor(|evictor| evictor.touch_all(blocks));
        if self.now > 0 {
            let (now, used_at) = (self.now, &mut self.entries.used_at);
            for &block in blocks {
                // Overwriting a time touches one cache line, and inserting it two.
                match used_at.get_mut(block) {
                    Some(time) if *time > 0 => *time = now,
                    _ => used_at.insert(block, now),
                }
            }
        }
    }

    /// Records a hit. The block may have left since.
    #[inline]
    fn touch<K, V>(&mut self, block: BlockId, (table, ids): (&Table<K, V>, &Ids)) {
        match self.entries.place(block) {
            Place::Tracked => self.call_evictor(|evictor| evictor.touch(block)),
            Place::Parked => self.unpark(block, table.header(ids, block)),
            _ => return,
        }
        self.note_use(block);
    }

    /// When the block was last used that shows what the cache is worth, given its next `victim`.
    pub(crate) fn coldest<K, V>(
        &mut self,
        victim: BlockId,
        (table, ids): (&Table<K, V>, &Ids),
    ) -> u64 {
        let named =
            self.call_evictor(|evictor| evictor.coldest()).filter(|&Coldest { block, .. }| {
                self.entries.place(block) == Place::Tracked
                    && !table.header(ids, block).load().is_pinned()
            });
        let age = |block| self.now.saturating_sub(self.entries.used_at.get(block));
        let counted =
            named.map_or(age(victim), |Coldest { block, age_factor, victim_age_limit }| {
                let counted = age(block).max(age(victim)).saturating_mul(age_factor);
                counted.min(age(victim).max(1).saturating_mul(victim_age_limit))
            });
        self.now.saturating_sub(counted)
    }

    /// Notes that a block which was found pinned no longer is, or that a freeze was undone.
    pub(crate) fn available(&mut self, block: BlockId) {
        self.last_refusal.gains.unpins += 1;
        if self.entries.place(block) == Place::Parked {
            self.parked.enqueue(block, self.entries.dataset(block));
        }
    }

    /// Keeps a victim from being chosen again while it is written to disk.
    pub(crate) fn start_writing(&mut self, block: BlockId) {
        self.untrack(block, Place::Writing, Departure::Evicted);
    }

    /// Takes back a victim that was pinned while it was written.
    pub(crate) fn stay(&mut self, block: BlockId, header: &Header) {
        self.track(block, header);
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, block: BlockId, weight: u64, why: Departure) {
        self.count_out(weight);
        self.untrack(block, Place::Nowhere, why);
        self.entries.remove(block, weight);
        self.deadlines.remove(block);
    }

    /// Frees the pages that are kept for the next block. There is no block.
    pub(crate) fn free_tables(&mut self) {
        (self.entries, self.deadlines) = Default::default();
        self.call_evictor(|evictor| evictor.release_memory());
    }

    /// Gives an unpinned block a vacant id, unless the evictor refuses.
    pub(crate) fn rename(&mut self, from: BlockId, to: BlockId) -> bool {
        if self.entries.place(from) == Place::Parked {
            self.parked.rename(from, to, self.entries.dataset(from));
        } else if !self.call_evictor(|evictor| evictor.rename(from, to)) {
            return false;
        }
        self.version += 1;
        self.entries.rename(from, to);
        self.deadlines.rename(from, to);
        true
    }

    #[inline(always)]
    fn count_in(&mut self, block: BlockId, weight: u64) {
        self.note_use(block);
        self.blocks += 1;
        self.weightless += u64::from(weight == 0);
        self.bytes += weight;
        let inserted = &mut self.last_refusal.gains.inserted_bytes;
        *inserted = inserted.wrapping_add(weight);
    }

    #[inline(always)]
    fn count_out(&mut self, weight: u64) {
        self.blocks -= 1;
        self.weightless -= u64::from(weight == 0);
        self.bytes -= weight;
    }

    #[inline]
    fn note_use(&mut self, block: BlockId) {
        if self.now > 0 {
            self.entries.used_at.insert(block, self.now);
        }
    }

    #[inline]
    fn track(&mut self, block: BlockId, header: &Header) {
        self.entries.put(block, Place::Tracked);
        self.tracked += 1;
        let info = BlockInfo::new(header.weight(), header.hash().spread());
        self.call_evictor(|evictor| evictor.insert(block, info));
    }

    #[inline]
    fn untrack(&mut self, block: BlockId, to: Place, why: Departure) {
        self.version += 1;
        let from = self.entries.place(block);
        self.entries.put(block, to);
        match from {
            Place::Tracked => {
                self.tracked -= 1;
                self.call_evictor(|evictor| evictor.remove(block, why));
            }
            Place::Parked => self.parked.remove(block, self.entries.dataset(block)),
            _ => {}
        }
    }

    /// A block that is not `queued` waits for [`available`](Self::available).
    fn park(&mut self, block: BlockId, queued: bool) {
        self.untrack(block, Place::Parked, Departure::SetAside);
        self.parked.add(block);
        if queued {
            self.parked.enqueue(block, self.entries.dataset(block));
        }
    }

    fn unpark(&mut self, block: BlockId, header: &Header) {
        self.parked.remove(block, self.entries.dataset(block));
        self.track(block, header);
    }

    /// If the evictor panics, one that matches `entries` takes its place, and the result is the default.
    #[inline(always)]
    fn call_evictor<R: Default>(&mut self, call: impl FnOnce(&mut dyn Evictor) -> R) -> R {
        contain(|| call(&mut *self.evictor)).unwrap_or_else(|| {
            self.replace_evictor();
            R::default()
        })
    }

    #[cold]
    fn replace_evictor(&mut self) {
        let mut clock = Clock::default();
        for block in
            self.blocks_from(0).filter(|&block| self.entries.place(block) == Place::Tracked)
        {
            clock.insert(block, BlockInfo::new(0, 0));
        }
        let faulty = std::mem::replace(&mut self.evictor, Box::new(clock));
        contain(|| drop(faulty));
        self.evictor_faults += 1;
    }
}
