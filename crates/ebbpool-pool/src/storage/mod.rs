//! Storage memory: what caches hold, and how the pool takes it back.

mod accounts;
mod age;
mod eviction;
mod ranking;
mod reclaim;
mod sharing;

pub use accounts::Purpose;
pub(crate) use accounts::{AccountState, Accounts};
pub(crate) use eviction::Eviction;
pub use reclaim::{Demand, Reclaim};
pub(crate) use sharing::OwnCache;
