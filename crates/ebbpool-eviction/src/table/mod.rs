//! Where blocks live, and how keys find them.
//!
//! A block's key and value sit in a slot. Slots are reused but never freed, so a hit can pin one on
//! a mere guess and check the key afterwards, with no lock. That is what the `unsafe` here buys;
//! the `cache` benchmark measures it.
//!
//! A slot's content may be read by whoever has a [`Pin`] on it, or holds the cache's lock and finds
//! it live. It is emptied only through a [`Frozen`] or by its last pin. Methods that take [`Ids`]
//! run under the cache's lock, which is where the one `Ids` of a table is kept.

#![expect(unsafe_code, reason = "a block's pin count is also its reference count")]

mod chunks;
mod hazards;
mod header;
mod index;
mod pin;
mod slots;

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};

use ebbpool_sync::HashState;

use self::hazards::Hazards;
pub(crate) use self::hazards::RecordId;
use self::header::AfterUnpin;
pub(crate) use self::header::{Busy, Header};
use self::index::Index;
pub(crate) use self::index::Probe;
pub(crate) use self::pin::Pin;
use self::slots::{SlotRef, Slots};
use crate::BlockId;

/// A key's hash. It is stored with the block, which can then be found without the key's code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct KeyHash(u32);

impl KeyHash {
    /// The 64 bits that hash tables and evictors expect.
    #[inline]
    pub(crate) fn spread(self) -> u64 {
        let product = u64::from(self.0).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ (product >> 32)
    }
}

/// Which slots are vacant.
#[derive(Debug, Default)]
pub(crate) struct Ids {
    vacant: Vec<BlockId>,
    issued: u32,
}

impl Ids {
    pub(crate) fn all_vacant(&self) -> bool {
        self.vacant.len() == self.issued as usize
    }
}

/// The sole right to a block that is still in the index: it has no pins, and can get none.
#[derive(Debug)]
#[must_use = "a frozen block can be neither read nor evicted"]
pub(crate) struct Frozen(BlockId);

impl Frozen {
    pub(crate) fn id(&self) -> BlockId {
        self.0
    }
}

/// How the cache holds a block that can no longer be pinned by its key, but is still in the index.
pub(crate) enum Access<K, V> {
    Frozen(Frozen),
    Pinned(Pin<K, V>),
}

/// The outcome of [`Table::unpin`].
pub(crate) enum Unpinned<K, V> {
    StillPinned,
    Evictable,
    Freed((K, V)),
}

/// The key may have a block that is frozen, or being replaced or moved. Ask again under the
/// cache's lock.
#[derive(Debug)]
pub(crate) struct Unsettled;

pub(crate) struct Table<K, V> {
    hasher: HashState,
    index: Index,
    slots: Slots<(K, V)>,
    pub(crate) hazards: Hazards,
}

impl<K, V> Table<K, V> {
    pub(crate) fn new() -> Self {
        Self {
            hasher: HashState::default(),
            index: Index::new(),
            slots: Slots::new(),
            hazards: Hazards::new(),
        }
    }

    #[inline]
    pub(crate) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> KeyHash {
        KeyHash(self.hasher.hash_one(key) as u32)
    }

    #[inline]
    pub(crate) fn header(&self, id: BlockId) -> &Header {
        self.slot(id).0
    }

    #[inline]
    pub(crate) fn probe(&self, hash: KeyHash) -> Probe {
        self.index.probe(hash)
    }

    /// See [`Index::search`].
    pub(crate) fn search<R>(
        &self,
        hash: KeyHash,
        test: impl FnMut(BlockId) -> Option<R>,
    ) -> Result<Option<R>, Unsettled> {
        self.index.search(hash, test)
    }

    /// Pins the slot if it has a cached block with this hash. Lock-free.
    ///
    /// With the `reader`'s record this is a hit, which marks the block or else sets a hazard pointer.
    #[inline(always)]
    pub(crate) fn try_pin(
        &self,
        id: BlockId,
        hash: KeyHash,
        reader: Option<RecordId>,
    ) -> Option<Pin<K, V>> {
        let (header, slot) = self.slots.get(id)?;
        let word = header.load();
        let pinned = if word.is_shared(hash)
            && let Some(hazard) = reader.and_then(|record| self.hazards.protect(record, id))
        {
            if header.load().is_shared(hash) {
                // SAFETY: those are the two steps.
                return Some(unsafe { Pin::protected(id, slot, hazard) });
            }
            hazard.clear()
        } else {
            header.pin(word, hash, reader.is_some())
        };
        // SAFETY: we have added a pin, or have been given one for our hazard pointer.
        pinned.then(|| unsafe { Pin::counted(id, slot) })
    }

