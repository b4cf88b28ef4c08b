//! Storage memory: what caches hold, and how the pool takes it back.

mod accounts;
mod eviction;
mod reclaim;

pub use accounts::Purpose;
pub(crate) use accounts::{AccountState, Accounts};
pub(crate) use eviction::{Eviction, OwnCache};
pub use reclaim::{Demand, Reclaim};
