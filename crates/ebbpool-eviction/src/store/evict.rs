//! Giving memory back to the pool.

use std::ops::ControlFlow::{self, Break, Continue};

use ebbpool_pool::{Demand, Reclaim};
use ebbpool_sync::{MutexGuard, contain};

use super::lock::Manner;
use super::nesting::Nested;
use super::remove::Unlinked;
use super::{Copies, State, Store, drop_copies};
use crate::order::{BATCH, Backing, Request, Selection, Victims};
use crate::table::{Frozen, Pin};
use crate::{BlockId, Departure, Key};

enum Victim<K, V> {
    Gone(Unlinked<K, V>),
    /// Still cached, and pinned by us while it is written.
    Unwritten(Pin<K, V>),
}

/// The cache, as one of its own inserts may evict from it.
pub(crate) struct Evicting<'a, K, V> {
    store: &'a Store<K, V>,
    /// Whether a block is about to be stored, for which the tables are kept.
    is_for_write: bool,
    dataset: Option<u64>,
    replaced: Option<BlockId>,
}

/// One call of [`Reclaim::evict`], which may take many batches.
struct Eviction<'a, 'b, K, V> {
    store: &'a Store<K, V>,
    demand: &'a mut Demand<'b>,
    /// What is still needed.
    request: Request,
    manner: Manner,
    /// Whether a count has shown that there is enough, so that it may go ahead a batch at a time.
    is_counted: bool,
    departures: u64,
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    /// Evicts neither blocks of `dataset` nor the block being `replaced`.
    pub(crate) fn excluding(
        &self,
        dataset: Option<u64>,
        replaced: Option<BlockId>,
    ) -> Evicting<'_, K, V> {
        Evicting { store: self, is_for_write: true, dataset, replaced }
    }

    #[inline]
    fn shares_pool(&self) -> bool {
        self.account.now() > 0
    }

    fn for_others(&self) -> Evicting<'_, K, V> {
        Evicting { is_for_write: false, ..self.excluding(None, None) }
    }

    #[inline]
    pub(super) fn select(
        &self,
        state: &mut State<K, V>,
        request: (&Request, bool),
        victims: &mut Victims,
    ) -> Selection {
        self.report_all_hits(state);
        state.order.select((&self.table, &state.ids), request, victims)
    }

    /// Spares the last of several victims if it is most of their `bytes`, since another cache may
    /// have colder ones. Returns the bytes spared.
    #[inline]
    fn spare_heavy_last(&self, state: &mut State<K, V>, bytes: u64, victims: &mut Victims) -> u64 {
        let State { order, ids, .. } = state;
        let [_, .., last] = &victims[..] else { return 0 };
        let weight = self.table.header(ids, last.id()).weight();
        if !self.shares_pool() || weight <= bytes / 2 || weight == bytes {
            return 0;
        }
        order.unfreeze((&self.table, ids), &mut victims.pop().into_iter().collect());
        weight
    }

    /// Evicts `victims`, and returns the bytes freed, which are still charged. It calls `then` just
    /// before it releases the lock.
    #[inline]
    pub(super) fn evict_all(
        &self,
        mut state: MutexGuard<'_, State<K, V>>,
        victims: &mut Victims,
        may_write: bool,
        then: impl FnOnce(&mut State<K, V>),
    ) -> u64 {
        // Most runs are one block, and allocate nothing.
        if victims.len() == 1 {
            let victim = self.evict_frozen(&mut state, victims.swap_remove(0), may_write);
            then(&mut state);
            drop(state);
            return self.free(victim);
        }
        let evict = |frozen| self.evict_frozen(&mut state, frozen, may_write);
        let run: Vec<_> = victims.drain(..).map(evict).collect();
        then(&mut state);
        drop(state);
        run.into_iter().map(|victim| self.free(victim)).sum()
    }

    #[inline]
    fn free(&self, victim: Victim<K, V>) -> u64 {
        match victim {
            Victim::Gone(block) => self.dispose(block),
            Victim::Unwritten(pin) => self.write_out(pin),
        }
    }

    #[inline(always)]
    fn evict_frozen(
        &self,
        state: &mut State<K, V>,
        frozen: Frozen,
        may_write: bool,
    ) -> Victim<K, V> {
        let block = frozen.id();
        if !may_write && state.order.backing(block) != Backing::None {
            self.expect_drops(state, self.table.header(&state.ids, block).weight());
        }
        if self.needs_write(state, block) && may_write {
            state.order.start_writing(block);
            self.table.unfreeze(&state.ids, frozen);
            Victim::Unwritten(self.table.pin(&state.ids, block))
        } else {
            Victim::Gone(self.unlink_victim(state, frozen))
        }
    }

    /// Its copy, if it has one, takes over what is left of its lifetime.
    #[inline(always)]
    fn unlink_victim(&self, state: &mut State<K, V>, frozen: Frozen) -> Unlinked<K, V> {
        let hash = self.table.header(&state.ids, frozen.id()).hash();
        let lifetime = self.table.lifetime(&state.ids, frozen.id()).map(|lifetime| lifetime.get());
        let invalidated = self.invalidate_frozen(state, frozen, Departure::Evicted);
        let unlinked = self.unlink(state, invalidated);
        if let Some(lifetime) = lifetime
            && let Some(copy) = state.copy_of(hash, &unlinked)
        {
            copy.lifetime().inspect(|of_copy| of_copy.set(lifetime));
        }
        unlinked
    }

    /// Moves a victim to disk, or drops it if that fails. Returns the bytes freed, which are none
    /// if a reader has pinned it in the meantime.
    #[cold]
    fn write_out(&self, pin: Pin<K, V>) -> u64 {
        self.expire_copies();
        let (block, weight, copy) = (pin.id(), pin.header().weight(), self.write_resident(&pin));

        let mut state = self.state.lock();
        if !pin.header().is_live() {
            // The key was removed or replaced during the write, and must not come back from disk.
            drop(state);
            contain(|| drop(copy));
            return self.unpin(pin);
        }
        let mut gone = Copies::new();
        if let Some(copy) = copy {
            self.add_copy(&mut state, copy, Some(block), &mut gone);
        }
        self.table.unpin(&mut state.ids, pin);
        let frozen = self.table.freeze(&state.ids, block, false).ok();
        let unlinked = frozen.map(|frozen| self.unlink_victim(&mut state, frozen));
        let freed = if unlinked.is_some() {
            weight
        } else {
            let State { order, ids, .. } = &mut *state;
            order.stay(block, self.table.header(ids, block));
            0
        };
        let paid = self.settle_index_with_victim(&mut state, freed, &mut gone);
        drop(state);
        drop_copies(gone);
        unlinked.map_or(0, |unlinked| self.dispose(unlinked) - paid)
    }
}

