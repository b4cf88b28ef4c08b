//! A script's tasks and blocks, and Spark's answer to each operation on them.

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result, ensure};
use ebbpool::{
    Cache, Departure, ErrorKind, Handle, Layout, Lru, MemoryManager, Mode, Pool, Removal,
    Reservation, UnrollReservation,
};

use super::script::{Block, Operation};

pub(super) struct Session {
    heap: Side,
    off_heap: Side,
    pins: HashMap<Block, Vec<Handle<Block, ()>>>,
    evicted: Receiver<Block>,
}

/// What the script holds in one memory mode. Blocks have a weight but no contents.
struct Side {
    pool: Pool,
    cache: Cache<Block, ()>,
    tasks: HashMap<u64, Reservation>,
    unrolls: HashMap<Block, UnrollReservation<Block, ()>>,
}

enum Outcome {
    Word(&'static str),
    Bytes(&'static str, u64),
    Limits(Layout),
}

use Outcome::{Bytes, Limits, Word};

impl Session {
    pub(super) fn new(manager: MemoryManager) -> Self {
        let (evictions, evicted) = mpsc::channel();
        let [heap, off_heap] = [manager.heap(), manager.off_heap()].map(|pool| {
            let evictions = evictions.clone();
            let cache = Cache::builder(pool, Lru::default()).datasets(Block::dataset);
            let cache = cache.listener(move |notice| {
                if notice.why == Departure::Evicted {
                    let _ = evictions.send(notice.key.clone());
                }
            });
            let (tasks, unrolls) = Default::default();
            Side { pool: pool.clone(), cache: cache.build(), tasks, unrolls }
        });
        Self { heap, off_heap, pins: HashMap::new(), evicted }
    }

    /// Runs `operation` and appends its result line to `answers`.
    pub(super) fn answer(
        &mut self,
        operation: Operation,
        mode: Mode,
        answers: &mut String,
    ) -> Result<()> {
        let outcome = self.run(operation, mode)?;
        let usage = self.sides(mode).0.pool.usage();
        write!(answers, "{outcome} | {} {}", usage.execution, usage.storage)?;
        for (index, block) in self.evicted.try_iter().enumerate() {
            write!(answers, "{} {block}", if index == 0 { " |" } else { "" })?;
        }
        Ok(writeln!(answers)?)
    }

    fn run(&mut self, operation: Operation, mode: Mode) -> Result<Outcome> {
        let (side, other) = self.sides(mode);
        Ok(match operation {
            Operation::Limits => Limits(side.pool.layout()),
            Operation::Acquire { task, bytes } => side.acquire(task, bytes)?,
            Operation::Release { task, bytes } => Bytes("released", side.release(task, bytes)),
            Operation::Finish { task } => {
                Bytes("released", side.release(task, u64::MAX) + other.release(task, u64::MAX))
            }
            Operation::Put(block, _)
            | Operation::Unroll(block, _)
            | Operation::Commit(block, _)
                if side.cache.contains(&block) || other.cache.contains(&block) =>
            {
                Word("exists")
            }
            Operation::Put(block, bytes) => {
                side.ensure_not_unrolling(&block)?;
                other.ensure_not_unrolling(&block)?;
                side.put(block, bytes)
            }
            Operation::Unroll(block, bytes) => {
                other.ensure_not_unrolling(&block)?;
                side.unroll(block, bytes)
            }
            Operation::Commit(block, bytes) => side.commit(&block, bytes)?,
            Operation::Abort(block) => {
                let unroll = side.unrolls.remove(&block).or_else(|| other.unrolls.remove(&block));
                Bytes("released", unroll.context("it needs an earlier unroll")?.size())
            }
            Operation::Get(block) => Word(self.get(&block).map_or("miss", |_| "hit")),
            Operation::Pin(block) => match self.get(&block) {
                Some(pin) => {
                    self.pins.entry(block).or_default().push(pin);
                    Word("hit")
                }
                None => Word("miss"),
            },
            Operation::Unpin(block) => {
                drop(self.pins.get_mut(&block).and_then(Vec::pop).context("it is not pinned")?);
                Word("ok")
            }
            Operation::Remove(block) => {
                let holder = if side.cache.contains(&block) { side } else { other };
                Word(match holder.cache.try_remove(&block) {
                    Removal::Removed => "removed",
                    Removal::Pinned => "pinned",
                    Removal::Absent => "miss",
                })
            }
        })
    }

    fn get(&self, block: &Block) -> Option<Handle<Block, ()>> {
        self.heap.cache.get(block).or_else(|| self.off_heap.cache.get(block))
    }

    /// The side of `mode`, and the other.
    fn sides(&mut self, mode: Mode) -> (&mut Side, &mut Side) {
        match mode {
            Mode::Heap => (&mut self.heap, &mut self.off_heap),
            Mode::OffHeap => (&mut self.off_heap, &mut self.heap),
        }
    }
}

impl Side {
    fn acquire(&mut self, task: u64, bytes: u64) -> Result<Outcome> {
        ensure!(bytes > 0, "BYTES must be at least 1");
        let start = || self.pool.task(task.to_string()).reservation("script");
        match self.tasks.entry(task).or_insert_with(start).try_acquire(bytes) {
            Ok(granted) => Ok(Bytes("granted", granted)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.release(task, 0);
                Ok(Word("blocks"))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Releases up to `bytes`. A task that is left with nothing ends.
    fn release(&mut self, task: u64, bytes: u64) -> u64 {
        let Some(memory) = self.tasks.get_mut(&task) else { return 0 };
        let released = bytes.min(memory.size());
        memory.shrink(released);
        if memory.size() == 0 {
            self.tasks.remove(&task);
        }
        released
    }

    fn put(&self, block: Block, bytes: u64) -> Outcome {
        if !self.has_storage() {
            return Word("unsupported");
        }
        Word(self.cache.insert_weighted(block, (), bytes).map_or("refused", |()| "stored"))
    }

    fn unroll(&mut self, block: Block, bytes: u64) -> Outcome {
        if !self.has_storage() {
            return Word("unsupported");
        }
        let grown = if let Some(unroll) = self.unrolls.get_mut(&block) {
            unroll.grow(bytes)
        } else {
            let mut unroll = self.cache.reserve(block.clone());
            unroll.grow(bytes).map(|()| drop(self.unrolls.insert(block, unroll)))
        };
        Word(grown.map_or("refused", |()| "reserved"))
    }

    fn commit(&mut self, block: &Block, bytes: u64) -> Result<Outcome> {
        let unroll =
            self.unrolls.get_mut(block).context("it needs an earlier unroll in this mode")?;
        if unroll.commit((), bytes).is_err() {
            return Ok(Word("refused"));
        }
        self.unrolls.remove(block);
        Ok(Word("stored"))
    }

    fn ensure_not_unrolling(&self, block: &Block) -> Result<()> {
        ensure!(
            !self.unrolls.contains_key(block),
            "it is being unrolled; commit or abort it first"
        );
        Ok(())
    }

    /// Spark's static manager has no off-heap storage, not even for an empty block.
    fn has_storage(&self) -> bool {
        self.pool.mode() == Mode::Heap || self.pool.layout().shared
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Word(word) => f.write_str(word),
            Bytes(word, bytes) => write!(f, "{word} {bytes}"),
            Limits(layout) if layout.shared => {
                write!(f, "unified {} {}", layout.budget(), layout.protected)
            }
            Limits(layout) => {
                write!(f, "static {} {} {}", layout.execution, layout.storage, layout.unroll)
            }
        }
    }
}
