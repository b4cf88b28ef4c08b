//! Keeping a plan within the process's limit, whatever its operators report.
//!
//! DataFusion's operators allocate first and report afterwards, or never. A step that has begun
//! cannot be stopped, so a plan keeps headroom for its largest next steps, and is checked between
//! batches. If that headroom is not to be had, the operator spills or the query fails.

mod backlog;
mod check;
mod pool;
mod steps;
mod stream;

pub(crate) use self::check::{check_batches, insert_checks};
pub(crate) use self::pool::WatchedPool;
pub(crate) use self::steps::{Watch, Watches};
