//! Where blocks live, and how keys find them.
//!
//! A block's key and value sit in a slot. A slot is freed only after a [grace period](readers), so a
//! hit can pin one on a mere guess and check the key afterwards, with no lock. That is what the
//! `unsafe` here buys; the `cache` benchmark measures it.
//!
//! A slot's content may be read by whoever has a [`Pin`] on it, or holds the cache's lock and finds
//! it live. It is emptied only through a [`Frozen`] or by its last pin. Methods that take [`Ids`]
//! run under the cache's lock, which is where the one `Ids` of a table is kept.

#![expect(unsafe_code, reason = "a block's pin count is also its reference count")]

mod chunks;
mod compaction;
mod hazards;
mod header;
mod ids;
mod index;
mod pin;
mod readers;
mod slots;

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ebbpool_sync::HashState;

use self::chunks::{CHUNK, Chunks, Guard};
use self::hazards::{Hazards, RecordId};
use self::header::{AfterUnpin, Word};
pub(crate) use self::header::{Busy, Header};
pub(crate) use self::ids::Ids;
use self::index::{Candidates, Index, Probe};
pub(crate) use self::pin::Pin;
pub(crate) use self::readers::Reader;
use self::readers::Readers;
use self::slots::{SlotRef, Slots};
use crate::BlockId;
use crate::expiry::{Lifetime, SharedLifetime};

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

impl From<KeyHash> for u32 {
    fn from(hash: KeyHash) -> Self {
        hash.0
    }
}

