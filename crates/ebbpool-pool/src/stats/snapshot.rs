use std::fmt;

use super::{Activity, ByteSize, Evictions};

/// Where the memory that a pool counts is allocated.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "kebab-case"))]
pub enum Mode {
    /// From the global allocator.
    #[default]
    Heap,
    /// Straight from the operating system.
    OffHeap,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Heap => "heap",
            Self::OffHeap => "off-heap",
        })
    }
}

/// A pool's figures at one moment, in bytes.
///
/// They are exact when no other call is under way. Otherwise bytes that a call is moving count
/// as execution. `execution + storage` never exceeds `budget + debt`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Usage {
    /// What execution and storage may hold together.
    pub budget: u64,
    /// What tasks hold, or have been guaranteed on admission.
    pub execution: u64,
    /// What caches hold, `unroll` included.
    pub storage: u64,
    /// The storage that is reserved for blocks still being built.
    pub unroll: u64,
    /// What nobody holds.
    pub free: u64,
    /// What is held beyond the budget, by `force_grow`, by a spill as scratch memory, or because
    /// the budget was lowered.
    pub debt: u64,
}

/// The memory of a process that has a limit, in bytes, as last measured.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ProcessUsage {
    /// The most that the process may use.
    pub limit: u64,
    /// The part of the limit that is kept unused, to absorb bursts.
    pub headroom: u64,
    /// What the process uses.
    pub used: u64,
    /// The part of that which no task or cache is charged for.
    pub unreported: u64,
}

/// A pool with its tasks, reservations and caches. It displays as a table. Sizes are in bytes.
///
/// A reservation's peak is exact. The peak of a task or pool with several busy reservations may
/// include idle credit that they held in reserve, usually under 16 MiB each.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The pool's name.
    pub name: String,
    /// Where its memory is allocated.
    pub mode: Mode,
    /// Its policy, as `Debug` shows it.
    pub policy: String,
    /// Its current figures.
    pub usage: Usage,
    /// Those of its process, if that has a limit.
    pub process: Option<ProcessUsage>,
    /// The most that tasks have held.
    pub peak_execution: u64,
    /// The most that caches have held.
    pub peak_storage: u64,
    /// The total over all its tasks, past and present.
    pub activity: Activity,
    /// The total over all its caches, past and present.
    pub evictions: Evictions,
    /// The living tasks, oldest first.
    pub tasks: Vec<TaskSnapshot>,
    /// The living caches, oldest first.
    pub caches: Vec<CacheSnapshot>,
}

/// One task in a [`Snapshot`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TaskSnapshot {
    /// The task's name.
    pub name: String,
    /// What its reservations hold.
    pub bytes: u64,
    /// The most that they have held.
    pub peak: u64,
    /// The unreported memory of the process that is put down to it. This is an estimate.
    pub unreported: u64,
    /// Its hard limit, if it has one.
    pub limit: Option<u64>,
    /// Its weight.
    pub weight: u64,
    /// How many of its requests are spilling others or waiting now.
    pub waiting: u32,
    /// The total over all its reservations, past and present.
    pub activity: Activity,
    /// Its living reservations.
    pub consumers: Vec<ConsumerSnapshot>,
}

/// One reservation in a [`Snapshot`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ConsumerSnapshot {
    /// The reservation's name.
    pub name: String,
    /// What it holds.
    pub bytes: u64,
    /// The most that it has held.
    pub peak: u64,
    /// What has happened to it.
    pub activity: Activity,
}

/// One cache in a [`Snapshot`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct CacheSnapshot {
    /// The cache's name.
    pub name: String,
    /// What it is charged.
    pub bytes: u64,
    /// The most that it has been charged.
    pub peak: u64,
    /// What the pool has taken from it.
    pub evictions: Evictions,
}

/// A reservation or a cache that holds memory.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The task of a reservation; `None` for a cache.
    pub task: Option<String>,
    /// The name of the reservation or cache.
    pub name: String,
    /// What it holds.
    pub bytes: u64,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.task {
            Some(task) => write!(f, "{:?} of task {task:?} ({})", self.name, ByteSize(self.bytes)),
            None => write!(f, "cache {:?} ({})", self.name, ByteSize(self.bytes)),
        }
    }
}
