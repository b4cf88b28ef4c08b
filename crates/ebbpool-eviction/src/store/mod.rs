//! What the clones and handles of one cache share.
//!
//! Hits take no lock. Every change takes the one lock around [`State`], which is held for
//! bookkeeping only: whatever leaves the cache is carried out of the lock before its listener,
//! codec and destructor run, and its bytes are released after that.

mod backoff;
mod evict;
mod flight;
mod handle;
mod insert;
mod lookup;
mod remove;

use std::borrow::Borrow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use ebbpool_pool::{Account, Pool};
use ebbpool_sync::{CachePadded, Mutex};

use self::flight::Flights;
pub(crate) use self::flight::{Entry, FlightId, Waiter};
pub use self::handle::Handle;
pub(crate) use self::insert::{IfPresent, Metadata};
pub use self::remove::Removal;
use crate::hits::HitLogs;
use crate::order::Order;
use crate::table::{Ids, KeyHash, Table};
use crate::tier::{DiskCopy, DiskIndex, Tier};
use crate::{BlockId, CacheError, CacheStats, Departure, Evictor, Key};

pub(crate) type DatasetOf<K> = Box<dyn Fn(&K) -> Option<u64> + Send + Sync>;
pub(crate) type Listener<K, V> = Box<dyn Fn(&K, &V, Departure) + Send + Sync>;

/// The user's code, apart from the evictor. None of it runs under the lock.
pub(crate) struct Hooks<K, V> {
    pub(crate) dataset_of: Option<DatasetOf<K>>,
    pub(crate) listener: Option<Listener<K, V>>,
    pub(crate) tier: Option<Tier<V>>,
}

pub(crate) struct Store<K, V> {
    pub(crate) table: Table<K, V>,
    pub(crate) state: CachePadded<Mutex<State<K, V>>>,
    pub(crate) account: Arc<Account>,
    pub(crate) pool: Pool,
    hooks: Hooks<K, V>,
    logs: HitLogs,
    defers_hits: bool,
    this: Weak<Self>,
}

pub(crate) struct State<K, V> {
    pub(crate) ids: Ids,
    pub(crate) order: Order,
    pub(crate) disk_index: DiskIndex<K, V>,
    pub(crate) flights: Flights<K, V>,
    evictions: u64,
    evicted_bytes: u64,
    /// Every clone of the cache is gone.
    closed: bool,
    /// Handles do not count their references to the store, so it holds one to itself until it is
    /// closed and its last slot is vacant.
    keep_alive: Option<Arc<Store<K, V>>>,
}

/// Everything that the cache has under one key.
pub(crate) struct Location<K, V> {
    pub(crate) block: Option<BlockId>,
    pub(crate) copy: Option<Arc<DiskCopy<K, V>>>,
    pub(crate) flight: Option<FlightId>,
}

impl<K, V> Location<K, V> {
    pub(crate) fn is_stored(&self) -> bool {
        self.block.is_some() || self.copy.is_some()
    }
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    pub(crate) fn open(
        pool: Pool,
        name: &str,
        evictor: Box<dyn Evictor>,
        hooks: Hooks<K, V>,
    ) -> Arc<Self> {
        let state = State {
            ids: Ids::default(),
            order: Order::new(evictor),
            disk_index: DiskIndex::default(),
            flights: Flights::default(),
            evictions: 0,
            evicted_bytes: 0,
            closed: false,
            keep_alive: None,
        };
        let defers_hits = state.order.defers_hits;
        let may_block = hooks.tier.is_some() || hooks.listener.is_some();
        let store = Arc::new_cyclic(|this: &Weak<Self>| Self {
            table: Table::new(),
            state: Mutex::new(state).into(),
            account: Arc::new(pool.account(name, this.clone()).with_blocking_eviction(may_block)),
            pool,
            hooks,
            logs: HitLogs::new(),
            defers_hits,
            this: this.clone(),
        });
        store.state.lock().keep_alive = Some(Arc::clone(&store));
        store
    }
}

impl<K, V> Store<K, V> {
    pub(crate) fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("the store is in use")
    }

    pub(crate) fn dataset_of(&self, key: &K) -> Option<u64> {
        self.hooks.dataset_of.as_ref()?(key)
    }

    pub(crate) fn has_disk(&self) -> bool {
        self.hooks.tier.is_some()
    }

    pub(crate) fn tier(&self) -> Result<&Tier<V>, CacheError> {
        self.hooks.tier.as_ref().ok_or(CacheError::NoDisk)
    }

    pub(crate) fn release(&self, bytes: u64) {
        if bytes > 0 {
            self.account.release(bytes);
        }
    }

    /// Looks `key` up everywhere. This is the last time that a change runs the key's `Eq`, so a
    /// panic there leaves nothing half done.
    #[inline]
    pub(crate) fn locate<Q>(
        &self,
        state: &mut State<K, V>,
        hash: KeyHash,
        key: &Q,
    ) -> Location<K, V>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        Location {
            block: self.table.find(&state.ids, hash, key),
            copy: state.disk_index.find(hash, key),
            flight: state.flights.find(hash, key).map(|flight| flight.flight_id),
        }
    }

    pub(crate) fn stats(&self) -> CacheStats {
        let mut stats = CacheStats { charged_bytes: self.account.held(), ..CacheStats::default() };
        for log in self.logs.iter() {
            stats.hits += log.hits();
            stats.misses += log.misses();
        }
        if let Some(tier) = &self.hooks.tier {
            stats.disk_writes = tier.writes.load(Relaxed);
            stats.disk_reads = tier.reads.load(Relaxed);
            stats.disk_failures = tier.failures.load(Relaxed);
        }
        let state = self.state.lock();
        CacheStats {
            blocks: state.order.blocks,
            bytes: state.order.bytes,
            evictions: state.evictions,
            evicted_bytes: state.evicted_bytes,
            disk_blocks: state.disk_index.copies().len() as u64,
            disk_bytes: state.disk_index.bytes(),
            evictor_faults: state.order.evictor_faults,
            ..stats
        }
    }
}
