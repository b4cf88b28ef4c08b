//! One test binary, because linking DataFusion is slow.

#[cfg(not(feature = "datafusion-56"))]
extern crate datafusion_55 as datafusion;
#[cfg(feature = "datafusion-56")]
extern crate datafusion_56 as datafusion;

mod differential;
mod faults;
mod operators;
mod pool;
mod process;
mod query;
mod repeats;
mod service;
mod session;
mod spill;
mod spy;
mod store;
mod support;
mod versions;
