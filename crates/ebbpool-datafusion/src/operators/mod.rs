//! Joins, sorts, aggregations and windows that fit whatever memory they are given.
//!
//! Each stands in for one of DataFusion's operators, which still does the matching, sorting or
//! evaluating. These only divide the rows into parts that fit, and keep the rest on disk. Unlike
//! DataFusion's, they wait for memory, and spill when the pool asks on behalf of another query.

mod aggregate;
mod buckets;
mod disk;
mod distinct;
mod estimate;
mod exec;
mod feed;
mod frames;
mod join;
mod memory;
mod order;
mod portion;
mod rows;
mod rule;
mod sort;
mod window;
mod work;

pub(crate) use self::distinct::split_distinct;
pub(crate) use self::estimate::{has_large_distinct, large_partitions, will_spill};
pub(crate) use self::exec::planned;
pub(crate) use self::memory::Grant;
pub(crate) use self::rule::Spilling;
