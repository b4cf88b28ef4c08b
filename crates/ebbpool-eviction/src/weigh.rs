//! How many bytes a value is charged for.

use std::collections::{HashMap, VecDeque};
use std::hash::{Hash, Hasher};
use std::mem::needs_drop;
use std::sync::Arc;

/// A value that knows how much memory it owns.
///
/// ```
/// # use ebbpool_eviction::Weigh;
/// struct Page { number: u32, rows: Vec<String> }
///
/// impl Weigh for Page {
///     fn heap_bytes(&self) -> u64 {
///         self.rows.heap_bytes()
///     }
/// }
/// ```
pub trait Weigh {
    /// The bytes that dropping the value would free, not counting `size_of::<Self>()`.
    fn heap_bytes(&self) -> u64;
}

macro_rules! owns_nothing {
    ($($plain:ty),*) => {$(
        impl Weigh for $plain {
            #[inline]
            fn heap_bytes(&self) -> u64 {
                0
            }
        }
    )*};
}

owns_nothing!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);
owns_nothing!((), bool, char, str);

/// What `items` own. Plain items own nothing, so a buffer of bytes is weighed without a loop.
fn owned_by<'a, T: Weigh + 'a>(items: impl IntoIterator<Item = &'a T>) -> u64 {
    if needs_drop::<T>() {
        items.into_iter().map(T::heap_bytes).fold(0, u64::saturating_add)
    } else {
        0
    }
}

fn collection<'a, T: Weigh + 'a>(capacity: usize, items: impl IntoIterator<Item = &'a T>) -> u64 {
    owned_by(items).saturating_add((capacity * size_of::<T>()) as u64)
}

/// A value's own size and what it owns.
pub(crate) fn total_bytes<T: Weigh + ?Sized>(value: &T) -> u64 {
    value.heap_bytes().saturating_add(size_of_val(value) as u64)
}

impl<T: ?Sized> Weigh for &T {
    fn heap_bytes(&self) -> u64 {
        0
    }
}

impl Weigh for String {
    fn heap_bytes(&self) -> u64 {
        self.capacity() as u64
    }
}

impl<T: Weigh> Weigh for [T] {
    fn heap_bytes(&self) -> u64 {
        owned_by(self)
    }
}

impl<T: Weigh, const N: usize> Weigh for [T; N] {
    fn heap_bytes(&self) -> u64 {
        owned_by(self)
    }
}

impl<T: Weigh> Weigh for Option<T> {
    fn heap_bytes(&self) -> u64 {
        owned_by(self)
    }
}

impl<T: Weigh> Weigh for Vec<T> {
    fn heap_bytes(&self) -> u64 {
        collection(self.capacity(), self)
    }
}

impl<T: Weigh> Weigh for VecDeque<T> {
    fn heap_bytes(&self) -> u64 {
        collection(self.capacity(), self)
    }
}

impl<K: Weigh, V: Weigh, S> Weigh for HashMap<K, V, S> {
    fn heap_bytes(&self) -> u64 {
        // Seven buckets in eight can be filled, and each has a control byte.
        let table = (self.capacity() * 8).div_ceil(7) * (size_of::<(K, V)>() + 1);
        owned_by(self.keys()).saturating_add(owned_by(self.values())).saturating_add(table as u64)
    }
}

impl<T: Weigh + ?Sized> Weigh for Box<T> {
    fn heap_bytes(&self) -> u64 {
        total_bytes(&**self)
    }
}

/// The whole allocation, however many others share it.
impl<T: Weigh + ?Sized> Weigh for Arc<T> {
    fn heap_bytes(&self) -> u64 {
        total_bytes(&**self).saturating_add(2 * size_of::<usize>() as u64)
    }
}

impl<A: Weigh, B: Weigh> Weigh for (A, B) {
    fn heap_bytes(&self) -> u64 {
        self.0.heap_bytes().saturating_add(self.1.heap_bytes())
    }
}

impl<A: Weigh, B: Weigh, C: Weigh> Weigh for (A, B, C) {
    fn heap_bytes(&self) -> u64 {
        self.0.heap_bytes().saturating_add(self.1.heap_bytes()).saturating_add(self.2.heap_bytes())
    }
}

/// What the cache and its evictor spend on a block, apart from the key and the value.
const BOOKKEEPING_BYTES: usize = 128;

/// What they spend on a block that expires, on top of that.
pub(crate) const EXPIRY_BYTES: u64 = 64;

/// What a block is charged on top of what its value owns.
pub(crate) fn overhead<K: Hash, V>(key: &K) -> u64 {
    key_heap_bytes(key) + (BOOKKEEPING_BYTES + size_of::<(K, V)>()) as u64
}

/// Keys need not implement [`Weigh`]: one that owns memory is taken to own as much as it hashes.
pub(crate) fn key_heap_bytes<K: Hash>(key: &K) -> u64 {
    let mut hashed = ByteCount(0);
    if needs_drop::<K>() {
        key.hash(&mut hashed);
    }
    hashed.finish()
}

struct ByteCount(u64);

impl Hasher for ByteCount {
    fn write(&mut self, bytes: &[u8]) {
        self.0 += bytes.len() as u64;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