impl<K: Key, V: Send + Sync + 'static> Eviction<'_, '_, K, V> {
    /// One batch is enough, unless the request is large, a victim is pinned while it is written to
    /// disk or pays for its place in the disk's index, or the blocks in memory are too few.
    #[inline]
    fn run(&mut self) -> Result<(), u64> {
        if let Some(now) = self.store.now_if_due() {
            let (wanted, mut is_due) = (self.request.bytes, true);
            while is_due && self.request.bytes > 0 {
                let expired = self.store.expire(now, BATCH, self.request.bytes);
                self.repay(expired.bytes, expired.blocks);
                is_due = expired.has_more && expired.blocks > 0;
            }
            if self.request.bytes < wanted && self.store.shares_pool() {
                // Another cache may have expired blocks too.
                return Ok(());
            }
        }
        while self.request.bytes > 0 {
            let flow = self.evict_batch().or_else(|found| self.shrink_index(found))?;
            if flow.is_break() {
                break;
            }
            self.manner = Manner::AfterOthers;
        }
        Ok(())
    }

    /// Breaks if the pool does not confirm the victims, or should choose among its caches again. The
    /// error is all that is evictable in memory.
    #[inline]
    fn evict_batch(&mut self) -> Result<ControlFlow<()>, u64> {
        let (store, request) = (self.store, &self.request);
        let mut state = store.state.lock_as(self.manner);
        let limit = state.order.limit(request);
        if limit < request.bytes {
            return Err(limit);
        }
        let (mut victims, mut flow) = (Victims::new(), Continue(()));
        let bytes = match store.select(&mut state, (request, true), &mut victims) {
            Selection::Short(found) => return Err(found),
            Selection::Covered(bytes) => {
                let spared = store.spare_heavy_last(&mut state, bytes, &mut victims);
                if spared > 0 {
                    flow = Break(());
                }
                bytes - spared
            }
            Selection::Partial { bytes, .. } if self.is_counted => bytes,
            Selection::Partial { .. } => {
                let State { order, ids, .. } = &mut *state;
                order.unfreeze((&store.table, ids), &mut victims);
                drop(state);
                let found = store.evictable_bytes(request);
                self.is_counted = true;
                return if found < request.bytes { Err(found) } else { Ok(Continue(())) };
            }
        };
        if !self.demand.confirm(bytes) {
            let State { order, ids, .. } = &mut *state;
            order.unfreeze((&store.table, ids), &mut victims);
            return Ok(Break(()));
        }
        let blocks = victims.len() as u64;
        let freed = store.evict_all(state, &mut victims, self.demand.may_write(), |_| {});
        self.repay(freed, blocks);
        Ok(flow)
    }

    /// Takes from the disk's index what the `found` bytes in memory leave missing.
    #[cold]
    fn shrink_index(&mut self, found: u64) -> Result<ControlFlow<()>, u64> {
        let missing = self.request.bytes - found;
        let freed = self.store.shrink_index(missing, &self.request, self.demand);
        let freed = freed.map_err(|index| found + index)?;
        self.repay(freed, 0);
        Ok(if freed == 0 { Break(()) } else { Continue(()) })
    }

    #[inline]
    fn repay(&mut self, bytes: u64, blocks: u64) {
        self.demand.repay(bytes, blocks);
        self.request.bytes = self.request.bytes.saturating_sub(bytes);
        self.departures += blocks;
    }
}

