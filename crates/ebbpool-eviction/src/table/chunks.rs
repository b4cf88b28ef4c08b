//! A sparse array whose elements never move, so that readers need no lock.

use std::marker::PhantomData;
use std::mem::needs_drop;
use std::ptr::{NonNull, null_mut};

use ebbpool_sync::atomic::Ordering::{Acquire, Relaxed, Release};
use ebbpool_sync::atomic::{AtomicPtr, AtomicUsize};
use ebbpool_sync::{IS_MODEL, Mutex, RaceCheck};

/// Elements are allocated and freed this many at a time.
pub(super) const CHUNK: usize = if IS_MODEL { 2 } else { 64 };

/// Shows that no chunk that can be reached during `'a` is freed before `'a` ends.
#[derive(Clone, Copy)]
pub(super) struct Guard<'a>(PhantomData<&'a ()>);

impl<'a> Guard<'a> {
    /// # Safety
    ///
    /// Whoever drops one of the table's [`Detached`] chunks first waits for this borrow to end, if
    /// it began before the chunk was detached.
    #[inline]
    pub(super) unsafe fn new<T>(_borrow: &'a T) -> Self {
        Self(PhantomData)
    }
}

struct Chunk<T> {
    elements: [T; CHUNK],
    /// Freeing the chunk counts as a write.
    check: RaceCheck,
}

/// A chunk that new readers cannot reach. Dropping it frees it.
#[derive(Debug)]
pub(super) struct Detached {
    chunk: NonNull<()>,
    free: fn(&mut Self),
}

// SAFETY: it is only memory, with no value in it to drop.
unsafe impl Send for Detached {}

impl Drop for Detached {
    fn drop(&mut self) {
        (self.free)(self);
    }
}

/// One thread at a time may change it, while any number read.
pub(super) struct Chunks<T> {
    /// Raised with Release once `directory` has that many entries.
    len: AtomicUsize,
    /// The latest of `directories`. Each entry is a chunk, or null.
    directory: AtomicPtr<AtomicPtr<Chunk<T>>>,
    /// A directory that is outgrown is copied, and kept for readers who are still in it.
    directories: Mutex<Vec<Vec<AtomicPtr<Chunk<T>>>>>,
    elements: PhantomData<T>,
}

// SAFETY: `get` shares the elements between threads, and any thread may take what is in them.
unsafe impl<T: Send + Sync> Sync for Chunks<T> {}

impl<T> Chunks<T> {
    pub(super) fn new() -> Self {
        const { assert!(!needs_drop::<T>()) };
        Self {
            len: AtomicUsize::new(0),
            directory: AtomicPtr::new(null_mut()),
            directories: Mutex::default(),
            elements: PhantomData,
        }
    }

    #[inline]
    pub(super) fn get<'a>(&'a self, _: Guard<'a>, index: usize) -> Option<&'a T> {
        // Acquire: pairs with `allocate`, which wrote the elements, and with `detach`.
        let chunk = self.entry(index / CHUNK)?.load(Acquire);
        // SAFETY: the guard keeps the chunk from being freed.
        let chunk = unsafe { chunk.as_ref() }?;
        chunk.check.read();
        Some(&chunk.elements[index % CHUNK])
    }

    #[inline]
    pub(super) fn get_or_allocate<'a>(&'a self, guard: Guard<'a>, index: usize) -> &'a T
    where
        T: Default,
    {
        self.get(guard, index).unwrap_or_else(|| {
            self.allocate(index / CHUNK);
            self.get(guard, index).expect("the chunk has been allocated")
        })
    }

    /// Takes the elements from `chunk * CHUNK` on out of reach, if they exist.
    pub(super) fn detach(&self, chunk: usize) -> Option<Detached> {
        let entry = self.entry(chunk)?;
        let start = NonNull::new(entry.load(Relaxed))?;
        entry.store(null_mut(), Release);
        let free = |this: &mut Detached| {
            // SAFETY: the pointer is from such a `Box`, and its directory entry is now null.
            unsafe { Box::<Chunk<T>>::from_raw(this.chunk.cast().as_ptr()) }.check.write();
        };
        Some(Detached { chunk: start.cast(), free })
    }

    #[inline]
    fn entry(&self, chunk: usize) -> Option<&AtomicPtr<Chunk<T>>> {
        // SAFETY: any directory that we load after `len` has at least that many entries, and lives
        // as long as `self`.
        (chunk < self.len.load(Acquire))
            .then(|| unsafe { &*self.directory.load(Acquire).add(chunk) })
    }

    #[cold]
    fn allocate(&self, chunk: usize)
    where
        T: Default,
    {
        let entry = self.entry(chunk).unwrap_or_else(|| self.extend_directory(chunk));
        let elements = std::array::from_fn(|_| T::default());
        entry.store(
            Box::into_raw(Box::new(Chunk { elements, check: RaceCheck::default() })),
            Release,
        );
    }

    fn extend_directory(&self, chunk: usize) -> &AtomicPtr<Chunk<T>> {
        let start = |chunk| self.entry(chunk).map_or(null_mut(), |entry| entry.load(Relaxed));
        let len = (chunk + 1).next_power_of_two();
        let larger: Vec<_> = (0..len).map(start).map(AtomicPtr::new).collect();
        self.directory.store(larger.as_ptr().cast_mut(), Release);
        self.len.store(len, Release);
        self.directories.lock().push(larger);
        self.entry(chunk).expect("the directory has grown")
    }
}

impl<T> Drop for Chunks<T> {
    fn drop(&mut self) {
        (0..self.len.load(Relaxed)).for_each(|chunk| drop(self.detach(chunk)));
    }
}
