//! One memory budget for a data engine, shared by running work and cached blocks. The cache fills
//! whatever is idle, and ebbs when work needs the room.
//!
//! ```
//! use ebbpool::{Lru, MIB, MemoryManager};
//!
//! let manager = MemoryManager::new(8 * MIB)?;
//!
//! let cache = manager.cache::<u64, Vec<u8>>(Lru::default());
//! for block in 0..8 {
//!     cache.insert_weighted(block, vec![0; 1 << 20], MIB)?;
//! }
//! assert_eq!(manager.usage().storage, 8 * MIB);
//!
//! let mut sort = manager.task("query 7").reservation("sort");
//! sort.grow(3 * MIB)?; // evicts the three oldest blocks
//! assert_eq!(manager.usage().storage, 5 * MIB);
//! assert!(cache.get(&2).is_none() && cache.get(&3).is_some());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A pool counts the bytes that it is told about: reserve before you allocate, and shrink after you
//! free. With a [process limit](ManagerBuilder::process_limit), the rest is measured and counts too.
//!
//! | To | Use |
//! | --- | --- |
//! | Keep the whole process under one number | [`ManagerBuilder::process_limit`], [`process`] |
//! | Size the budget, by hand or from Spark's keys | [`MemoryManager::builder`], [`Settings`], [`Plan`] |
//! | Hold memory for running work | [`Task`], [`Reservation`], [`Buffer`] |
//! | Let the pool take that memory back | [`Spill`], [`Spillable`], [`Disk`] |
//! | Cache blocks in what is idle | [`Cache`], with [`Lru`], [`Clock`] or another [`Evictor`] |
//! | Choose how tasks share | [`Unified`], [`Elastic`], [`Static`] or another [`Policy`] |
//! | Bring a cache of your own into the budget | [`Account`], [`Reclaim`] |
//! | See who holds what | [`Usage`], [`Snapshot`], [`Error`] |
//!
//! # Features
//!
//! None costs anything on the fast path. These are on by default:
//!
//! - `settings-file`: `Settings::from_file`, which reads a `spark-defaults.conf`.
//! - `system-memory`: a builder that is given no size finds the memory of the container or machine,
//!   and holds the process to it.
//!
//! These are off:
//!
//! - `serde`: `Serialize` for [`Snapshot`] and [`Usage`].
//! - `tracing`: an event for each wait, spill, eviction, refusal and resize.
//! - `metrics`: counters and gauges through the `metrics` facade.

#![forbid(unsafe_code)]

mod buffer;
mod builder;
mod manager;
pub mod plan;
mod settings;
mod size;

#[doc(inline)]
pub use ebbpool_disk::{Disk, Error as DiskError, SpillFile};
#[doc(inline)]
pub use ebbpool_eviction::{
    BlockId, BlockInfo, BlockMap, Cache, CacheError, CacheStats, Clock, Codec, Departure, Evictor,
    Expiry, Handle, InsertError, LoadError, Lru, RawBytes, Removal, StorageLevel, UnrollError,
    UnrollReservation, Weigh, conformance,
};
#[doc(inline)]
pub use ebbpool_policy::{Claim, Elastic, Layout, Load, Policy, Static, Terms, Unified};
#[doc(inline)]
pub use ebbpool_pool::{
    Account, BoxError, Demand, Error, ErrorKind, Exchange, MAX_BUDGET, Mode, Pool, Purpose,
    Reclaim, Reservation, Snapshot, Spill, SpillGuard, SpillRequests, Spillable, Task, TaskBuilder,
    Usage,
};

pub use self::buffer::{Buffer, BufferError};
pub use self::builder::ManagerBuilder;
pub use self::manager::MemoryManager;
#[doc(inline)]
pub use self::plan::Plan;
pub use self::settings::{Settings, SettingsError, SettingsErrorKind};
pub use self::size::{GIB, KIB, MIB, ParseSizeError, parse_size};

/// What a [`Cache`] is built with, and what its calls return.
pub mod cache {
    #[doc(inline)]
    pub use ebbpool_eviction::{CacheBuilder, Coldest, Iter, Key, Leftover, Notice, Parts};
}

/// What a [`Disk`] is built with, and what its calls return.
pub mod disk {
    #[doc(inline)]
    pub use ebbpool_disk::{
        Block, BlockPart, CacheArea, CachedBlock, DiskBuilder, EvictionListener, SpillReader,
        SpillWriter,
    };
}

/// What a [`Pool`] is built with, and what its calls return.
pub mod pool {
    #[doc(inline)]
    pub use ebbpool_policy::FractionError;
    #[doc(inline)]
    pub use ebbpool_pool::{DEFAULT_DEADLINE, Job, PoolBuilder, SpillRequest, Within};
}

/// What holds a process to its [limit](ManagerBuilder::process_limit).
pub mod process {
    #[doc(inline)]
    pub use ebbpool_pool::ProcessUsage;
    #[doc(inline)]
    pub use ebbpool_process::{CountingAllocator, ExtraHeadroom, Monitor};
}

/// The parts of a [`Snapshot`] and of an [`Error`].
pub mod stats {
    #[doc(inline)]
    pub use ebbpool_pool::{
        Activity, ByteSize, CacheSnapshot, ConsumerSnapshot, Evictions, Holder, TaskSnapshot,
    };
}

/// Runs the examples in the README as tests.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;
