//! The demo's options, and the manager and cache that they describe.

use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::ValueEnum;
use ebbpool::stats::ByteSize;
use ebbpool::{Clock, Elastic, Lru, MemoryManager, SettingsError, Static, Unified, parse_size};
use ebbpool_lirs::Lirs;

use super::blocks::BlockCache;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The file whose lines to sort, or - for standard input [default: generated text that just fills the budget]
    pub(super) file: Option<PathBuf>,
    /// The memory that the cache and the sort share
    #[arg(long, value_name = "SIZE", default_value = "64m", value_parser = parse_size)]
    budget: u64,
    /// The memory of the whole process, in place of --budget
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "budget")]
    memory: Option<u64>,
    /// The tasks that sort at once, if the budget has room for them [default: one a core, 2 to 8]
    #[arg(long, value_name = "N")]
    tasks: Option<NonZeroU64>,
    /// How the tasks and the cache share memory
    #[arg(long, value_enum, default_value_t = Policy::Unified)]
    policy: Policy,
    /// Which blocks the cache gives up first
    #[arg(long, value_enum, default_value_t = Evictor::Lru)]
    evictor: Evictor,
    /// Write the sorted lines here, as `LC_ALL=C sort` would; - is standard output
    #[arg(long, short, value_name = "FILE")]
    pub(super) output: Option<PathBuf>,
    /// Draw the timeline here
    #[arg(long, value_name = "FILE")]
    pub(super) svg: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Policy {
    /// Spark's rule: each side borrows what the other leaves idle
    Unified,
    /// Spark's legacy rule: two fixed regions
    Static,
    /// As unified, and a task may borrow from other tasks too
    Elastic,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Evictor {
    /// The least recently used
    Lru,
    /// The oldest that has not been used since the last sweep
    Clock,
    /// Those that are reused least promptly; it resists scans
    Lirs,
}

impl Options {
    pub(super) fn tasks(&self) -> u64 {
        let cores = || std::thread::available_parallelism().map_or(2, |cores| cores.get() as u64);
        self.tasks.map_or_else(|| cores().clamp(2, 8), NonZeroU64::get)
    }

    pub(super) fn manager(&self) -> Result<MemoryManager, SettingsError> {
        let builder = match self.memory {
            Some(bytes) => MemoryManager::builder().process_limit(bytes),
            None => MemoryManager::builder().budget(self.budget),
        };
        match self.policy {
            Policy::Unified => builder.policy(Unified::default()).build(),
            Policy::Static => builder.policy(Static::default()).build(),
            Policy::Elastic => builder.policy(Elastic::default()).build(),
        }
    }

    pub(super) fn cache(&self, manager: &MemoryManager) -> BlockCache {
        match self.evictor {
            Evictor::Lru => manager.cache(Lru::default()),
            Evictor::Clock => manager.cache(Clock::default()),
            Evictor::Lirs => manager.cache(Lirs::default()),
        }
    }

    /// The option that gives the size.
    pub(super) fn size_option(&self) -> &'static str {
        if self.memory.is_some() { "--memory" } else { "--budget" }
    }

    /// The size, as in "a budget of 64.0 MiB".
    pub(super) fn size(&self) -> String {
        match self.memory {
            Some(bytes) => format!("a process of {}", ByteSize(bytes)),
            None => format!("a budget of {}", ByteSize(self.budget)),
        }
    }

    /// The policy and the evictor, as in "unified, lru".
    pub(super) fn rules(&self) -> String {
        format!("{:?}, {:?}", self.policy, self.evictor).to_lowercase()
    }
}
