//! Temporary disk space for [ebbpool](https://docs.rs/ebbpool): a quota, checksums and nothing
//! left behind.
//!
//! A [`Disk`] holds [`Block`]s, which are written and read whole, and [`SpillFile`]s, which are
//! streamed. Each is an owned handle that returns its quota when dropped.
//!
//! ```
//! use std::io::{BufRead, Write};
//!
//! use ebbpool_disk::Disk;
//!
//! let disk = Disk::builder(std::env::temp_dir()).quota(1 << 30).build()?;
//!
//! let block = disk.write(b"a cached block")?;
//! assert_eq!(block.read()?, b"a cached block");
//!
//! let mut run = disk.spill();
//! run.write_all(b"apple\npear\n")?;
//! let lines: Vec<String> = run.finish()?.into_reader().lines().collect::<Result<_, _>>()?;
//! assert_eq!(lines, ["apple", "pear"]);
//!
//! drop(block);
//! assert_eq!(disk.used(), 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A cache keeps [`CachedBlock`]s in the space that is left. The disk evicts them, least recently
//! used first, for any write that needs their room.
//!
//! Everything is packed into a few files that the operating system deletes when the process ends,
//! however it ends. Nothing outlives the process, and nothing else in the folder is touched.

#![forbid(unsafe_code)]

mod allocator;
mod block;
mod cached;
mod device;
mod disk;
mod error;
#[cfg(feature = "faults")]
mod fault;
mod holes;
mod lists;
mod part;
mod queue;
mod record;
mod segment;
mod space;
mod spill;
mod store;

pub use block::Block;
pub use cached::{CacheArea, CachedBlock};
pub use disk::{Disk, DiskBuilder};
pub use error::Error;
#[cfg(feature = "faults")]
pub use fault::{Fault, Operation};
pub use part::BlockPart;
pub use queue::EvictionListener;
pub use spill::{SpillFile, SpillReader, SpillWriter};
