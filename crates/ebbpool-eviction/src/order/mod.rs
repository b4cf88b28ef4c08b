//! The cache's side of the [`Evictor`] contract: what is tracked, and what happens if it is broken.

mod parked;
mod sample;
mod select;

use self::parked::{Group, Parked};
pub(crate) use self::select::{Request, Victims};
use crate::table::{Header, Table};
use crate::{BlockId, BlockInfo, Clock, Departure, Evictor};
use ebbpool_sync::contain;

/// What evicting a block does about the disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Backing {
    /// The block is dropped.
    #[default]
    None,
    /// The block is written first.
    Unwritten,
    /// The disk has it already.
    Written,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    /// No cached block has this id.
    #[default]
    Nowhere,
    /// The evictor tracks it.
    Tracked,
    /// The evictor tracks it, and has offered it in the `propose` that is running.
    Offered,
    Parked,
    /// It has been chosen, and stays readable while it is written to disk.
    Writing,
}

#[derive(Debug, Clone, Copy, Default)]
struct Entry {
    place: Place,
    backing: Backing,
}

/// What is known of each block, by id.
#[derive(Debug, Default)]
struct Entries {
    list: Vec<Entry>,
    /// Empty until a block has a dataset.
    datasets: Vec<Option<u64>>,
}

impl Entries {
    #[inline]
    fn place(&self, block: BlockId) -> Place {
        self.list.get(block.index()).map_or(Place::Nowhere, |entry| entry.place)
    }

    #[inline]
    fn put(&mut self, block: BlockId, place: Place) {
        self.list[block.index()].place = place;
    }

    #[inline]
    fn group(&self, block: BlockId) -> Group {
        Group {
            dataset: self.datasets.get(block.index()).copied().flatten(),
            needs_write: self.list[block.index()].backing == Backing::Unwritten,
        }
    }
}

/// Stores `value` at `block`'s index, lengthening the list if need be.
fn set<T: Default>(list: &mut Vec<T>, block: BlockId, value: T) {
    if list.len() <= block.index() {
        list.resize_with(block.index() + 1, T::default);
    }
    list[block.index()] = value;
}

/// Every cached block, in the order in which it would be evicted.
pub(crate) struct Order {
    evictor: Box<dyn Evictor>,
    /// See [`Evictor::defers_hits`].
    pub(crate) defers_hits: bool,
    entries: Entries,
    parked: Parked,
    /// How many blocks the evictor tracks.
    tracked: usize,
    /// The last request that could not be met, with the most that one like it could get. Pins can
    /// only lower that figure, and the unpins that could raise it are watched.
    last_refusal: Option<Request>,
    pub(crate) blocks: u64,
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
            tracked: 0,
            last_refusal: None,
            blocks: 0,
            bytes: 0,
            evictor_faults: 0,
        }
    }

    /// The cached blocks whose index is `first` or more, in order of index.
    pub(crate) fn blocks_from(&self, first: usize) -> impl Iterator<Item = BlockId> {
        let ids = (first..self.entries.list.len()).map(|index| BlockId::new(index as u32));
        ids.filter(|&block| self.entries.place(block) != Place::Nowhere)
    }

    #[inline]
    pub(crate) fn backing(&self, block: BlockId) -> Backing {
        self.entries.list[block.index()].backing
    }

    #[inline]
    pub(crate) fn insert(
        &mut self,
        block: BlockId,
        header: &Header,
        dataset: Option<u64>,
        backing: Backing,
    ) {
        set(&mut self.entries.list, block, Entry { place: Place::Nowhere, backing });
        if dataset.is_some() || block.index() < self.entries.datasets.len() {
            set(&mut self.entries.datasets, block, dataset);
        }
        self.blocks += 1;
        self.bytes += header.weight();
        if let Some(last_refusal) = &mut self.last_refusal {
            last_refusal.bytes = last_refusal.bytes.saturating_add(header.weight());
        }
        self.track(block, header);
    }

    /// Records a hit. The block may have left since.
    #[inline]
    pub(crate) fn touch<K, V>(&mut self, block: BlockId, table: &Table<K, V>) {
        match self.entries.place(block) {
            Place::Tracked => self.call_evictor(|evictor| evictor.touch(block)),
            Place::Parked => self.unpark(block, table.header(block)),
            _ => {}
        }
    }

    /// Notes that a block which was found pinned no longer is, or that a freeze was undone.
    pub(crate) fn available(&mut self, block: BlockId) {
        self.last_refusal = None;
        if self.entries.place(block) == Place::Parked {
            self.parked.enqueue(block, self.entries.group(block));
        }
    }

    /// Keeps a victim from being chosen again while it is written to disk.
    pub(crate) fn start_writing(&mut self, block: BlockId) {
        self.untrack(block, Place::Writing, Departure::Evicted);
    }

    /// Takes back a victim that was pinned while it was written.
    pub(crate) fn stay(&mut self, block: BlockId, header: &Header, backing: Backing) {
        self.entries.list[block.index()].backing = backing;
        self.track(block, header);
    }

    #[inline]
    pub(crate) fn remove(&mut self, block: BlockId, weight: u64, why: Departure) {
        self.blocks -= 1;
        self.bytes -= weight;
        self.untrack(block, Place::Nowhere, why);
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
        let from = self.entries.place(block);
        self.entries.put(block, to);
        match from {
            Place::Tracked => {
                self.tracked -= 1;
                self.call_evictor(|evictor| evictor.remove(block, why));
            }
            Place::Parked => self.parked.remove(block, self.entries.group(block)),
            _ => {}
        }
    }

    /// A block that is not `queued` waits for [`available`](Self::available).
    fn park(&mut self, block: BlockId, queued: bool) {
        self.untrack(block, Place::Parked, Departure::SetAside);
        self.parked.add(block);
        if queued {
            self.parked.enqueue(block, self.entries.group(block));
        }
    }

    fn unpark(&mut self, block: BlockId, header: &Header) {
        self.parked.remove(block, self.entries.group(block));
        self.track(block, header);
    }

    /// Tells the evictor of a change that `entries` already shows.
    #[inline]
    fn call_evictor(&mut self, call: impl FnOnce(&mut dyn Evictor)) {
        if contain(|| call(&mut *self.evictor)).is_none() {
            self.replace_evictor();
        }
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
