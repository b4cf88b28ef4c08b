//! Keeping the pool's total weight in step with which tasks are active.
//!
//! A task's word and the total cannot change in one step. So the thread that turns a task active
//! or idle also sets `Recounting`, and alone adjusts the total until it has cleared that flag,
//! however often siblings turn the task meanwhile. A task is never counted twice, and no thread
//! waits to change the word.
//!
//! While the flag is set, the task's own threads cannot tell whether the total includes them.
//! They assume the worse, and look again before they refuse anything on that ground.

use ebbpool_policy::Load;
use ebbpool_sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::{Flag, Free, Held};
use crate::pool::Shared;
use crate::task::TaskState;

/// The pool as one task sees it.
#[derive(Clone, Copy)]
pub(crate) struct View {
    /// Its weight counts the task, active or not.
    pub(crate) load: Load,
    pub(crate) free: Free,
    pub(crate) held: Held,
    /// If not, the task may be counted twice.
    exact: bool,
}

impl Shared {
    /// A view that errs, if at all, towards lower caps.
    #[inline]
    pub(crate) fn view(&self, task: &TaskState) -> View {
        // As in a sequence lock: a recount that overlaps these loads shows in one of them.
        let recounts = task.recounts.load(Acquire);
        let held = task.holding.load();
        let (mut load, free) = self.ledger.load();
        let exact = !held.has(Flag::Recounting)
            && !task.holding.load().has(Flag::Recounting)
            && task.recounts.load(Relaxed) == recounts;
        if !(exact && held.is_active()) {
            load.weight += task.weight;
        }
        View { load, free, held, exact }
    }

    /// Waits out a sibling's recount, which is a few instructions and needs no lock.
    pub(crate) fn exact_view(&self, task: &TaskState) -> View {
        loop {
            match self.view(task) {
                view @ View { exact: true, .. } => return view,
                _ => ebbpool_sync::yield_now(),
            }
        }
    }

    /// Swaps a task's word, or returns what it really is. `true` means that this call raised the
    /// total weight, which lowers every cap.
    #[inline]
    pub(super) fn replace(&self, task: &TaskState, old: Held, new: Held) -> Result<bool, Held> {
        if old.is_active() == new.is_active() || old.has(Flag::Recounting) {
            return task.holding.replace(old, new).map(|()| false);
        }
        let mut held = new.with(Flag::Recounting);
        task.holding.replace(old, held)?;

        let (mut counted, mut raised) = (old.is_active(), false);
        loop {
            if counted != held.is_active() {
                counted = held.is_active();
                raised |= counted;
                let change = if counted { task.weight } else { task.weight.wrapping_neg() };
                // Release, twice: a view that sees either of these also sees the flag.
                self.ledger.weight().fetch_add(change, AcqRel);
                task.recounts.store(task.recounts.load(Relaxed) + 1, Release);
            }
            match task.holding.replace(held, held.without(Flag::Recounting)) {
                Ok(()) => return Ok(raised),
                Err(current) => held = current,
            }
        }
    }
}
