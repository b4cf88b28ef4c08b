//! [Apache Ballista](https://datafusion.apache.org/ballista) executors whose tasks and cache share
//! one memory budget.
//!
//! A stock executor gives each task a private pool of its memory divided by its cores, so a large
//! task spills while the pools of small ones stand empty. Here a task borrows whatever is idle.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
//! use ebbpool_ballista::{Budget, SharedMemory};
//!
//! # async fn run() -> anyhow::Result<()> {
//! let config = SharedMemory::new(Budget::for_process(8 << 30)?).install(ExecutorProcessConfig::default());
//! start_executor_process(Arc::new(config)).await?;
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

mod engine;
mod install;
mod jobs;
mod peers;
mod scans;
mod stores;

#[doc(no_inline)]
pub use ebbpool_datafusion::{Budget, guard_joins};
pub use install::SharedMemory;
