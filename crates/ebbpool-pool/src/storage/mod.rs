//! Storage memory: what caches hold, and how the pool takes it back.

mod account;
mod reclaim;

pub(crate) use account::AccountState;
pub use account::{Account, Purpose};
pub(crate) use reclaim::{Accounts, Proceeds};
pub use reclaim::{Demand, Reclaim};
