//! An external merge sort of lines, in byte order.
//!
//! Several tasks each feed a [`Sorter`] from the input. If all of it fits in memory, their lines
//! are merged from there. Otherwise they end as runs on disk, which are merged in as many passes
//! as memory requires. Start reading at `sorter.rs`.

mod batches;
mod limits;
mod merge;
mod run;
mod sorter;

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use anyhow::{Context, Result, anyhow};
use ebbpool::{Disk, MemoryManager, Reservation, Spill};

pub(super) use self::limits::Limits;
use self::merge::{Cursor, merge};
use self::run::{Run, RunCursor, Scratch};
use self::sorter::{Lines, Sorter};
use super::blocks::Blocks;

/// The most runs that are merged at once, however much memory there is.
const MAX_FAN_IN: usize = 256;

pub(super) struct Sort<'a> {
    manager: &'a MemoryManager,
    limits: Limits,
    scratch: Arc<Scratch>,
}

/// The input, sorted in parts that are still to be merged.
pub(super) enum Parts {
    InMemory(Vec<(Lines, Reservation)>),
    OnDisk(VecDeque<Run>),
}

impl<'a> Sort<'a> {
    pub(super) fn new(manager: &'a MemoryManager, disk: Disk, limits: Limits) -> Self {
        Self { manager, limits, scratch: Arc::new(Scratch::new(disk, limits.buffer_bytes)) }
    }

    pub(super) fn spilled_bytes(&self) -> u64 {
        self.scratch.bytes_written.load(Relaxed)
    }

    /// Reads all of `blocks` into sorted parts.
    pub(super) fn sort(&self, blocks: &Blocks) -> Result<Parts> {
        let unread = Mutex::new(0..blocks.input().len());
        let sorters = in_parallel(1..=self.limits.tasks, |number| {
            // A task that fails leaves no input for the others.
            self.feed(number, blocks, &unread).inspect_err(|_| {
                *unread.lock().unwrap_or_else(PoisonError::into_inner) = 0..0;
            })
        })?;

        let parts = sorters.into_iter().map(Sorter::finish).collect::<Result<Vec<_>>>()?;
        if parts.iter().all(|(lines, _)| lines.on_disk.is_empty()) {
            return Ok(Parts::InMemory(parts));
        }
        // The merge needs the memory that the last batches hold.
        let runs = in_parallel(parts, |(mut lines, mut memory)| {
            lines.spill(&mut memory, u64::MAX).map_err(|error| anyhow!(error))?;
            Ok(lines.on_disk)
        })?;
        Ok(Parts::OnDisk(runs.into_iter().flatten().collect()))
    }

    /// Runs one task: it takes batches from `unread` until there are none.
    fn feed(&self, number: usize, blocks: &Blocks, unread: &Mutex<Range<u64>>) -> Result<Sorter> {
        let task = self.manager.task(format!("sort {number}"));
        let mut sorter = Sorter::new(&task, self.scratch.clone())?;
        loop {
            let mut unread = unread.lock().unwrap_or_else(PoisonError::into_inner);
            if unread.is_empty() {
                break;
            }
            let start = unread.start;
            unread.start = blocks.input().end_of_line(start + self.limits.batch_bytes - 1)?;
            let len = usize::try_from(unread.start - start)?;
            drop(unread);
            sorter.push(len, |text| blocks.read_at(start, text))?;
        }
        sorter.sort()?;
        Ok(sorter)
    }

    /// Merges `parts` into `output`, and returns the number of lines.
    pub(super) fn merge(&self, parts: Parts, output: impl Write) -> Result<u64> {
        match parts {
            // Each sorter has reserved a write buffer that it no longer needs.
            Parts::InMemory(mut parts) => {
                let cursors = parts.iter_mut().map(|(lines, _)| lines.in_memory.sorted());
                Ok(self.write(&mut cursors.collect::<io::Result<Vec<_>>>()?, output)?)
            }
            Parts::OnDisk(mut runs) => loop {
                let mut memory = self.manager.task("merge").reservation("buffers");
                let mut cursors = self.open_pass(&mut runs, &mut memory)?;
                if runs.is_empty() {
                    return Ok(self.write(&mut cursors, output)?);
                }
                runs.push_back(self.scratch.write(&mut cursors)?);
            },
        }
    }

    /// Opens as many of the oldest runs as there is memory for, and reserves a write buffer too.
    fn open_pass(
        &self,
        runs: &mut VecDeque<Run>,
        memory: &mut Reservation,
    ) -> Result<Vec<RunCursor>> {
        let mut bytes = self.limits.buffer_bytes as u64;
        let fits = |run: &&Run| {
            bytes += self.scratch.read_cost(run);
            bytes <= self.limits.guaranteed
        };
        let mut count =
            runs.iter().take(MAX_FAN_IN).take_while(fits).count().max(2).min(runs.len());
        if count < runs.len() {
            // Rewrite no more than it takes for the rest to fit in the last pass.
            count = count.min(runs.len() - count + 1);
        }

        memory.grow(self.limits.buffer_bytes as u64)?;
        let open = |run| {
            memory.grow(self.scratch.read_cost(&run))?;
            Ok(self.scratch.read(run)?)
        };
        runs.drain(..count).map(open).collect()
    }

    fn write(&self, cursors: &mut [impl Cursor], output: impl Write) -> io::Result<u64> {
        let mut output = BufWriter::with_capacity(self.limits.buffer_bytes, output);
        let mut lines = 0;
        merge(cursors, |line| {
            lines += 1;
            output.write_all(line)
        })?;
        output.flush()?;
        Ok(lines)
    }
}

/// Maps each item on a thread of its own.
fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|scope| {
        let spawn = |item| thread::Builder::new().spawn_scoped(scope, || work(item));
        let threads: io::Result<Vec<_>> = items.into_iter().map(spawn).collect();
        let threads = threads.context("cannot start a thread; lower --tasks")?;
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}
