#![expect(unsafe_code, reason = "a hit must not write to a count that the whole cache shares")]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;

use super::{State, Store};
use crate::BlockId;
use crate::table::Pin;

/// A cached value, pinned in memory.
///
/// The block is not evicted while a handle to it exists. If its key is removed or replaced, the
/// value stays readable, and charged, until the last handle drops. A handle may outlive its cache.
#[must_use = "the block is unpinned as soon as this is dropped"]
pub struct Handle<K, V> {
    pin: ManuallyDrop<Pin<K, V>>,
    /// Not counted: a store keeps itself alive while any of its slots is filled.
    store: NonNull<Store<K, V>>,
}

// SAFETY: a handle stands for an `Arc<Store>`, which is `Send` and `Sync` under these bounds.
unsafe impl<K: Send + Sync, V: Send + Sync> Send for Handle<K, V> {}
// SAFETY: as above.
unsafe impl<K: Send + Sync, V: Send + Sync> Sync for Handle<K, V> {}

impl<K, V> Store<K, V> {
    /// Pins a cached block.
    pub(crate) fn pin(&self, state: &State<K, V>, id: BlockId) -> Handle<K, V> {
        // SAFETY: it is our table.
        unsafe { Handle::new(self, self.table.pin(&state.ids, id)) }
    }

    /// Keeps a block that has been paid for, and that no key leads to, for as long as it has handles.
    pub(crate) fn add_orphan(
        &self,
        state: &mut State<K, V>,
        block: (K, V),
        weight: u64,
    ) -> Handle<K, V> {
        // SAFETY: it is our table.
        unsafe { Handle::new(self, self.table.add_orphan(&mut state.ids, block, weight)) }
    }
}

impl<K, V> Handle<K, V> {
    /// # Safety
    ///
    /// `pin` is from `store`'s table.
    #[inline]
    pub(super) unsafe fn new(store: &Store<K, V>, pin: Pin<K, V>) -> Self {
        Self { pin: ManuallyDrop::new(pin), store: store.into() }
    }

    #[inline]
    pub(super) fn into_pin(this: Self) -> Pin<K, V> {
        // SAFETY: the handle is not dropped, so the field is not used again.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(this).pin) }
    }

    #[inline]
    pub(super) fn pin(this: &Self) -> &Pin<K, V> {
        &this.pin
    }

    #[cold]
    fn drop_watched(store: NonNull<Store<K, V>>, pin: Pin<K, V>) {
        // SAFETY: we still have the pin, so its slot is filled and the store is alive.
        let store = unsafe { store.as_ref() }.share();
        store.release(store.unpin_watched(pin));
        store.compact(1);
    }

    /// The block's key. Written `Handle::key(&handle)`, so that it hides no method of the value.
    #[inline]
    pub fn key(this: &Self) -> &K {
        &this.pin.content().0
    }

    /// The bytes that the block is charged.
    pub fn weight(this: &Self) -> u64 {
        this.pin.header().weight()
    }
}

impl<K, V> Deref for Handle<K, V> {
    type Target = V;

    #[inline]
    fn deref(&self) -> &V {
        &self.pin.content().1
    }
}

impl<K, V: AsRef<T>, T: ?Sized> AsRef<T> for Handle<K, V> {
    fn as_ref(&self) -> &T {
        (**self).as_ref()
    }
}

impl<K, V> Clone for Handle<K, V> {
    #[inline]
    fn clone(&self) -> Self {
        Self { pin: ManuallyDrop::new(self.pin.again()), store: self.store }
    }
}

impl<K, V> Drop for Handle<K, V> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let pin = unsafe { ManuallyDrop::take(&mut self.pin) };
        if let Err(pin) = pin.release() {
            Self::drop_watched(self.store, pin);
        }
    }
}

impl<K, V: fmt::Debug> fmt::Debug for Handle<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
