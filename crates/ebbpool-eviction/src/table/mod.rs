//! Where blocks live, and how keys find them.
//!
//! A block's key and value sit in a slot. Slots are reused but never freed, so a hit can pin one on
//! a mere guess and check the key afterwards: two atomic writes to the block's own word, and no
//! lock. That is what the `unsafe` here buys; `benches/benches/cache.rs` measures it.
//!
//! A slot's content may be read by whoever has a [`Pin`] on it, or finds its id in the index and
//! still holds the shard's lock or the cache's. It is emptied only through a [`Claim`], which
//! proves that there are no pins, and only after its id has left the index. Methods that take
//! [`Ids`] run under the cache's lock, which is where the one `Ids` of a table is kept.

#![expect(unsafe_code, reason = "a block's pin count is also its reference count")]

mod header;
mod hints;
mod slots;

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::ptr::NonNull;

use dashmap::{DashMap, SharedValue};
use ebbpool_sync::{ForeignLock, HashState};

use self::header::Left;
pub(crate) use self::header::{Header, Kept};
use self::hints::Hints;
use self::slots::Slots;
use crate::BlockId;

/// A key's hash, in two halves.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KeyHash {
    /// Stored with the block, so that it can be found again without running the key's code.
    pub(crate) tag: u32,
    rest: u32,
}

