//! A hybrid hash join, which also runs nested-loop and cross joins in blocks.
//!
//! 1. The build side is collected. If all of it fits, DataFusion's join runs as it was planned.
//! 2. Otherwise it is divided into buckets by the hash of its keys. Each spill sends half of the
//!    buckets that are still in memory to disk.
//! 3. The probe side is joined with the buckets in memory, and its other rows go to disk too.
//! 4. Each pair of buckets is joined with the smaller one as the build side. A pair that does not
//!    fit is divided again or, if that does not help, joined in blocks.

mod build;
mod execution;
mod ordered;
mod probe;
mod spilled;
mod stock;
mod whole;

pub(super) use self::execution::Executions;
pub(super) use self::stock::is_join;
