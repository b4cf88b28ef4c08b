//! Where keys and values are kept. A slot does not move, and a stale id is always safe to try.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use ebbpool_sync::RaceCheck;

use super::Header;
use super::chunks::{Chunks, Detached, Guard};
use crate::BlockId;

/// Slots outlive their blocks, so anything larger than this gets an allocation of its own.
const LARGEST_INLINE_BYTES: usize = 96;

/// A [`Header`] and room for a `T` for each id. It never drops a `T`.
pub(super) enum Slots<T> {
    Inline(Chunks<Slot<T>>),
    Boxed(Chunks<Slot<Box<T>>>),
}

/// `repr(C)`, so that a pointer to a slot is one to its header.
#[repr(C)]
pub(super) struct Slot<T> {
    header: Header,
    check: RaceCheck,
    content: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: threads share `&T` and move `T` in and out; `Slots` leaves exclusion to its callers.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self {
            header: Header::default(),
            check: RaceCheck::default(),
            content: UnsafeCell::new(MaybeUninit::uninit()),
        }
    }
}

/// Points to a `Slot<T>`, or to a `Slot<Box<T>>` if [`Slots::BOXED`]. Its chunk must be allocated
/// whenever it, or anything that it has returned, is used.
pub(super) struct SlotRef<T>(NonNull<Slot<T>>);

impl<T> Clone for SlotRef<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for SlotRef<T> {}

impl<T> Slots<T> {
    const BOXED: bool = size_of::<T>() > LARGEST_INLINE_BYTES;

    pub(super) fn new() -> Self {
        if Self::BOXED { Self::Boxed(Chunks::new()) } else { Self::Inline(Chunks::new()) }
    }

    /// `None` if no slot near this one is in use.
    #[inline]
    pub(super) fn get<'a>(
        &'a self,
        guard: Guard<'a>,
        id: BlockId,
    ) -> Option<(&'a Header, SlotRef<T>)> {
        // The conditions leave one arm in the code for each `T`.
        match self {
            Self::Inline(slots) if !Self::BOXED => slots.get(guard, id.index()).map(Slot::parts),
            Self::Boxed(slots) if Self::BOXED => slots.get(guard, id.index()).map(Slot::parts),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn get_or_allocate(&self, guard: Guard<'_>, id: BlockId) -> SlotRef<T> {
        match self {
            Self::Inline(slots) => slots.get_or_allocate(guard, id.index()).parts().1,
            Self::Boxed(slots) => slots.get_or_allocate(guard, id.index()).parts().1,
        }
    }

    /// Takes a chunk of empty slots out of reach.
    pub(super) fn detach(&self, chunk: usize) -> Option<Detached> {
        match self {
            Self::Inline(slots) => slots.detach(chunk),
            Self::Boxed(slots) => slots.detach(chunk),
        }
    }
}

impl<U> Slot<U> {
    #[inline]
    fn parts<T>(&self) -> (&Header, SlotRef<T>) {
        (&self.header, SlotRef(NonNull::from(self).cast()))
    }
}

impl<T> SlotRef<T> {
    /// # Safety
    ///
    /// The slot's chunk is not freed while the reference is in use.
    #[inline]
    pub(super) unsafe fn header<'a>(self) -> &'a Header {
        // SAFETY: both kinds of slot start with a header.
        unsafe { self.0.cast().as_ref() }
    }

    /// # Safety
    ///
    /// The slot is empty, and nobody else reads or writes its content during the call.
    #[inline]
    pub(super) unsafe fn fill(self, content: T) {
        // SAFETY: the caller's duty.
        unsafe {
            if Slots::<T>::BOXED {
                self.place::<Box<T>>(RaceCheck::write).write(Box::new(content));
            } else {
                self.place::<T>(RaceCheck::write).write(content);
            }
        }
    }

    /// # Safety
    ///
    /// The slot is filled, and is not emptied while the reference is in use.
    #[inline]
    pub(super) unsafe fn content<'a>(self) -> &'a T {
        // SAFETY: the caller's duty.
        unsafe {
            if Slots::<T>::BOXED {
                &*self.place::<Box<T>>(RaceCheck::read)
            } else {
                &*self.place::<T>(RaceCheck::read)
            }
        }
    }

    /// # Safety
    ///
    /// The slot is filled, and nobody else reads its content until it is filled again.
    #[inline]
    pub(super) unsafe fn empty(self) -> T {
        // SAFETY: the caller's duty.
        unsafe {
            if Slots::<T>::BOXED {
                *self.place::<Box<T>>(RaceCheck::write).read()
            } else {
                self.place::<T>(RaceCheck::write).read()
            }
        }
    }

    /// # Safety
    ///
    /// The slot is a `Slot<U>`.
    #[inline]
    unsafe fn place<U>(self, access: impl FnOnce(&RaceCheck)) -> *mut U {
        // SAFETY: the caller's duty.
        let slot = unsafe { self.0.cast::<Slot<U>>().as_ref() };
        access(&slot.check);
        slot.content.get().cast()
    }
}
