//! One memory budget for [Apache DataFusion](https://datafusion.apache.org)'s queries and caches.
//!
//! ```
//! use std::sync::Arc;
//!
//! use datafusion::execution::object_store::ObjectStoreUrl;
//! use datafusion::prelude::{SessionConfig, SessionContext};
//! use ebbpool_datafusion::Budget;
//! use futures::TryStreamExt;
//!
//! # #[tokio::main]
//! # async fn main() -> datafusion::error::Result<()> {
//! # let s3 = Arc::new(object_store::memory::InMemory::new());
//! let budget = Budget::new(512 << 20)?;
//! let context = SessionContext::new_with_config_rt(SessionConfig::new(), budget.runtime().build_arc()?);
//! context.register_object_store(ObjectStoreUrl::parse("s3://lake")?.as_ref(), Arc::new(budget.cache(s3)));
//!
//! let query = context.sql("select * from generate_series(1, 100) order by 1 desc").await?;
//! let batches: Vec<_> = budget.run(query).try_collect().await?;
//! assert_eq!(batches[0].num_rows(), 100);
//! # Ok(())
//! # }
//! ```
//!
//! The three steps are independent:
//!
//! - [`Budget::runtime`] puts operators and Parquet metadata in the budget.
//!   [`Budget::memory_pool`] is the pool alone.
//! - [`Budget::cache`] keeps an object store's bytes in whatever queries leave idle.
//! - [`Budget::run`] admits a query, fits its sort settings to the budget, and reruns it if it
//!   runs out of memory before its first row.

#![forbid(unsafe_code)]

mod admission;
mod budget;
mod consumers;
mod fit;
mod metadata;
mod pool;
mod query;
mod recovery;
mod shape;
mod store;

pub use admission::Admission;
pub use budget::Budget;
pub use query::QueryStream;
pub use store::CachedStore;
