//! The operator: it takes in lines, and turns them into a run whenever the pool wants memory back.
//!
//! This is the part to copy for an operator of your own. It follows four rules:
//!
//! 1. Keep whatever can be spilled in one value, and give it to [`Task::spillable`]. The pool
//!    owns its lock, so a spill never runs beside the operator and cannot deadlock with it.
//! 2. Grow before allocating. Any `grow` may spill the operator itself, so the state must be
//!    whole at that moment.
//! 3. Reserve in advance what spilling needs, here an index and a write buffer. Memory is at its
//!    scarcest when a spill runs.
//! 4. In `spill`, write first, then free, then shrink by what was freed. If the write fails,
//!    nothing is lost and nothing is uncounted.

use std::sync::Arc;

use anyhow::Result;
use ebbpool::{BoxError, Reservation, Spill, Spillable, Task};

use super::batches::Batches;
use super::run::{Run, Scratch};
use crate::demo::census::count_lines;
use crate::demo::pages::Pages;

/// One task's part of a sort.
pub(super) struct Sorter(Spillable<Lines>);

/// All that a sorter has taken in.
pub(in crate::demo) struct Lines {
    pub(super) in_memory: Batches,
    pub(super) on_disk: Vec<Run>,
    /// What is reserved for `in_memory`. The reservation also covers the write buffer and any
    /// batch that is being read, which a spill does not free.
    reserved: u64,
    scratch: Arc<Scratch>,
}

impl Sorter {
    pub(super) fn new(task: &Task, scratch: Arc<Scratch>) -> Result<Self> {
        let write_buffer = scratch.buffer_bytes as u64;
        let lines = Lines { in_memory: Batches::default(), on_disk: vec![], reserved: 0, scratch };
        let mut lines = task.spillable("sorter", lines);
        lines.lock()?.grow(write_buffer)?;
        Ok(Self(lines))
    }

    /// Takes in `len` bytes of whole lines, which `read` supplies once there is room for them.
    pub(super) fn push(
        &mut self,
        len: usize,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let text_bytes = Pages::<u8>::cost(len);
        let mut lines = self.0.grow(text_bytes)?;
        let mut text = Pages::new(len)?;
        read(&mut text)?;

        let count = count_lines(&text);
        let index_bytes = Batches::index_cost(count);
        lines.grow(index_bytes)?;

        lines.in_memory.push(text, count);
        lines.reserved += text_bytes + index_bytes;
        Ok(())
    }

    /// Sorts what is still in memory. The pool can go on spilling it until [`finish`](Self::finish).
    pub(super) fn sort(&mut self) -> Result<()> {
        self.0.lock()?.in_memory.sorted()?;
        Ok(())
    }

    pub(super) fn finish(self) -> Result<(Lines, Reservation)> {
        Ok(self.0.into_inner()?)
    }
}

impl Spill for Lines {
    /// Spills everything, however little is wanted: longer runs make a cheaper merge.
    fn spill(&mut self, memory: &mut Reservation, _wanted: u64) -> Result<(), BoxError> {
        if !self.in_memory.is_empty() {
            let run = self.scratch.write(&mut [self.in_memory.sorted()?])?;
            self.on_disk.push(run);
            self.in_memory = Batches::default();
            memory.shrink(std::mem::take(&mut self.reserved));
        }
        Ok(())
    }
}
