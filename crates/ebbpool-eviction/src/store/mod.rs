//! What the clones and handles of one cache share.
//!
//! Hits take no lock. Every change takes the one lock around [`State`], which is held for
//! bookkeeping only: whatever leaves the cache is carried out of the lock before its listener,
//! codec and destructor run, and its bytes are released after that.

mod compact;
mod disk;
mod evict;
mod evictable;
mod exchange;
mod expire;
mod expire_copies;
mod flight;
mod footprint;
mod handle;
mod insert;
mod locate;
mod lock;
mod lookup;
mod nesting;
mod pending;
mod remove;
mod report;
mod retain;
mod scan;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use ebbpool_disk::Disk;
use ebbpool_pool::{Account, Pool, Purpose};
use ebbpool_sync::CachePadded;

pub(crate) use self::disk::{Copies, drop_copies};
use self::flight::Flights;
pub(crate) use self::flight::{Attempts, Entry, FlightId, Outcome, Waiter};
use self::footprint::Footprint;
pub use self::handle::Handle;
pub(crate) use self::insert::{Metadata, Precondition, Terms};
use self::locate::Location;
use self::lock::Lock;
pub(crate) use self::lock::Manner;
use self::pending::PendingWrites;
pub(crate) use self::pending::{EarlierWrites, WriteId};
pub use self::remove::Removal;
use self::report::ActiveReader;
pub(crate) use self::scan::Scan;
use crate::charge::Charge;
use crate::expiry::{NextExpiry, TimeSource};
use crate::order::Order;
use crate::table::{Ids, Table};
use crate::tier::{DiskIndex, Tier};
use crate::{CacheError, CacheStats, Codec, Departure, Evictor, Key};

pub(crate) type DatasetOf<K> = Box<dyn Fn(&K) -> Option<u64> + Send + Sync>;
pub(crate) type Listener<K, V> = Box<dyn Fn(&K, &V, Departure) + Send + Sync>;

/// The user's code, apart from the evictor. None of it runs under the lock.
pub(crate) struct Hooks<K, V> {
    pub(crate) dataset_of: Option<DatasetOf<K>>,
    pub(crate) listener: Option<Listener<K, V>>,
    pub(crate) clock: TimeSource,
}

pub(crate) struct Store<K, V> {
    pub(crate) table: Table<K, V>,
    pub(crate) state: CachePadded<Lock<State<K, V>>>,
    pub(crate) account: Arc<Account>,
    pub(crate) pool: Pool,
    hooks: Hooks<K, V>,
    tier: Option<Tier<V>>,
    /// Of the blocks in memory.
    next_expiry: NextExpiry,
    footprint: Footprint,
    defers_hits: bool,
    /// Whether it has a disk or a listener.
    eviction_may_block: bool,
    this: Weak<Self>,
}

pub(crate) struct State<K, V> {
    pub(crate) ids: Ids,
    pub(crate) order: Order,
    pub(crate) disk_index: DiskIndex<K, V>,
    pub(crate) flights: Flights<K, V>,
    pub(crate) pending: PendingWrites<K>,
    /// How many calls of `retain` are running. Meanwhile, blocks read from disk are not cached.
    pub(crate) retains: usize,
    /// How many have ended.
    pub(crate) past_retains: u64,
    /// What is charged for the [`Footprint`].
    footprint: Charge<Arc<Account>>,
    active_readers: Vec<ActiveReader>,
    expirations: u64,
    /// Whether a value that expires has ever been stored, in memory or on disk.
    has_had_expiry: bool,
    evictions: u64,
    evicted_bytes: u64,
    disk_evictions: u64,
    /// How many more bytes of new blocks are written to disk as soon as they are stored.
    write_ahead: u64,
    /// Every clone of the cache is gone.
    closed: bool,
    /// Handles do not count their references to the store, so it holds one to itself until it is
    /// closed and its last slot is vacant.
    keep_alive: Option<Arc<Store<K, V>>>,
}

impl<K: Key, V: Send + Sync + 'static> Store<K, V> {
    pub(crate) fn open(
        pool: Pool,
        name: &str,
        evictor: Box<dyn Evictor>,
        hooks: Hooks<K, V>,
        disk: Option<(Disk, Box<dyn Codec<V>>)>,
    ) -> Arc<Self> {
        let may_block = disk.is_some() || hooks.listener.is_some();
        let store = Arc::new_cyclic(|this: &Weak<Self>| {
            let account =
                Arc::new(pool.account(name, this.clone()).with_blocking_eviction(may_block));
            let state = State {
                ids: Ids::default(),
                order: Order::new(evictor),
                disk_index: DiskIndex::new(Arc::clone(&account)),
                flights: Flights::default(),
                pending: PendingWrites::default(),
                retains: 0,
                past_retains: 0,
                footprint: Charge::new(Arc::clone(&account), Purpose::Block),
                active_readers: Vec::new(),
                expirations: 0,
                has_had_expiry: false,
                evictions: 0,
                evicted_bytes: 0,
                disk_evictions: 0,
                write_ahead: 0,
                closed: false,
                keep_alive: None,
            };
            Self {
                table: Table::new(),
                defers_hits: state.order.defers_hits,
                eviction_may_block: may_block,
                state: Lock::new(state).into(),
                footprint: Footprint::of(&account),
                account,
                tier: disk.map(|disk| Tier::new(disk, pool.clone(), this.clone())),
                pool,
                hooks,
                next_expiry: NextExpiry::new(),
                this: this.clone(),
            }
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

    pub(crate) fn clock(&self) -> &TimeSource {
        &self.hooks.clock
    }

    pub(crate) fn has_disk(&self) -> bool {
        self.tier.is_some()
    }

    pub(crate) fn tier(&self) -> Result<&Tier<V>, CacheError> {
        self.tier.as_ref().ok_or(CacheError::NoDisk)
    }

    pub(crate) fn release(&self, bytes: u64) {
        if bytes > 0 {
            self.account.release(bytes);
        }
    }

    pub(crate) fn stats(&self) -> CacheStats {
        let mut stats = CacheStats { charged_bytes: self.account.held(), ..CacheStats::default() };
        for reader in self.table.all_readers() {
            stats.hits += reader.log.hits();
            stats.misses += reader.log.misses();
        }
        if let Some(tier) = &self.tier {
            stats.disk_writes = tier.writes.load(Relaxed);
            stats.disk_reads = tier.reads.load(Relaxed);
            stats.disk_failures = tier.failures.load(Relaxed);
        }
        let state = self.state.lock();
        CacheStats {
            blocks: state.order.blocks,
            bytes: state.order.bytes,
            expirations: state.expirations,
            evictions: state.evictions,
            evicted_bytes: state.evicted_bytes,
            disk_blocks: state.disk_index.len() as u64,
            disk_bytes: state.disk_index.disk_bytes(),
            disk_index_bytes: state.disk_index.charged_bytes(),
            disk_evictions: state.disk_evictions,
            evictor_faults: state.order.evictor_faults,
            ..stats
        }
    }
}
