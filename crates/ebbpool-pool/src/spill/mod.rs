//! Taking execution memory back.
//!
//! Spill callbacks deadlock when a thread waits for memory while it holds the lock that a spill
//! needs. Here the pool owns that lock. Requesters only try it, a spillable operator lets go of it
//! before it waits, and no request made during a spill waits or spills.

mod requests;
mod roster;
mod source;
mod spillable;

use std::cell::Cell;

pub use requests::{SpillRequest, SpillRequests};
pub(crate) use roster::{Rank, Roster, Sources};
pub(crate) use source::{Answer, Loan, Source};
pub use spillable::{SpillGuard, Spillable};

use crate::Reservation;

/// Any error, as a [`Spill`] reports it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// An operator's state that can move to disk to free memory.
pub trait Spill: Send + 'static {
    /// Frees memory, at least `wanted` bytes if it can, and shrinks `memory` to match.
    ///
    /// It runs on the thread of whichever request needs the room, never twice at once, and never
    /// while the owner holds a [`SpillGuard`]. The pool measures what was freed, and passes over
    /// a consumer that frees nothing.
    ///
    /// It may grow a reservation for scratch space. That may pass the task's cap and use bytes
    /// that are earmarked for waiters, but it never waits or spills.
    ///
    /// # Errors
    ///
    /// An error goes to the owner's next call, so leave the state fit for use. After a panic
    /// every call of the owner fails. The request that needed the room goes on without it.
    fn spill(&mut self, memory: &mut Reservation, wanted: u64) -> Result<(), BoxError>;
}

ebbpool_sync::thread_local! {
    static IN_SPILL: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside [`Spill::spill`].
pub(crate) fn in_spill() -> bool {
    IN_SPILL.with(Cell::get)
}

/// Tells the living threads apart.
fn this_thread() -> usize {
    IN_SPILL.with(|cell| std::ptr::from_ref(cell).addr())
}
