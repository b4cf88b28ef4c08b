//! The cached bytes of all the stores in a budget, and the charge for bytes that are not cached.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ebbpool::{Cache, Handle, MemoryManager, Reservation, UnrollReservation};
use ebbpool_lirs::Lirs;

use super::objects::Object;

/// A range is cached only if this many of its size fit in the budget.
const FEWEST_BLOCKS: u64 = 4;
/// Covers a block's entry in the cache and, should it be the only one, its [`Object`].
const BLOCK_OVERHEAD_BYTES: u64 = 768;

type Key = (u64, Range<u64>);

#[derive(Debug)]
struct Block {
    bytes: Bytes,
    _object: Arc<Object>,
}

/// Byte ranges by version of an object. All bytes that come from here are charged until the last
/// reader drops them.
#[derive(Debug, Clone)]
pub(crate) struct Blocks {
    manager: MemoryManager,
    cache: Cache<Key, Block>,
}

impl Blocks {
    pub(crate) fn new(manager: &MemoryManager) -> Self {
        let cache = manager.cache_builder(Lirs::default()).name("object ranges").build();
        Self { manager: manager.clone(), cache }
    }

    /// The size of the largest range that is kept.
    pub(super) fn largest(&self) -> u64 {
        self.manager.heap().layout().storage / FEWEST_BLOCKS
    }

    /// Whether `length` bytes of `object` may be cached.
    pub(super) fn accepts(&self, object: &Object, length: u64) -> bool {
        object.is_cacheable() && length <= self.largest()
    }

    pub(super) fn contains(&self, object: &Object, range: &Range<u64>) -> bool {
        self.cache.contains(&(object.id, range.clone()))
    }

    pub(super) fn get(&self, object: &Object, range: &Range<u64>) -> Option<Bytes> {
        self.cache.get(&(object.id, range.clone())).map(pinned)
    }

    /// Charges for `bytes` of `range` of `object`, if queries leave room for them.
    pub(super) fn try_charge(
        &self,
        object: &Object,
        range: &Range<u64>,
        bytes: u64,
    ) -> Option<Charge> {
        let mut room = self.cache.reserve((object.id, range.clone()));
        room.grow(bytes).is_ok().then_some(Charge::Storage(room))
    }

    /// Charges for `bytes` that are about to be read from `range` of `object`.
    pub(super) fn charge(&self, object: &Object, range: &Range<u64>, bytes: u64) -> Charge {
        if let Some(charge) = self.try_charge(object, range, bytes) {
            return charge;
        }
        // A read cannot spill or wait, so the operators have to make room.
        let mut debt = self.manager.task("object store").reservation("reads");
        let _ = debt.force_grow(bytes);
        Charge::Execution(debt)
    }

    /// Caches `bytes` as `range` of `object` if there is room, and returns them to their reader.
    /// They must be an allocation of their own, and `charge` must be for them.
    pub(super) fn keep(
        &self,
        object: &Arc<Object>,
        range: &Range<u64>,
        bytes: Bytes,
        mut charge: Charge,
    ) -> Bytes {
        let length = bytes.len() as u64;
        let weight = length + 3 * object.path.as_ref().len() as u64 + BLOCK_OVERHEAD_BYTES;
        if let Charge::Storage(room) = &mut charge
            && self.accepts(object, length)
            // A refusal means that queries have the memory, and they come first.
            && room.commit(Block { bytes: bytes.clone(), _object: object.clone() }, weight).is_ok()
        {
            return match self.cache.peek(&(object.id, range.clone())) {
                Some(block) => pinned(block),
                None => self.charge(object, range, length).attach(bytes),
            };
        }
        charge.attach(bytes)
    }
}

fn pinned(block: Handle<Key, Block>) -> Bytes {
    let bytes = block.bytes.clone();
    Bytes::from_owner(Charged { bytes, _charge: block })
}

/// Pays for bytes that are not a block of the cache.
#[must_use = "the bytes go back to the budget as soon as this is dropped"]
#[expect(private_interfaces, reason = "only this module looks inside")]
pub(super) enum Charge {
    Storage(UnrollReservation<Key, Block>),
    Execution(#[expect(dead_code, reason = "held for its drop")] Reservation),
}

impl Charge {
    /// The same bytes, which keep this charge until they and all their slices are dropped.
    pub(super) fn attach(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Charged { bytes, _charge: self })
    }
}

struct Charged<C> {
    bytes: Bytes,
    _charge: C,
}

impl<C> AsRef<[u8]> for Charged<C> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
