//! Joins, sorts and windows that fit whatever memory they are given.
//!
//! Each stands in for one of DataFusion's operators, which still does the matching, sorting or
//! evaluating. These only divide the rows into parts that fit, and keep the rest on disk. Unlike
//! DataFusion's, they wait for memory, and spill when the pool asks on behalf of another query.

mod disk;
mod exec;
mod feed;
mod join;
mod memory;
mod order;
mod rows;
mod rule;
mod share;
mod sort;
mod window;
mod work;

pub(crate) use self::rule::Spilling;
pub(crate) use self::share::{Buffers, Share};
