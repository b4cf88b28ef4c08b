//! The blocks that expire, soonest first.

use std::collections::BTreeSet;

use crate::expiry::{NEVER, Time};
use crate::{BlockId, BlockMap};

/// Readers extend deadlines without the lock, so a block may be due here and yet be valid.
#[derive(Debug, Default)]
pub(crate) struct Deadlines {
    queue: BTreeSet<(Time, BlockId)>,
    /// Each block's time in `queue`, plus one, so that the default stands for none.
    queued_at: BlockMap<u64>,
}

impl Deadlines {
    pub(crate) fn first(&self) -> Option<(Time, BlockId)> {
        self.queue.first().copied()
    }

    /// Adds a block, or moves it.
    pub(crate) fn set(&mut self, block: BlockId, deadline: Time) {
        self.remove(block);
        if deadline != NEVER {
            self.queue.insert((deadline, block));
            self.queued_at.insert(block, deadline + 1);
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, block: BlockId) -> Option<Time> {
        let deadline = self.queued_at.remove(block).checked_sub(1)?;
        self.queue.remove(&(deadline, block));
        Some(deadline)
    }

    pub(super) fn rename(&mut self, from: BlockId, to: BlockId) {
        self.remove(from).inspect(|&deadline| self.set(to, deadline));
    }
}
