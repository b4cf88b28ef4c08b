//! One test binary, because linking DataFusion is slow.

mod pool;
mod query;
mod spy;
mod store;
