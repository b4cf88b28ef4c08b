//! Memory that leaves the process when it is dropped.
//!
//! A budget counts what it is told about, but an allocator may keep what is freed: evicted blocks
//! would stay resident while the sort allocates afresh on other threads. Pages mapped from the
//! operating system make resident memory follow the budget, whichever allocator is in use.

use std::io;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions};

pub(super) const PAGE: usize = 4096;

/// A zeroed array of fixed length. Anything smaller than a page comes from the allocator.
pub(super) enum Pages<T> {
    Small(Vec<T>),
    Mapped(MmapMut),
}

impl<T: Pod> Pages<T> {
    /// The bytes to reserve for `len` items.
    pub(super) fn cost(len: usize) -> u64 {
        let bytes = len * size_of::<T>();
        (if bytes < PAGE { bytes } else { bytes.next_multiple_of(PAGE) }) as u64
    }

    pub(super) fn new(len: usize) -> io::Result<Self> {
        match len * size_of::<T>() {
            ..PAGE => Ok(Self::Small(vec![T::zeroed(); len])),
            // Every page is about to be written, and one call is cheaper than a fault for each.
            bytes => MmapOptions::new().len(bytes).populate().map_anon().map(Self::Mapped),
        }
    }
}

impl<T: Pod> Deref for Pages<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::Small(items) => items,
            Self::Mapped(pages) => bytemuck::cast_slice(pages),
        }
    }
}

impl<T: Pod> DerefMut for Pages<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Small(items) => items,
            Self::Mapped(pages) => bytemuck::cast_slice_mut(pages),
        }
    }
}