impl<K: Key, V: Send + Sync + 'static> Evicting<'_, K, V> {
    fn request(&self, demand: &Demand<'_>) -> Request {
        let Self { dataset, replaced, .. } = *self;
        Request { bytes: demand.bytes(), dataset, replaced }
    }
}

impl<K: Key, V: Send + Sync + 'static> Reclaim for Evicting<'_, K, V> {
    fn evictable(&self, demand: &Demand<'_>) -> u64 {
        let request = self.request(demand);
        let in_memory = self.store.evictable_bytes(&request);
        if in_memory >= request.bytes || !self.store.has_disk() {
            return in_memory;
        }
        in_memory + self.store.state.lock().evictable_index_bytes(&request)
    }

    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64> {
        let _nested = Nested::enter().ok_or(0_u64)?;
        let (store, request, manner) = (self.store, self.request(demand), Manner::Plain);
        let (is_counted, departures) = Default::default();
        let mut eviction = Eviction { store, demand, request, manner, is_counted, departures };
        let outcome = eviction.run();
        if self.is_for_write {
            store.compact_for_write(eviction.departures, self.replaced);
        } else {
            store.compact(eviction.departures);
        }
        outcome
    }

    fn coldest(&self) -> Option<u64> {
        let Self { store, dataset, replaced, .. } = *self;
        Some(store.coldest(&Request { bytes: 1, dataset, replaced }))
    }
}

impl<K: Key, V: Send + Sync + 'static> Reclaim for Store<K, V> {
    fn evictable(&self, demand: &Demand<'_>) -> u64 {
        self.for_others().evictable(demand)
    }

    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64> {
        self.for_others().evict(demand)
    }

    fn coldest(&self) -> Option<u64> {
        self.for_others().coldest()
    }
}
