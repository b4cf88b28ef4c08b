//! Operators that can give memory back, and choosing among them.
//!
//! Spill callbacks deadlock when a thread waits for memory while it holds the lock that a spill
//! needs. Here the pool owns that lock. Requesters only try it, a spillable operator lets go of it
//! before it waits, and no request made during a spill waits or spills.

mod lock;
mod registry;
mod victims;

pub(crate) use lock::{Contents, Failure, Silence, SpillLock, Spilling};
pub(crate) use registry::{Rank, Ranked, Registry};
pub(crate) use victims::{Found, Round, Scope, Shortfall, VictimSearch};
