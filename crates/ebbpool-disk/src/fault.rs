//! Faults that tests inject into real files.

use std::fmt;
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::segment::{self, Extent};

/// What the disk is doing to a block, or to one buffer of a spill file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// A write is about to return. Its quota is charged.
    Write,
    /// A read is about to start.
    Read,
}

/// What goes wrong. See [`DiskBuilder::faults`](crate::DiskBuilder::faults).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The operation fails with this error. `StorageFull` is a full disk, `WriteZero` a short
    /// write and `NotFound` a lost file.
    Fail(ErrorKind),
    /// One of the block's bytes changes on disk, silently and for good.
    FlipByte,
    /// The file is silently cut off inside the block. Blocks further on in it are lost too.
    Truncate,
}

type Hook = dyn Fn(Operation) -> Option<Fault> + Send + Sync;

#[derive(Default)]
pub(crate) struct Faults(pub(crate) Option<Box<Hook>>);

impl Faults {
    pub(crate) fn strike(
        &self,
        operation: Operation,
        extents: &[Extent],
        folder: &Path,
    ) -> io::Result<()> {
        match (self.0.as_ref().and_then(|hook| hook(operation)), extents.last()) {
            (Some(Fault::Fail(kind)), _) => Err(kind.into()),
            (Some(damage), Some(extent)) => {
                let file = extent.segment.open(folder)?;
                let middle = extent.offset + extent.len / 2;
                if damage == Fault::Truncate {
                    return file.set_len(middle);
                }
                let mut byte = Vec::new();
                segment::read_exact(file, &mut byte, middle, 1)?;
                // Adding, unlike inverting, is not undone by a second strike.
                segment::write_all(file, &[byte[0].wrapping_add(1)], middle)
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults").finish_non_exhaustive()
    }
}
