//! What a model needs in order to run through code that loom cannot see into.

/// Shadows a lock inside another library, such as dashmap. It is nothing in a normal build.
///
/// Loom runs a model's threads in turn on one real thread. If it switched while the real lock was
/// held, the next thread to want that lock would block them all.
#[derive(Debug, Default)]
pub struct ForeignLock(#[cfg(ebbpool_loom)] crate::Mutex<()>, ());

impl ForeignLock {
    /// Call this before taking the real lock, and keep the result until that is released.
    #[inline]
    #[must_use]
    pub fn enter(&self) -> impl Sized {
        #[cfg(ebbpool_loom)]
        return self.0.lock();
        #[cfg(not(ebbpool_loom))]
        self
    }
}

/// Stands for plain memory that is reached through raw pointers. It is nothing in a normal build.
///
/// Loom fails a model in which a write is not ordered with every other read and write.
#[derive(Debug, Default)]
pub struct RaceCheck(#[cfg(ebbpool_loom)] loom::cell::UnsafeCell<()>, ());

impl RaceCheck {
    /// Call this where the memory is read.
    #[inline]
    pub fn read(&self) {
        #[cfg(ebbpool_loom)]
        self.0.with(|_| ());
    }

    /// Call this where the memory is written or freed.
    #[inline]
    pub fn write(&self) {
        #[cfg(ebbpool_loom)]
        self.0.with_mut(|_| ());
    }
}

/// Whether this is a loom build, in which tables are tiny and rare steps are taken every time.
pub const IS_MODEL: bool = cfg!(ebbpool_loom);

/// Goes between a `SeqCst` write and a `SeqCst` load. It is nothing in a normal build.
///
/// Loom treats such accesses as `AcqRel`, and needs a fence to give them the order that they have.
#[inline]
pub fn model_seq_cst() {
    #[cfg(ebbpool_loom)]
    crate::atomic::fence(crate::atomic::Ordering::SeqCst);
}

/// A fast hasher with a random seed.
#[cfg(not(ebbpool_loom))]
pub type HashState = foldhash::fast::RandomState;

/// Loom replays a model many times and needs the same steps each time, so the seed is fixed.
#[cfg(ebbpool_loom)]
pub type HashState = foldhash::fast::FixedState;
