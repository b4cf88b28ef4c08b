//! An evictor for [ebbpool](https://docs.rs/ebbpool) that resists scans and loops.

#![forbid(unsafe_code)]

mod history;
mod lirs;
mod queues;

pub use lirs::Lirs;
