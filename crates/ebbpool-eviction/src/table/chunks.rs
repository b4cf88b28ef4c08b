//! An array that grows without moving, so that readers need no lock.

use ebbpool_sync::atomic::Ordering::{Acquire, Relaxed, Release};
use ebbpool_sync::atomic::{AtomicPtr, AtomicUsize};
use ebbpool_sync::{IS_MODEL, Mutex};

const CHUNK: usize = if IS_MODEL { 4 } else { 512 };

/// It starts with one chunk, and frees nothing until it is dropped.
pub(super) struct Chunks<T> {
    /// Raised with Release once `directory` leads to that many elements.
    len: AtomicUsize,
    /// The start of [`Allocations::directory`].
    directory: AtomicPtr<Start<T>>,
    allocations: Mutex<Allocations<T>>,
}

/// The start of a chunk. It never changes; the atomic only makes it `Send` and `Sync`.
type Start<T> = std::sync::atomic::AtomicPtr<T>;

struct Allocations<T> {
    chunks: Vec<Vec<T>>,
    /// Never reallocated: a full one is copied, and kept for readers who are still in it.
    directory: Vec<Start<T>>,
    outgrown: Vec<Vec<Start<T>>>,
}

// SAFETY: `get` shares the elements between threads, and any thread may drop them.
unsafe impl<T: Send + Sync> Sync for Chunks<T> {}

impl<T: Default> Chunks<T> {
    pub(super) fn new() -> Self {
        let (chunks, directory, outgrown) = Default::default();
        let allocations = Mutex::new(Allocations { chunks, directory, outgrown });
        let this =
            Self { len: 0.into(), directory: AtomicPtr::new(std::ptr::null_mut()), allocations };
        this.grow_for(0);
        this
    }

    #[inline]
    pub(super) fn get(&self, index: u32) -> Option<&T> {
        let index = index as usize;
        // SAFETY: any directory that we load after `len` leads to at least that many elements, and
        // it and they live as long as `self`.
        (index < self.len.load(Acquire)).then(|| unsafe {
            let start = &*self.directory.load(Acquire).add(index / CHUNK);
            &*start.load(Relaxed).add(index % CHUNK)
        })
    }

    /// Makes sure that there is an element at `index`.
    #[inline]
    pub(super) fn grow_for(&self, index: u32) {
        while index as usize >= self.len.load(Relaxed) {
            self.add_chunk();
        }
    }

    #[cold]
    fn add_chunk(&self) {
        let mut allocations = self.allocations.lock();
        let Allocations { chunks, directory, outgrown } = &mut *allocations;
        if directory.len() == directory.capacity() {
            let mut larger = Vec::with_capacity(2 * directory.len() + 1);
            larger.extend(directory.iter().map(|start| Start::new(start.load(Relaxed))));
            outgrown.push(std::mem::replace(directory, larger));
        }
        let chunk: Vec<T> = (0..CHUNK).map(|_| T::default()).collect();
        directory.push(Start::new(chunk.as_ptr().cast_mut()));
        chunks.push(chunk);
        self.directory.store(directory.as_ptr().cast_mut(), Release);
        self.len.store(chunks.len() * CHUNK, Release);
    }
}
