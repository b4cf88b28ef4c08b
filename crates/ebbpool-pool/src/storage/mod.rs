//! Storage memory: what caches hold, and how the pool takes it back.

mod account;
mod proceeds;
mod reclaim;
mod roll;

pub(crate) use account::AccountState;
pub use account::{Account, Purpose};
use proceeds::Haul;
pub(crate) use proceeds::Proceeds;
pub use reclaim::{Demand, Reclaim};
pub(crate) use roll::Accounts;