    /// Pins a cached block.
    pub(crate) fn pin(&self, _: &Ids, id: BlockId) -> Pin<K, V> {
        self.try_pin(id, self.header(id).hash(), None).expect("the block is cached")
    }

    /// The id of `key`'s block.
    #[inline]
    pub(crate) fn find<Q>(&self, _: &Ids, hash: KeyHash, key: &Q) -> Option<BlockId>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let holds_key = |id| {
            let (_, slot) = self.slots.get(id).filter(|(header, _)| header.is_live())?;
            // SAFETY: a live slot is filled, and we hold the cache's lock.
            (unsafe { slot.content() }.0.borrow() == key).then_some(id)
        };
        match self.probe(hash) {
            Probe::Absent => None,
            Probe::Likely(id) if holds_key(id).is_some() => Some(id),
            _ => self.search(hash, holds_key).unwrap_or(None),
        }
    }

    /// Adds a block, in the place of the one that it `replaces`, which has been invalidated or frozen.
    #[inline]
    pub(crate) fn link(
        &self,
        ids: &mut Ids,
        (hash, weight): (KeyHash, u64),
        block: (K, V),
        replaces: Option<BlockId>,
    ) -> (BlockId, &Header) {
        let (id, header, _) = self.fill(ids, block);
        match replaces {
            Some(old) => self.index.replace(hash, old, id),
            None => self.index.insert(hash, id),
        }
        // Last, so that whoever hits the block by a stale id cannot go on to miss it in the index.
        header.publish(hash, weight);
        (id, header)
    }

    /// Gives a slot to a block that no key leads to.
    pub(crate) fn add_orphan(&self, ids: &mut Ids, block: (K, V), weight: u64) -> Pin<K, V> {
        let (id, header, slot) = self.fill(ids, block);
        header.publish_orphan(weight);
        // SAFETY: an orphan starts with one pin.
        unsafe { Pin::counted(id, slot) }
    }

    /// Freezes a cached block, unless it is pinned or, with `second_chance`, has been hit.
    #[inline]
    pub(crate) fn freeze(&self, _: &Ids, id: BlockId, second_chance: bool) -> Result<Frozen, Busy> {
        let header = self.header(id);
        header.freeze(second_chance, || self.hazards.count_pins(id, header)).map(|()| Frozen(id))
    }

    pub(crate) fn unfreeze(&self, frozen: Frozen) {
        self.header(frozen.0).unfreeze();
    }

    /// Stops a cached block from being pinned by its key, whether or not it is pinned now.
    pub(crate) fn invalidate(&self, _: &Ids, id: BlockId) -> Access<K, V> {
        let (header, slot) = self.slot(id);
        if header.invalidate(|| self.hazards.count_pins(id, header)) {
            Access::Frozen(Frozen(id))
        } else {
            // SAFETY: `invalidate` has added a pin for us.
            Access::Pinned(unsafe { Pin::counted(id, slot) })
        }
    }

    /// Takes a frozen block out of the index and out of its slot.
    #[inline]
    pub(crate) fn take(&self, ids: &mut Ids, Frozen(id): Frozen) -> (K, V) {
        let (header, slot) = self.slot(id);
        self.index.remove(header.hash(), id);
        ids.vacant.push(id);
        // SAFETY: a frozen slot is filled, is not live and has no pins.
        unsafe { slot.empty() }
    }

    /// Takes an orphan out of the index.
    pub(crate) fn unlink(&self, _: &mut Ids, orphan: BlockId) {
        self.index.remove(self.header(orphan).hash(), orphan);
    }

    /// Drops a counted pin.
    pub(crate) fn unpin(&self, ids: &mut Ids, pin: Pin<K, V>) -> Unpinned<K, V> {
        match pin.header().unpin() {
            AfterUnpin::Pinned => Unpinned::StillPinned,
            AfterUnpin::Evictable => Unpinned::Evictable,
            AfterUnpin::Frozen => Unpinned::Freed(self.take(ids, Frozen(pin.id()))),
        }
    }

    #[inline]
    fn slot(&self, id: BlockId) -> (&Header, SlotRef<(K, V)>) {
        self.slots.get(id).expect("the id was issued")
    }

    #[inline]
    fn fill(&self, ids: &mut Ids, block: (K, V)) -> (BlockId, &Header, SlotRef<(K, V)>) {
        let id = ids.vacant.pop().unwrap_or_else(|| self.issue(ids));
        let (header, slot) = self.slot(id);
        // SAFETY: a vacant slot is empty, is not live and has no pins.
        unsafe { slot.fill(block) };
        (id, header, slot)
    }

    fn issue(&self, ids: &mut Ids) -> BlockId {
        let id = BlockId::new(ids.issued);
        self.index.grow_for(id);
        self.slots.grow_for(id);
        ids.issued += 1;
        id
    }
}
