//! The block cache of [ebbpool](https://docs.rs/ebbpool), and the trait that decides what it evicts.

pub mod conformance;
mod evictor;

pub use evictor::{BlockId, BlockInfo, Clock, Departure, Evictor, Lru};
