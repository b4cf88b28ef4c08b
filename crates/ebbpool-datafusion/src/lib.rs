//! One memory budget for [Apache DataFusion](https://datafusion.apache.org)'s queries and caches.
//!
//! ```
//! # use ebbpool_datafusion::datafusion;
//! use std::sync::Arc;
//!
//! use datafusion::execution::object_store::ObjectStoreUrl;
//! use ebbpool_datafusion::Budget;
//!
//! # #[tokio::main]
//! # async fn main() -> datafusion::error::Result<()> {
//! # let s3 = Arc::new(datafusion::object_store::memory::InMemory::new());
//! let budget = Budget::for_process(1 << 30)?;
//! let context = budget.session()?;
//! context.register_object_store(ObjectStoreUrl::parse("s3://lake")?.as_ref(), Arc::new(budget.cache(s3)));
//!
//! let query = context.sql("select * from generate_series(1, 100) order by 1 desc").await?;
//! assert_eq!(query.collect().await?[0].num_rows(), 100);
//! # Ok(())
//! # }
//! ```
//!
//! - [`Budget::for_process`] holds the whole process to a limit, and [`Budget::new`] only what
//!   operators report.
//! - [`Budget::session`] gives a session that runs every statement in the budget.
//! - [`Budget::cache`] keeps an object store's bytes in whatever queries leave idle.
//! - [`Budget::run`] runs one query of any session in the budget, and [`Budget::admit`] one
//!   physical plan.
//! - [`Budget::for_tenant`] gives the queries of one user a weight and a limit.
//!
//! # Features
//!
//! - `datafusion-55`, the default, or `datafusion-56`: the version of DataFusion to build for.
//! - `datafusion-defaults`: DataFusion's own default features.
//! - `metrics`: send the pool's figures, and what each tenant and query spills, to `metrics`.

#![forbid(unsafe_code)]

#[cfg(not(any(feature = "datafusion-55", feature = "datafusion-56")))]
compile_error!(
    "choose a version of DataFusion with the feature `datafusion-55` or `datafusion-56`"
);

/// The version of DataFusion that this crate was built for.
#[cfg(all(feature = "datafusion-55", not(feature = "datafusion-56")))]
pub extern crate datafusion_55 as datafusion;
/// The version of DataFusion that this crate was built for.
#[cfg(feature = "datafusion-56")]
pub extern crate datafusion_56 as datafusion;

mod admission;
mod budget;
mod context;
mod fit;
mod joins;
mod operators;
mod pool;
mod query;
mod refusal;
mod service;
mod session;
mod shape;
mod sharing;
mod spill;
mod store;
mod traffic;
mod version;
mod watch;

pub use admission::Admission;
pub use budget::Budget;
pub use joins::guard_joins;
pub use query::QueryStream;
pub use sharing::{QuerySnapshot, Snapshot, Tenant, TenantSnapshot};
pub use store::{CachedStore, ObjectVersions};
