//! What a pool needs from whoever holds its process to a limit.

use crate::error::Overrun;
use crate::stats::ProcessUsage;

/// The monitor of a process, as one pool sees it. Tasks are named by their ids in that pool.
///
/// The pool calls it with no lock held. It acts on the pool through a
/// [`PoolControl`](crate::PoolControl).
pub trait ProcessMonitor: Send + Sync + 'static {
    /// The latest figures.
    fn usage(&self) -> ProcessUsage;

    /// The unreported bytes that are put down to `task`.
    fn unreported(&self, task: u64) -> u64;

    /// Why `task` was stopped, if it was.
    fn overrun(&self, task: u64) -> Option<Overrun>;

    /// This thread asks for `bytes` for `task`, outside a lease.
    fn note_grow(&self, task: u64, bytes: u64);

    /// This thread has called [`Task::check`](crate::Task::check).
    fn note_check(&self, task: u64);
}
