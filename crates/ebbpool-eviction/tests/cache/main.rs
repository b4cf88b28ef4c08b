//! The cache, through its public interface.

mod disk;
mod disk_index;
mod eviction;
mod exchange;
mod expiry;
mod faulty;
mod heap;
mod loading;
mod memory;
mod model;
mod ordering;
mod scale;
mod sharing;
mod stress;
mod support;
mod unrolling;