/// Spreads a tag over the 64 bits that hash tables and evictors expect.
#[inline]
pub(crate) fn spread(tag: u32) -> u64 {
    let product = u64::from(tag).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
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

/// The sole right to a block that is still in the index.
#[derive(Debug)]
#[must_use = "a claimed block can be neither read nor evicted"]
pub(crate) struct Claim(BlockId);

impl Claim {
    pub(crate) fn id(&self) -> BlockId {
        self.0
    }
}

/// One count in a block's word. The table must not be dropped while it has a filled slot.
#[must_use = "a pin has to be handed back to the table"]
pub(crate) struct Pin<K, V> {
    header: NonNull<Header>,
    content: NonNull<(K, V)>,
    id: BlockId,
}

// SAFETY: a pin shares the key and the value, and the last one takes them, as an `Arc` would.
unsafe impl<K: Send + Sync, V: Send + Sync> Send for Pin<K, V> {}
// SAFETY: as above.
unsafe impl<K: Send + Sync, V: Send + Sync> Sync for Pin<K, V> {}

impl<K, V> Pin<K, V> {
    #[inline]
    pub(crate) fn id(&self) -> BlockId {
        self.id
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: a pinned slot is filled, so its table is alive.
        unsafe { self.header.as_ref() }
    }

    #[inline]
    pub(crate) fn content(&self) -> &(K, V) {
        // SAFETY: a pinned slot cannot be claimed, and so is not emptied.
        unsafe { self.content.as_ref() }
    }

    #[inline]
    pub(crate) fn again(&self) -> Self {
        self.header().pin_again();
        Self { ..*self }
    }

    /// Unpins without a lock, or hands the pin back for [`Table::unpin`].
    #[inline]
    pub(crate) fn release(self) -> Result<(), Self> {
        if self.header().unpin_unwatched() { Ok(()) } else { Err(self) }
    }
}

/// A block that can no longer be pinned by its key, but is still in the index.
pub(crate) enum Retired<K, V> {
    Claimed(Claim),
    Orphaned(Pin<K, V>),
}

impl<K, V> Retired<K, V> {
    pub(crate) fn id(&self) -> BlockId {
        match self {
            Self::Claimed(claim) => claim.id(),
            Self::Orphaned(pin) => pin.id(),
        }
    }
}

/// The outcome of [`Table::unpin`].
pub(crate) enum Unpinned<K, V> {
    StillPinned,
    Evictable,
    Freed((K, V)),
}

/// The key's block is claimed or being replaced. Ask again under the cache's lock.
#[derive(Debug)]
pub(crate) struct InFlux;

pub(crate) struct Table<K, V> {
    /// Ids, hashed by their blocks' tags through dashmap's raw interface: a key is stored once.
    index: DashMap<BlockId, (), HashState>,
    index_lock: ForeignLock,
    hints: Hints,
    slots: Slots<(K, V)>,
}

impl<K, V> Table<K, V> {
    pub(crate) fn new() -> Self {
        Self {
            index: DashMap::default(),
            index_lock: ForeignLock::default(),
            hints: Hints::new(),
            slots: Slots::new(),
        }
    }

    #[inline]
    pub(crate) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> KeyHash {
        let hash = self.index.hasher().hash_one(key);
        KeyHash { tag: (hash >> 32) as u32, rest: hash as u32 }
    }

    #[inline]
    pub(crate) fn header(&self, id: BlockId) -> &Header {
        self.slots.header(id).expect("the id was issued")
    }

    /// Pins a block whose key probably has this hash. Lock-free.
    #[inline]
    pub(crate) fn pin_guess(&self, hash: KeyHash, mark_hit: bool) -> Option<Pin<K, V>> {
        self.pin_tagged(self.hints.guess(hash)?, hash.tag, mark_hit)
    }

    /// Pins the block of `key`, under its shard's read lock.
    #[inline]
    pub(crate) fn pin_key<Q>(
        &self,
        hash: KeyHash,
        key: &Q,
        mark_hit: bool,
    ) -> Result<Option<Pin<K, V>>, InFlux>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let pin = |id| {
            self.hints.note(hash, id);
            self.pin_tagged(id, hash.tag, mark_hit).ok_or(InFlux)
        };
        self.inspect(hash, key, pin).transpose()
    }

    /// Pins a cached block.
    pub(crate) fn pin_id(&self, _: &Ids, id: BlockId) -> Pin<K, V> {
        self.pin_tagged(id, self.header(id).tag(), false).expect("the block is cached")
    }

    /// Calls `look` with the id of `key`'s block, under its shard's read lock.
    #[inline]
    pub(crate) fn inspect<Q, R>(
        &self,
        hash: KeyHash,
        key: &Q,
        look: impl FnOnce(BlockId) -> R,
    ) -> Option<R>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let _visible = self.index_lock.enter();
        let shard = self.index.shards()[self.shard_of(hash.tag)].read();
        // SAFETY: the id is in the index, and we hold its shard's lock.
        let found = shard.get(spread(hash.tag), |&(id, _)| unsafe { self.holds(id, hash, key) });
        found.map(|&(id, _)| look(id))
    }

    /// The id of `key`'s block.
    pub(crate) fn find<Q>(&self, _: &Ids, hash: KeyHash, key: &Q) -> Option<BlockId>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        // SAFETY: whoever writes to a shard has `&mut Ids`, so nobody does now.
        let shard = unsafe { &*self.index.shards()[self.shard_of(hash.tag)].data_ptr() };
        // SAFETY: the id is in the index, and we hold the cache's lock.
        let found = shard.get(spread(hash.tag), |&(id, _)| unsafe { self.holds(id, hash, key) });
        found.map(|&(id, _)| id)
    }

    /// Adds a block. Any earlier block of its key has been retired or claimed.
    pub(crate) fn link(&self, ids: &mut Ids, hash: KeyHash, block: (K, V), weight: u64) -> BlockId {
        let (id, header) = self.fill(ids, block);
        let _visible = self.index_lock.enter();
        let mut shard = self.index.shards()[self.shard_of(hash.tag)].write();
        // Under the shard's lock, so that whoever hits the block by a stale hint cannot go on to
        // miss it in the index.
        header.publish(hash.tag, weight);
        let rehash = |&(id, _): &(BlockId, _)| spread(self.header(id).tag());
        shard.insert(spread(hash.tag), (id, SharedValue::new(())), rehash);
        id
    }

    /// Gives a slot to a block that no key leads to.
    pub(crate) fn adopt(&self, ids: &mut Ids, block: (K, V), weight: u64) -> Pin<K, V> {
        let (id, header) = self.fill(ids, block);
        header.publish_orphan(weight);
        // SAFETY: an orphan starts with one pin.
        unsafe { self.counted_pin(id, header) }
    }

    /// Claims a cached block, unless it is pinned or, with `heed_hit`, has been hit.
    pub(crate) fn claim(&self, _: &Ids, id: BlockId, heed_hit: bool) -> Result<Claim, Kept> {
        self.header(id).claim(heed_hit).map(|()| Claim(id))
    }

    pub(crate) fn unclaim(&self, claim: Claim) {
        self.header(claim.0).unclaim();
    }

    /// Stops a cached block from being pinned by its key, whether or not it is pinned now.
    pub(crate) fn retire(&self, _: &Ids, id: BlockId) -> Retired<K, V> {
        let header = self.header(id);
        if header.retire() {
            Retired::Claimed(Claim(id))
        } else {
            // SAFETY: `retire` has added a pin for us.
            Retired::Orphaned(unsafe { self.counted_pin(id, header) })
        }
    }

    /// Takes a claimed block out of the index and out of its slot.
    pub(crate) fn take(&self, ids: &mut Ids, Claim(id): Claim) -> (K, V) {
        self.unlink(ids, id);
        // SAFETY: the block has no pins and has left the index.
        unsafe { self.vacate(ids, id) }
    }

    /// Takes a retired block out of the index. An orphan must leave it before its pin is dropped.
    pub(crate) fn unlink(&self, _: &mut Ids, id: BlockId) {
        let tag = self.header(id).tag();
        let _visible = self.index_lock.enter();
        let mut shard = self.index.shards()[self.shard_of(tag)].write();
        shard.remove_entry(spread(tag), |&(other, _)| other == id).expect("the block is indexed");
    }

    /// Drops any pin.
    pub(crate) fn unpin(&self, ids: &mut Ids, pin: Pin<K, V>) -> Unpinned<K, V> {
        match pin.header().unpin() {
            Left::Pinned => Unpinned::StillPinned,
            Left::Evictable => Unpinned::Evictable,
            // SAFETY: that was the last pin of an orphan, and orphans are not in the index.
            Left::Claimed => Unpinned::Freed(unsafe { self.vacate(ids, pin.id) }),
        }
    }

    #[inline]
    fn shard_of(&self, tag: u32) -> usize {
        self.index.determine_shard(spread(tag) as usize)
    }

    #[inline]
    fn pin_tagged(&self, id: BlockId, tag: u32, mark_hit: bool) -> Option<Pin<K, V>> {
        let header = self.slots.header(id)?;
        // SAFETY: `pin` has added a pin for us.
        header.pin(tag, mark_hit).then(|| unsafe { self.counted_pin(id, header) })
    }

    fn fill(&self, ids: &mut Ids, block: (K, V)) -> (BlockId, &Header) {
        let id = ids.vacant.pop().unwrap_or_else(|| {
            ids.issued = ids.issued.checked_add(1).expect("a cache holds under 2^32 blocks");
            self.hints.grow_for(ids.issued as usize);
            BlockId::new(ids.issued - 1)
        });
        // SAFETY: a vacant slot is empty, cannot be pinned and is not in the index.
        (id, unsafe { self.slots.fill(id, block) })
    }

    /// # Safety
    ///
    /// The slot is filled, has no pins, cannot be pinned and is not in the index.
    unsafe fn vacate(&self, ids: &mut Ids, id: BlockId) -> (K, V) {
        ids.vacant.push(id);
        // SAFETY: the caller's duty leaves nobody who may read the content.
        unsafe { self.slots.empty(id) }
    }

    /// # Safety
    ///
    /// `header` is that of `id`, and its word counts a pin that no other `Pin` stands for.
    #[inline]
    unsafe fn counted_pin(&self, id: BlockId, header: &Header) -> Pin<K, V> {
        // SAFETY: a pinned slot is filled.
        Pin { header: header.into(), content: unsafe { self.slots.content(id) }.into(), id }
    }

    /// # Safety
    ///
    /// `id` is in the index, and the caller holds a lock that keeps it there.
    #[inline]
    unsafe fn holds<Q>(&self, id: BlockId, hash: KeyHash, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        // SAFETY: an indexed slot is filled.
        self.header(id).tag() == hash.tag && unsafe { self.slots.content(id) }.0.borrow() == key
    }
}
