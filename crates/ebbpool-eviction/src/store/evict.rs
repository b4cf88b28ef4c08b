//! Giving memory back to the pool.

use std::cell::Cell;

use ebbpool_pool::{Demand, Reclaim};
use smallvec::SmallVec;

use super::remove::Departed;
use super::{State, Store};
use crate::contain::contain;
use crate::order::{Backing, Request, Victims};
use crate::table::{Claim, Pin, Retired};
use crate::tier::DiskCopy;
use crate::{BlockId, Departure, Key, StorageLevel};

/// How deep evictions may nest. A listener that inserts into a full cache causes an eviction that
/// calls it again; at this depth its insert is refused, rather than the stack overflowing.
const DEEPEST: u32 = 4;

ebbpool_sync::thread_local! {
    static DEPTH: Cell<u32> = Cell::default();
}

/// Tells this thread from every other that is running.
pub(crate) fn thread_id() -> usize {
    DEPTH.with(|depth| std::ptr::from_ref(depth).addr())
}

struct Nested;

impl Nested {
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
    fn drop(&mut self) {
        DEPTH.with(|depth| depth.update(|depth| depth - 1));
    }
}

enum Victim<K, V> {
    Gone(Departed<K, V>),
    /// Still cached, and pinned by us while it is written.
    Unwritten(Pin<K, V>),
}

/// The cache, as one of its own inserts may evict from it.
pub(crate) struct Evicting<'a, K, V> {
    store: &'a Store<K, V>,
    dataset: Option<u64>,
    replaced: Option<BlockId>,
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    /// Evicts neither blocks of `dataset` nor the block being `replaced`.
    pub(crate) fn sparing(
        &self,
        dataset: Option<u64>,
        replaced: Option<BlockId>,
    ) -> Evicting<'_, K, V> {
        Evicting { store: self, dataset, replaced }
    }

    fn select(&self, state: &mut State<K, V>, request: &Request) -> Result<Victims, u64> {
        self.report_all_hits(state);
        state.order.select(&self.table, &state.ids, request)
    }

    /// Returns the bytes freed, which are still charged, and the number of victims.
    fn evict_run(&self, request: &Request) -> Result<(u64, u64), u64> {
        let mut state = self.state.lock();
        let claims = self.select(&mut state, request)?.claims;
        let mut victims = SmallVec::<[_; 2]>::with_capacity(claims.len());
        for claim in claims {
            victims.push(self.evict_claimed(&mut state, claim));
        }
        drop(state);

        let blocks = victims.len() as u64;
        let free = |victim| match victim {
            Victim::Gone(block) => self.dispose(block),
            Victim::Unwritten(pin) => self.write_out(pin),
        };
        Ok((victims.into_iter().map(free).sum(), blocks))
    }

    fn evict_claimed(&self, state: &mut State<K, V>, claim: Claim) -> Victim<K, V> {
        let block = claim.id();
        if state.order.backing(block) == Backing::Unwritten {
            state.order.start_leaving(block);
            self.table.unclaim(claim);
            Victim::Unwritten(self.table.pin_id(&state.ids, block))
        } else {
            let leaving = self.withdraw(state, Retired::Claimed(claim), Departure::Evicted);
            Victim::Gone(self.unlink(state, leaving))
        }
    }

    /// Moves a victim to disk, or drops it if that fails. Returns the bytes freed, which are none
    /// if a reader has pinned it in the meantime.
    #[cold]
    fn write_out(&self, pin: Pin<K, V>) -> u64 {
        let ((key, value), header) = (pin.content(), pin.header());
        let write = || {
            let part = self.tier().ok()?.write(value, header.weight()).ok()?;
            Some(DiskCopy::whole(key.clone(), header.tag(), StorageLevel::MemoryAndDisk, part))
        };
        let mut copy = contain(write).flatten();

        let mut state = self.state.lock();
        // A key that was removed or replaced during the write must not come back from disk.
        let departed = header.is_live().then(|| {
            copy.take().into_iter().for_each(|copy| state.shelf.add(copy));
            let leaving = self.retire(&mut state, pin.id(), Departure::Evicted);
            self.unlink(&mut state, leaving)
        });
        drop(state);

        contain(|| drop(copy));
        let freed = departed.map_or(0, |block| self.dispose(block));
        freed + self.unpin(pin)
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
        match self.store.select(&mut state, &self.request(demand)) {
            Ok(victims) => {
                state.order.spare(&self.store.table, victims);
                state.order.bytes
            }
            Err(evictable) => evictable,
        }
    }

    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64> {
        let _nested = Nested::enter().ok_or(0_u64)?;
        let mut request = self.request(demand);
        // One round is enough, unless a victim is pinned while it is written to disk.
        while request.bytes > 0 {
            let (freed, blocks) = self.store.evict_run(&request)?;
            demand.repay(freed, blocks);
            request.bytes = request.bytes.saturating_sub(freed);
        }
        Ok(())
    }
}

impl<K: Key, V: Send + Sync + 'static> Reclaim for Store<K, V> {
    fn evictable(&self, demand: &Demand<'_>) -> u64 {
        self.sparing(None, None).evictable(demand)
    }

    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64> {
        self.sparing(None, None).evict(demand)
    }
}
