//! An evictor for [ebbpool](https://docs.rs/ebbpool) that resists scans and loops.
//!
//! ```
//! use ebbpool::{MIB, MemoryManager};
//! use ebbpool_lirs::Lirs;
//!
//! let manager = MemoryManager::new(100 * MIB)?;
//! let cache = manager.cache::<u32, ()>(Lirs::default());
//!
//! // Five passes over twice as much as fits. LRU would miss every time.
//! for key in (0..200).cycle().take(1000) {
//!     if cache.get(&key).is_none() {
//!         cache.insert_weighted(key, (), MIB)?;
//!     }
//! }
//! assert!(cache.stats().hits > 390);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The crate uses nothing but the public [`Evictor`](ebbpool_eviction::Evictor) trait.

#![forbid(unsafe_code)]

mod history;
mod lirs;
mod queues;
mod share;
mod time;

pub use lirs::Lirs;
