//! The cache, through its public interface.

mod disk;
mod eviction;
mod faulty;
mod heap;
mod loading;
mod memory;
mod model;
mod stress;
mod support;
mod unrolling;
