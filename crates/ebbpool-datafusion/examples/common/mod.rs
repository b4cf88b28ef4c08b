//! What the examples share: their options, and DataFusion on a choice of pools.

mod engine;
mod options;
mod run;

pub(crate) use self::engine::Engine;
pub(crate) use self::options::*;
pub(crate) use self::run::Run;
