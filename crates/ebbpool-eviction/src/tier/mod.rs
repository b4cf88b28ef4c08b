//! Blocks on disk: what is kept of each, how keys find them, and how they get there and back.

mod copy;
mod deadlines;
mod index;
mod shards;
mod transfer;

pub use self::copy::StorageLevel;
pub(crate) use self::copy::{DiskCopy, PinnedCopy};
pub(crate) use self::index::{Detached, DiskIndex};
pub(crate) use self::transfer::{Part, Tier};