impl From<u32> for KeyHash {
    fn from(bits: u32) -> Self {
        Self(bits)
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

/// What a look-up without the lock found at its first try.
pub(crate) enum Guess<K, V> {
    /// A block with the right hash, and whether it expires.
    Pinned(Pin<K, V>, bool),
    Absent,
    Unsure,
}

pub(crate) struct Table<K, V> {
    hasher: HashState,
    index: Index,
    slots: Slots<(K, V)>,
    /// By id, for the blocks that expire.
    lifetimes: Chunks<SharedLifetime>,
    pub(crate) hazards: Hazards,
    readers: Readers,
    needs_compaction: AtomicBool,
}

/// What a thread may do without the cache's lock.
impl<K, V> Table<K, V> {
    pub(crate) fn new() -> Self {
        Self {
            hasher: HashState::default(),
            index: Index::new(),
            slots: Slots::new(),
            lifetimes: Chunks::new(),
            hazards: Hazards::new(),
            readers: Readers::new(),
            needs_compaction: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(crate) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> KeyHash {
        KeyHash(self.hasher.hash_one(key) as u32)
    }

    /// This thread's reader, which it passes to the methods below.
    #[inline]
    pub(crate) fn reader(&self) -> &Arc<Reader> {
        self.readers.current().unwrap_or_else(|| self.readers.register(&self.hazards))
    }

    pub(crate) fn all_readers(&self) -> Vec<Arc<Reader>> {
        self.readers.all()
    }

    /// Whether no block has this hash. It may be false although none has.
    #[inline]
    pub(crate) fn is_absent(&self, reader: &Reader, hash: KeyHash) -> bool {
        matches!(self.index.probe(reader.enter().guard(), hash), Probe::Absent)
    }

    /// Pins the block that most likely has this hash. Lock-free.
    #[inline(always)]
    pub(crate) fn guess(&self, reader: &Reader, hash: KeyHash, is_hit: bool) -> Guess<K, V> {
        let (section, record) = (reader.enter(), is_hit.then_some(reader.record));
        match self.index.probe(section.guard(), hash) {
            Probe::Likely(id)
                if let Some((pin, word)) = self.pin_slot(section.guard(), id, hash, record) =>
            {
                Guess::Pinned(pin, word.expires())
            }
            Probe::Absent => Guess::Absent,
            _ => Guess::Unsure,
        }
    }

    pub(crate) fn candidates(&self, reader: &Reader, hash: KeyHash) -> Candidates {
        self.index.candidates(reader.enter().guard(), hash)
    }

    /// Pins the slot if it has a cached block with this hash. Lock-free.
    pub(crate) fn try_pin(
        &self,
        reader: &Reader,
        (id, hash): (BlockId, KeyHash),
        is_hit: bool,
    ) -> Option<Pin<K, V>> {
        self.pin_slot(reader.enter().guard(), id, hash, is_hit.then_some(reader.record))
            .map(|(pin, _)| pin)
    }

    /// Shows `read` the lifetime of a pinned block that expires. `read` runs no user code.
    pub(crate) fn with_lifetime<R>(
        &self,
        block: BlockId,
        read: impl FnOnce(&SharedLifetime) -> R,
    ) -> R {
        let section = self.reader().enter();
        read(self.lifetimes.get(section.guard(), block.index()).expect("the block expires"))
    }

    /// With the reader's `record` this is a hit, which marks the block or else sets a hazard pointer.
    #[inline(always)]
    fn pin_slot(
        &self,
        guard: Guard<'_>,
        id: BlockId,
        hash: KeyHash,
        record: Option<RecordId>,
    ) -> Option<(Pin<K, V>, Word)> {
        let (header, slot) = self.slots.get(guard, id)?;
        let word = header.load();
        let (slot, word) = if word.is_shared(hash)
            && let Some(hazard) = record.and_then(|record| self.hazards.protect(record, id))
        {
            let word = header.load();
            if word.is_shared(hash) {
                // SAFETY: those are the two steps.
                return Some((unsafe { Pin::protected(id, slot, hazard) }, word));
            }
            // A pin that was counted for us is on the id's present slot, which may be in a new chunk.
            let (header, slot) = hazard.clear().then(|| self.slots.get(guard, id))??;
            (slot, header.load())
        } else {
            (slot, header.pin(word, hash, record.is_some())?)
        };
        // SAFETY: we have added a pin, or have been given one for our hazard pointer.
        Some((unsafe { Pin::counted(id, slot) }, word))
    }
}

/// What the holder of the cache's lock may do.
impl<K, V> Table<K, V> {
    #[inline(always)]
    pub(crate) fn header<'a>(&'a self, ids: &'a Ids, id: BlockId) -> &'a Header {
        self.slot(ids, id).0
    }

    /// `None` if the block does not expire.
    #[inline]
    pub(crate) fn lifetime<'a>(&'a self, ids: &'a Ids, id: BlockId) -> Option<&'a SharedLifetime> {
        self.header(ids, id).expires().then(|| self.lifetimes.get(ids.guard(), id.index()))?
    }

    /// Pins a cached block.
    pub(crate) fn pin(&self, ids: &Ids, id: BlockId) -> Pin<K, V> {
        let hash = self.header(ids, id).hash();
        self.pin_slot(ids.guard(), id, hash, None).expect("the block is cached").0
    }

    /// The id of `key`'s block.
    #[inline(always)]
    pub(crate) fn find<Q>(&self, ids: &Ids, hash: KeyHash, key: &Q) -> Option<BlockId>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let holds_key = |&id: &BlockId| {
            let slot = self.slots.get(ids.guard(), id).filter(|(header, _)| header.is_live());
            // SAFETY: a live slot is filled, and we hold the cache's lock.
            slot.is_some_and(|(_, slot)| unsafe { slot.content() }.0.borrow() == key)
        };
        match self.index.probe(ids.guard(), hash) {
            Probe::Absent => None,
            Probe::Likely(id) if holds_key(&id) => Some(id),
            _ => self.index.candidates(ids.guard(), hash).ids.into_iter().find(holds_key),
        }
    }

    /// Adds a block, in the place of the one that it `replaces`, which has been invalidated or frozen.
    #[inline]
    pub(crate) fn link(
        &self,
        ids: &mut Ids,
        (hash, weight, lifetime): (KeyHash, u64, Option<Lifetime>),
        block: (K, V),
        replaces: Option<BlockId>,
    ) -> BlockId {
        let id = self.fill(ids, block, lifetime);
        ids.slack = ids.slack.saturating_sub(1);
        match replaces {
            Some(old) => self.index.replace(ids.guard(), hash, old, id),
            None => self.index.insert(ids.guard(), hash, id, ids.len()),
        }
        // Last, so that whoever hits the block by a stale id cannot go on to miss it in the index.
        self.header(ids, id).publish(hash, weight, lifetime.is_some(), false);
        id
    }

    /// [`take`](Self::take) and [`link`](Self::link) in one step, in which the new block gets the
    /// old one's id. It does not expire, and its key has no block.
    #[inline(always)]
    pub(crate) fn swap(
        &self,
        ids: &mut Ids,
        Frozen(id): Frozen,
        (hash, weight): (KeyHash, u64),
        block: (K, V),
    ) -> (K, V) {
        let (header, slot) = self.slot(ids, id);
        self.index.remove(ids.guard(), header.hash(), id);
        // SAFETY: a frozen slot is filled, is not live and has no pins.
        let old = unsafe { slot.empty() };
        // SAFETY: and now it is empty.
        unsafe { slot.fill(block) };
        self.index.insert(ids.guard(), hash, id, ids.len());
        header.publish(hash, weight, false, false);
        old
    }

    /// Gives a slot to a block that no key leads to.
    pub(crate) fn add_orphan(&self, ids: &mut Ids, block: (K, V), weight: u64) -> Pin<K, V> {
        let id = self.fill(ids, block, None);
        ids.slack = ids.slack.saturating_sub(1);
        let (header, slot) = self.slot(ids, id);
        header.publish_orphan(weight);
        // SAFETY: an orphan starts with one pin.
        unsafe { Pin::counted(id, slot) }
    }

    /// Freezes a cached block, unless it is pinned or, with `second_chance`, has been hit.
    #[inline(always)]
    pub(crate) fn freeze(
        &self,
        ids: &Ids,
        id: BlockId,
        second_chance: bool,
    ) -> Result<Frozen, Busy> {
        let header = self.header(ids, id);
        header.freeze(second_chance, || self.hazards.count_pins(id, header)).map(|()| Frozen(id))
    }

    pub(crate) fn unfreeze(&self, ids: &Ids, frozen: Frozen) {
        self.header(ids, frozen.0).unfreeze();
    }

    /// Stops a cached block from being pinned by its key, whether or not it is pinned now.
    pub(crate) fn invalidate(&self, ids: &Ids, id: BlockId) -> Access<K, V> {
        let (header, slot) = self.slot(ids, id);
        if header.invalidate(|| self.hazards.count_pins(id, header)) {
            Access::Frozen(Frozen(id))
        } else {
            // SAFETY: `invalidate` has added a pin for us.
            Access::Pinned(unsafe { Pin::counted(id, slot) })
        }
    }

    /// Takes a frozen block out of the index and out of its slot.
    #[inline(always)]
    pub(crate) fn take(&self, ids: &mut Ids, Frozen(id): Frozen) -> (K, V) {
        let (header, slot) = self.slot(ids, id);
        self.index.remove(ids.guard(), header.hash(), id);
        ids.give_back(id);
        self.add_slack(ids, 1);
        // SAFETY: a frozen slot is filled, is not live and has no pins.
        unsafe { slot.empty() }
    }

    /// Takes an orphan out of the index.
    pub(crate) fn unlink(&self, ids: &mut Ids, orphan: BlockId) {
        self.index.remove(ids.guard(), self.header(ids, orphan).hash(), orphan);
    }

    /// Drops a counted pin.
    pub(crate) fn unpin(&self, ids: &mut Ids, pin: Pin<K, V>) -> Unpinned<K, V> {
        let unpinned = match pin.header().unpin() {
            AfterUnpin::Pinned => return Unpinned::StillPinned,
            AfterUnpin::Evictable => Unpinned::Evictable,
            AfterUnpin::Frozen => Unpinned::Freed(self.take(ids, Frozen(pin.id()))),
        };
        if ids.compaction.stragglers > 0 && pin.id().index() > ids.len() + CHUNK {
            // It may be all that has kept its chunk from being freed.
            self.add_slack(ids, CHUNK);
        }
        unpinned
    }

    #[inline]
    fn slot<'a>(&'a self, ids: &'a Ids, id: BlockId) -> (&'a Header, SlotRef<(K, V)>) {
        self.slots.get(ids.guard(), id).expect("the slot is filled")
    }

    /// Puts a block in the lowest vacant slot, where no reader sees it yet.
    #[inline]
    fn fill(&self, ids: &mut Ids, block: (K, V), lifetime: Option<Lifetime>) -> BlockId {
        let id = ids.take();
        let slot = self.slots.get_or_allocate(ids.guard(), id);
        // SAFETY: a vacant slot is empty, is not live and has no pins.
        unsafe { slot.fill(block) };
        if let Some(lifetime) = lifetime {
            self.lifetimes.get_or_allocate(ids.guard(), id.index()).set(lifetime);
        }
        id
    }
}
