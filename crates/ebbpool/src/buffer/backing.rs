//! The memory behind a buffer. It never grows: the buffer moves to a larger one.

use std::io;

use ebbpool_pool::Mode;
use memmap2::MmapMut;

pub(super) enum Backing {
    Heap(Vec<u8>),
    Pages { pages: MmapMut, len: usize },
}

impl Backing {
    pub(super) const EMPTY: Self = Self::Heap(Vec::new());

    /// The memory that `capacity` bytes really take.
    pub(super) fn rounded(mode: Mode, capacity: usize) -> usize {
        match mode {
            Mode::Heap => capacity,
            Mode::OffHeap => capacity.div_ceil(page_size::get()).saturating_mul(page_size::get()),
        }
    }

    pub(super) fn allocate(mode: Mode, capacity: usize) -> io::Result<Self> {
        Ok(match mode {
            Mode::Heap => {
                let mut bytes = Vec::new();
                bytes.try_reserve_exact(capacity)?;
                Self::Heap(bytes)
            }
            Mode::OffHeap => Self::Pages { pages: MmapMut::map_anon(capacity)?, len: 0 },
        })
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        match self {
            Self::Heap(bytes) => bytes.capacity(),
            Self::Pages { pages, .. } => pages.len(),
        }
    }

    #[inline]
    pub(super) fn as_slice(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Pages { pages, len } => &pages[..*len],
        }
    }

    #[inline]
    pub(super) fn as_mut_slice(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Pages { pages, len } => &mut pages[..*len],
        }
    }

    /// Appends `more`, which must fit.
    #[inline]
    pub(super) fn extend(&mut self, more: &[u8]) {
        match self {
            Self::Heap(bytes) => bytes.extend_from_slice(more),
            Self::Pages { pages, len } => {
                pages[*len..][..more.len()].copy_from_slice(more);
                *len += more.len();
            }
        }
    }

    /// Sets the length, which must fit, filling with `value`.
    pub(super) fn resize(&mut self, new_len: usize, value: u8) {
        match self {
            Self::Heap(bytes) => bytes.resize(new_len, value),
            Self::Pages { pages, len } => {
                pages[new_len.min(*len)..new_len].fill(value);
                *len = new_len;
            }
        }
    }
}
