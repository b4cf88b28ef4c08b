use std::sync::{PoisonError, TryLockError};

pub use crate::platform::MutexGuard;

/// A mutex that a panic does not poison.
///
/// Users' policies, evictors and keys run under these locks and may panic. The guarded state is
/// consistent whenever they are called, and the memory still has to come back afterwards.
#[derive(Debug, Default)]
pub struct Mutex<T>(crate::platform::Mutex<T>);

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub fn new(value: T) -> Self {
        Self(crate::platform::Mutex::new(value))
    }

    /// Blocks until the lock is ours.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the lock if nobody holds it.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}
