//! Storage whose addresses never change, so that a stale id is always safe to try.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use super::Header;
use crate::BlockId;

/// Slots outlive their blocks, so anything larger than this gets an allocation of its own.
const LARGEST_INLINE_BYTES: usize = 96;

/// A [`Header`] and room for a `T` for each id. It never drops a `T`.
pub(super) struct Slots<T> {
    inline: Segments<T>,
    boxed: Segments<Box<T>>,
}

impl<T> Slots<T> {
    const BOXED: bool = size_of::<T>() > LARGEST_INLINE_BYTES;

    pub(super) fn new() -> Self {
        Self { inline: Segments::new(), boxed: Segments::new() }
    }

    /// `None` if no id this high has been filled.
    #[inline]
    pub(super) fn header(&self, id: BlockId) -> Option<&Header> {
        if Self::BOXED {
            self.boxed.get(id).map(|slot| &slot.header)
        } else {
            self.inline.get(id).map(|slot| &slot.header)
        }
    }

    /// # Safety
    ///
    /// The slot is empty, and nobody else reads or writes its content during the call.
    pub(super) unsafe fn fill(&self, id: BlockId, content: T) -> &Header {
        // SAFETY: the caller's duty.
        unsafe {
            if Self::BOXED {
                self.boxed.fill(id, Box::new(content))
            } else {
                self.inline.fill(id, content)
            }
        }
    }

    /// # Safety
    ///
    /// The slot is filled, and is not emptied while the reference is in use.
    #[inline]
    pub(super) unsafe fn content(&self, id: BlockId) -> &T {
        // SAFETY: the caller's duty.
        unsafe { if Self::BOXED { &*self.boxed.content(id) } else { &*self.inline.content(id) } }
    }

    /// # Safety
    ///
    /// The slot is filled, and nobody else reads its content until it is filled again.
    pub(super) unsafe fn empty(&self, id: BlockId) -> T {
        // SAFETY: the caller's duty.
        unsafe {
            if Self::BOXED {
                *self.boxed.content(id).read()
            } else {
                self.inline.content(id).read()
            }
        }
    }
}

struct Slot<T> {
    header: Header,
    content: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: threads share `&T` and move `T` in and out; `Slots` leaves exclusion to its callers.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

/// Segments double in length after every four, so at most a fifth of the slots are spare.
const PER_DOUBLING: usize = 4;
const FIRST_LENGTH: usize = 8;
/// Where id 0 would be if the series of lengths went on downwards.
const OFFSET: u64 = (PER_DOUBLING * FIRST_LENGTH) as u64;
const SEGMENTS: usize = PER_DOUBLING * (33 - OFFSET.ilog2() as usize);

struct Segments<T>([OnceLock<Box<[Slot<T>]>>; SEGMENTS]);

impl<T> Segments<T> {
    fn new() -> Self {
        Self([const { OnceLock::new() }; SEGMENTS])
    }

    /// The segment that holds `id`, and the position in it.
    #[inline]
    fn locate(id: BlockId) -> (usize, usize) {
        let place = u64::from(u32::from(id)) + OFFSET;
        let length_log2 = place.ilog2() - PER_DOUBLING.ilog2();
        let doublings = (length_log2 - FIRST_LENGTH.ilog2()) as usize;
        let segment = doublings * PER_DOUBLING + (place >> length_log2) as usize % PER_DOUBLING;
        (segment, (place & ((1 << length_log2) - 1)) as usize)
    }

    #[inline]
    fn get(&self, id: BlockId) -> Option<&Slot<T>> {
        let (segment, position) = Self::locate(id);
        self.0[segment].get()?.get(position)
    }

    #[inline]
    fn content(&self, id: BlockId) -> *mut T {
        self.get(id).expect("the slot has been filled").content.get().cast()
    }

    /// # Safety
    ///
    /// As for [`Slots::fill`].
    unsafe fn fill(&self, id: BlockId, content: T) -> &Header {
        let (segment, position) = Self::locate(id);
        let vacant =
            |_| Slot { header: Header::default(), content: UnsafeCell::new(MaybeUninit::uninit()) };
        let length = FIRST_LENGTH << (segment / PER_DOUBLING);
        let slot = &self.0[segment].get_or_init(|| (0..length).map(vacant).collect())[position];
        // SAFETY: the caller's duty.
        unsafe { slot.content.get().write(MaybeUninit::new(content)) };
        &slot.header
    }
}
