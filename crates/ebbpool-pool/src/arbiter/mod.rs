//! The pool's one lock. It is held for bookkeeping only: never across an eviction, a spill, a
//! sleep or a wake-up.

mod deadlock;
mod dispatch;
mod leases;
mod queue;

use std::collections::BTreeMap;
use std::sync::Arc;

use ebbpool_sync::MutexGuard;
pub(crate) use queue::{Bell, Dismissal, Outlook, Queue, Sleep, Ticket};

use crate::accounting::{Lease, Queueing};
use crate::pool::Shared;
use crate::task::TaskState;
use crate::{Error, MAX_BUDGET};

/// What the arbiter guards.
#[derive(Default)]
pub(crate) struct Books {
    queue: Queue,
    /// Every lease opened since the last settle, by the address of its meter.
    leases: BTreeMap<usize, Lease>,
}

/// The lock, held. Dropping it restores the two invariants that lock-free callers rely on: every
/// open lease is within its cap, and every waiter with something to do has been woken.
pub(crate) struct Arbiter<'a> {
    pool: &'a Shared,
    books: MutexGuard<'a, Books>,
    /// Declared after `books`, so that it rings after the lock is released.
    to_ring: ToRing,
}

#[derive(Default)]
struct ToRing(Vec<Arc<Bell>>);

impl Drop for ToRing {
    fn drop(&mut self) {
        self.0.iter().for_each(|bell| bell.signal.notify());
    }
}

impl Shared {
    pub(crate) fn arbiter(&self) -> Arbiter<'_> {
        Arbiter { pool: self, books: self.books.lock(), to_ring: ToRing::default() }
    }

    pub(crate) fn try_arbiter(&self) -> Option<Arbiter<'_>> {
        Some(Arbiter { pool: self, books: self.books.try_lock()?, to_ring: ToRing::default() })
    }

    /// Restores the arbiter's invariants after a lock-free change that may have broken one.
    #[cold]
    pub(crate) fn review(&self) {
        drop(self.arbiter());
    }
}

impl Arbiter<'_> {
    /// Books `bytes` to `task` whether or not they are free.
    pub(crate) fn overdraw(&mut self, task: &TaskState, mut bytes: u64) -> Result<(), Error> {
        // Credit left in a lease could be spent while the pool is in debt.
        self.settle();
        let ledger = &self.pool.ledger;
        let execution = ledger.load().0.execution.saturating_add(bytes);
        if execution > MAX_BUDGET {
            return Err(Error::invalid(format!(
                "task {:?} cannot record {bytes} B more: no pool holds 1 EiB; check the count",
                task.name
            )));
        }
        ledger.overdraw(bytes);
        let wanted = bytes;
        self.pool.book(task, &mut bytes, Queueing::Cleared, |held| held.grown(wanted, u64::MAX));
        self.deposit(None, bytes);
        self.watch_task(task);
        self.pool.note_peaks(task, task.holding.load(), execution, 0);
        Ok(())
    }
}

impl Drop for Arbiter<'_> {
    fn drop(&mut self) {
        if !self.books.leases.is_empty() && !self.pool.leases_hold() {
            self.settle();
        }
        self.dispatch();
    }
}
