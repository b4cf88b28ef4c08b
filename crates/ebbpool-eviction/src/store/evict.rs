//! Giving memory back to the pool.

use std::cell::Cell;

use ebbpool_pool::{Demand, Reclaim};

use super::remove::Unlinked;
use super::{State, Store, backoff};
use crate::order::{Backing, Request, Victims};
use crate::table::{Frozen, Pin};
use crate::tier::DiskCopy;
use crate::{BlockId, Departure, Key, StorageLevel};
use ebbpool_sync::contain;

/// How deep evictions may nest. A listener that inserts into a full cache causes an eviction that
/// calls it again; at this depth its insert is refused, rather than the stack overflowing.
const DEEPEST: u32 = 4;

ebbpool_sync::thread_local! {
    static DEPTH: Cell<u32> = Cell::default();
}

struct Nested;

impl Nested {
    #[inline]
    fn enter() -> Option<Self> {
        DEPTH.with(|depth| {
            (depth.get() < DEEPEST).then(|| {
                depth.update(|depth| depth + 1);
                Self
            })
        })
    }
}

impl Drop for Nested {
    #[inline]
    fn drop(&mut self) {
        DEPTH.with(|depth| depth.update(|depth| depth - 1));
    }
}

enum Victim<K, V> {
    Gone(Unlinked<K, V>),
    /// Still cached, and pinned by us while it is written.
    Unwritten(Pin<K, V>),
}

/// The cache, as one of its own inserts may evict from it.
pub(crate) struct Evicting<'a, K, V> {
    store: &'a Store<K, V>,
    /// Inserts [back off](backoff) from a busy lock; running work does not.
    inserting: bool,
    dataset: Option<u64>,
    replaced: Option<BlockId>,
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    /// Evicts neither blocks of `dataset` nor the block being `replaced`.
    pub(crate) fn excluding(
        &self,
        dataset: Option<u64>,
        replaced: Option<BlockId>,
    ) -> Evicting<'_, K, V> {
        Evicting { store: self, inserting: true, dataset, replaced }
    }

    fn for_others(&self) -> Evicting<'_, K, V> {
        Evicting { inserting: false, ..self.excluding(None, None) }
    }

    #[inline]
    fn select(
        &self,
        state: &mut State<K, V>,
        request: &Request,
        victims: &mut Victims,
    ) -> Result<u64, u64> {
        self.report_all_hits(state);
        state.order.select((&self.table, &state.ids), request, victims)
    }

    /// Returns the bytes freed, which are still charged, and the number of victims: none if the
    /// pool does not confirm them.
    #[inline]
    fn evict_run(
        &self,
        request: &Request,
        demand: &mut Demand<'_>,
        inserting: bool,
    ) -> Result<(u64, u64), u64> {
        let mut state = if inserting { backoff::lock(&self.state) } else { self.state.lock() };
        state.order.check_last_refusal(request)?;
        let mut victims = Victims::new();
        let bytes = self.select(&mut state, request, &mut victims)?;
        if !demand.confirm(bytes) {
            state.order.unfreeze(&self.table, &mut victims);
            return Ok((0, 0));
        }
        let mut run = victims.drain(..);
        let first = run.next().expect("a request is for at least a byte");
        // Most runs are one block, and allocate nothing.
        let (first, mut rest) = (self.evict_frozen(&mut state, first), Vec::new());
        for frozen in run {
            rest.push(self.evict_frozen(&mut state, frozen));
        }
        drop(state);

        let blocks = 1 + rest.len() as u64;
        let freed = self.free(first);
        Ok((rest.into_iter().fold(freed, |freed, victim| freed + self.free(victim)), blocks))
    }

    #[inline]
    fn free(&self, victim: Victim<K, V>) -> u64 {
        match victim {
            Victim::Gone(block) => self.dispose(block),
            Victim::Unwritten(pin) => self.write_out(pin),
        }
    }

    #[inline]
    fn evict_frozen(&self, state: &mut State<K, V>, frozen: Frozen) -> Victim<K, V> {
        let block = frozen.id();
        if state.order.backing(block) == Backing::Unwritten {
            state.order.start_writing(block);
            self.table.unfreeze(frozen);
            Victim::Unwritten(self.table.pin(&state.ids, block))
        } else {
            let invalidated = self.invalidate_frozen(state, frozen, Departure::Evicted);
            Victim::Gone(self.unlink(state, invalidated))
        }
    }

    /// Moves a victim to disk, or drops it if that fails. Returns the bytes freed, which are none
    /// if a reader has pinned it in the meantime.
    #[cold]
    fn write_out(&self, pin: Pin<K, V>) -> u64 {
        let (block, (key, value), header) = (pin.id(), pin.content(), pin.header());
        let write = || {
            let part = self.tier().ok()?.write(value, header.weight()).ok()?;
            Some(DiskCopy::whole(key.clone(), header.hash(), StorageLevel::MemoryAndDisk, part))
        };
        let copy = contain(write).flatten();

        let mut state = self.state.lock();
        if !header.is_live() {
            // The key was removed or replaced during the write, and must not come back from disk.
            drop(state);
            contain(|| drop(copy));
            return self.unpin(pin);
        }
        let backing = if copy.is_some() { Backing::Written } else { Backing::None };
        copy.into_iter().for_each(|copy| state.disk_index.add(copy));
        self.table.unpin(&mut state.ids, pin);
        match self.table.freeze(&state.ids, block, false) {
            Ok(frozen) => {
                let invalidated = self.invalidate_frozen(&mut state, frozen, Departure::Evicted);
                let unlinked = self.unlink(&mut state, invalidated);
                drop(state);
                self.dispose(unlinked)
            }
            Err(_) => {
                state.order.stay(block, self.table.header(block), backing);
                0
            }
        }
    }
}

impl<K: Key, V: Send + Sync + 'static> Evicting<'_, K, V> {
    fn request(&self, demand: &Demand<'_>) -> Request {
        let Self { dataset, replaced, .. } = *self;
        Request { bytes: demand.bytes(), may_write: demand.may_write(), dataset, replaced }
    }
}

impl<K: Key, V: Send + Sync + 'static> Reclaim for Evicting<'_, K, V> {
    fn evictable(&self, demand: &Demand<'_>) -> u64 {
        let Some(_nested) = Nested::enter() else { return 0 };
        let mut state = self.store.state.lock();
        let (request, mut victims) = (self.request(demand), Victims::new());
        let evictable = state.order.sample(&self.store.table, &request);
        if evictable.at_least < request.bytes {
            if let Err(exactly) = self.store.select(&mut state, &request, &mut victims) {
                return exactly;
            }
            state.order.unfreeze(&self.store.table, &mut victims);
        }
        evictable.about.max(request.bytes)
    }

    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64> {
        let _nested = Nested::enter().ok_or(0_u64)?;
        let mut request = self.request(demand);
        // One round is enough, unless a victim is pinned while it is written to disk.
        while request.bytes > 0 {
            let (freed, blocks) = self.store.evict_run(&request, demand, self.inserting)?;
            if blocks == 0 {
                break;
            }
            demand.repay(freed, blocks);
            request.bytes = request.bytes.saturating_sub(freed);
        }
        Ok(())
    }
}

impl<K: Key, V: Send + Sync + 'static> Reclaim for Store<K, V> {
    fn evictable(&self, demand: &Demand<'_>) -> u64 {
        self.for_others().evictable(demand)
    }

    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64> {
        self.for_others().evict(demand)
    }
}
