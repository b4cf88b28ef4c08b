//! The block cache of [ebbpool](https://docs.rs/ebbpool), and the trait that decides what it evicts.
//!
//! A [`Cache`] fills whatever memory its pool has idle, and gives it back when work needs it.
//! Applications use it through the `ebbpool` crate; a crate that supplies an [`Evictor`] needs
//! only this one.
//!
//! ```
//! use ebbpool_eviction::{Cache, Lru};
//! use ebbpool_pool::Pool;
//!
//! let pool = Pool::new(1000)?;
//! let cache = Cache::new(&pool, Lru::default());
//! cache.insert_weighted("cold", vec![0_u8; 500], 500)?;
//! cache.insert_weighted("hot", vec![1_u8; 500], 500)?;
//!
//! let mut sort = pool.task("query 7").reservation("sort");
//! sort.try_grow(300)?;
//! assert!(cache.get("cold").is_none());
//! assert_eq!(cache.get("hot").unwrap()[0], 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// `cache` is the public face of a `store`, which keeps three things in step under one lock:
//
// - `table`: the blocks in memory, their pins, and the index from keys to them;
// - `order`: which block goes next, as told by an `evictor`;
// - `tier`: the blocks on disk.

mod cache;
mod charge;
mod codec;
pub mod conformance;
mod error;
mod evictor;
mod expiry;
mod hits;
mod key;
mod order;
mod per_thread;
mod stats;
mod store;
mod table;
mod tier;
mod weigh;

pub use cache::{
    Cache, CacheBuilder, Iter, Leftover, Notice, Parts, UnrollError, UnrollReservation,
};
pub use codec::{Codec, RawBytes};
pub use error::{CacheError, InsertError, LoadError};
pub use evictor::{BlockId, BlockInfo, BlockMap, Clock, Coldest, Departure, Evictor, Lru};
pub use expiry::Expiry;
pub use key::Key;
pub use stats::CacheStats;
pub use store::{Handle, Removal};
pub use tier::StorageLevel;
pub use weigh::Weigh;
