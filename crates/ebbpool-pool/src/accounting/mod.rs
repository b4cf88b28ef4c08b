//! The counters, and everything that changes them without a lock.

mod balance;
mod book;
mod census;
mod holding;
mod lease;
mod ledger;
mod meter;

pub(crate) use balance::Balance;
pub(crate) use book::InHand;
pub(crate) use census::View;
pub(crate) use holding::{Flag, Held, Holding};
pub(crate) use lease::{Lease, Pace, Window};
pub(crate) use ledger::{Alert, Free, Ledger, Queueing, Side};
pub use ledger::{MAX_BUDGET, Usage};
pub(crate) use meter::{Meter, Meters};
