//! The order in which cached blocks are evicted. Bookkeeping only.
//!
//! The least recently used block goes first, whichever cache owns it, with two exceptions.
//!
//! - A *redundant* block, whose cache has it in memory too, goes before the others. Evicting it
//!   loses nothing, so memory and disk together hold as much as their sum. It does cost another
//!   write later, so a block that has long been unused goes even before these.
//! - A *pinned* block goes only for a spill, and after all others.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Instant;

use ebbpool_sync::{ExpiryQueue, Round};
use slab::Slab;
use smallvec::SmallVec;

use crate::lists::Lists;
use crate::record::Record;

/// A block is stale once the disk has seen this many uses for each block that it holds, and none
/// of that one. Under uniform use, about one block in 3,000 gets that old.
const STALE_AFTER: u64 = 8;

/// Hears of the blocks that a disk has evicted from a [`CacheArea`](crate::CacheArea).
pub trait EvictionListener: Send + Sync {
    /// A block that was written with `tag` has been evicted, and its handle can be dropped.
    ///
    /// It runs with no lock of the disk's held, on the thread whose write needed the room. That
    /// may be before the block's own write has returned.
    fn evicted(&self, tag: u32);

    /// The disk is about to evict. Removes some blocks that have expired, and returns whether there
    /// were any. It runs as [`evicted`](Self::evicted) does, and only for an area that has
    /// [set a deadline](crate::CacheArea::set_next_expiry).
    fn expire(&self) -> bool {
        false
    }
}

/// The lists that a block can be in, each from the least to the most recently used.
type List = usize;
const REGULAR: List = 0;
const REDUNDANT: List = 1;
/// A pinned block is moved here only if an eviction meets it.
const PINNED: List = 2;
const LISTS: usize = 3;

/// A cached block. Its atomics are written only under the allocator's lock, which orders them.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) parts: SmallVec<[Record; 1]>,
    pub(crate) tag: u32,
    owner: u32,
    /// Its place in its owner's lists.
    position: AtomicU32,
    /// The clock of its list when it was put there.
    last_use: AtomicU64,
    pins: AtomicU32,
    redundant: AtomicBool,
    removed: AtomicBool,
}

impl Entry {
    pub(crate) fn stored_len(&self) -> u64 {
        self.parts.iter().map(Record::stored_len).sum()
    }

    /// Whether it has left the queue, so that its extents may hold other bytes.
    pub(crate) fn is_removed(&self) -> bool {
        // Acquire: pairs with the Release in `Queue::remove`, which comes before any reuse.
        self.removed.load(Acquire)
    }

    fn is_pinned(&self) -> bool {
        self.pins.load(Relaxed) > 0
    }
}

/// One cache's blocks.
#[derive(Debug)]
struct Owner {
    listener: Weak<dyn EvictionListener>,
    lists: Lists<Arc<Entry>, LISTS>,
    /// Its keys in [`Queue::heads`].
    heads: [Option<u64>; LISTS],
}

/// The cached blocks of every cache that shares a disk.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    owners: Slab<Owner>,
    /// For each list, the owners that may have blocks in it, by a time no later than the first
    /// one's last use. Only an eviction brings these up to date, so a use does not pay for it.
    heads: [BTreeSet<(u64, u32)>; LISTS],
    /// How many blocks have been put in each list. The count of `REGULAR` serves as the time.
    clocks: [u64; LISTS],
    expiring: ExpiryQueue,
    blocks: u64,
    bytes: u64,
    pinned_bytes: u64,
}

impl Queue {
    pub(crate) fn blocks(&self) -> u64 {
        self.blocks
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn unpinned_bytes(&self) -> u64 {
        self.bytes - self.pinned_bytes
    }

    pub(crate) fn add_owner(&mut self, listener: Weak<dyn EvictionListener>) -> u32 {
        let owner = Owner { listener, lists: Lists::new(), heads: [None; LISTS] };
        u32::try_from(self.owners.insert(owner)).expect("fewer than 2^32 caches share a disk")
    }

    /// Forgets an owner that has no blocks.
    pub(crate) fn remove_owner(&mut self, owner: u32) {
        let removed = self.owners.remove(owner as usize);
        self.set_next_expiry(owner, None);
        for (heads, head) in self.heads.iter_mut().zip(removed.heads) {
            head.inspect(|&head| _ = heads.remove(&(head, owner)));
        }
    }

    pub(crate) fn listener(&self, entry: &Entry) -> Weak<dyn EvictionListener> {
        self.owners[entry.owner as usize].listener.clone()
    }

    pub(crate) fn set_next_expiry(&mut self, owner: u32, deadline: Option<Instant>) {
        self.expiring.set(owner as usize, deadline);
    }

    /// The next owner to ask for expired blocks before an eviction.
    pub(crate) fn next_to_expire(
        &mut self,
        round: &mut Round,
    ) -> Option<Weak<dyn EvictionListener>> {
        Some(self.owners[self.expiring.next(round, None)?].listener.clone())
    }

    /// Adds a block as the most recently used.
    pub(crate) fn add(&mut self, owner: u32, tag: u32, parts: SmallVec<[Record; 1]>) -> Arc<Entry> {
        let entry = Arc::new(Entry {
            parts,
            tag,
            owner,
            last_use: 0.into(),
            pins: 0.into(),
            position: 0.into(),
            redundant: false.into(),
            removed: false.into(),
        });
        self.blocks += 1;
        self.bytes += entry.stored_len();
        let position = self.owners[owner as usize].lists.push_back(REGULAR, Arc::clone(&entry));
        entry.position.store(position, Relaxed);
        self.stamp(&entry, REGULAR);
        entry
    }

    /// Returns whether the block was there. If so, the caller frees its extents.
    pub(crate) fn remove(&mut self, entry: &Entry) -> bool {
        if entry.is_removed() {
            return false;
        }
        entry.removed.store(true, Release);
        let position = entry.position.load(Relaxed);
        let moved = self.owners[entry.owner as usize].lists.remove(position);
        moved.inspect(|moved| moved.position.store(position, Relaxed));
        self.blocks -= 1;
        self.bytes -= entry.stored_len();
        self.pinned_bytes -= if entry.is_pinned() { entry.stored_len() } else { 0 };
        true
    }

    /// Returns whether the block is there.
    pub(crate) fn pin(&mut self, entry: &Entry) -> bool {
        if !entry.is_removed() && entry.pins.fetch_add(1, Relaxed) == 0 {
            self.pinned_bytes += entry.stored_len();
        }
        !entry.is_removed()
    }

    /// Undoes a [`pin`](Self::pin), which counts as a use.
    pub(crate) fn unpin(&mut self, entry: &Entry) {
        if !entry.is_removed() && entry.is_pinned() && entry.pins.fetch_sub(1, Relaxed) == 1 {
            self.pinned_bytes -= entry.stored_len();
            self.touch(entry);
        }
    }

    /// Counts as a use.
    pub(crate) fn set_redundant(&mut self, entry: &Entry, redundant: bool) {
        entry.redundant.store(redundant, Relaxed);
        if !entry.is_removed() && !entry.is_pinned() {
            self.touch(entry);
        }
    }

    /// The next block to evict.
    pub(crate) fn victim(&mut self, even_if_pinned: bool) -> Option<Arc<Entry>> {
        let (now, blocks) = (self.clocks[REGULAR], self.blocks);
        let is_stale = |entry: &Entry| now - entry.last_use.load(Relaxed) > STALE_AFTER * blocks;
        match self.coldest_unpinned(REGULAR) {
            Some(coldest) if is_stale(&coldest) => Some(coldest),
            coldest => self.coldest_unpinned(REDUNDANT).or(coldest),
        }
        .or_else(|| even_if_pinned.then(|| self.coldest(PINNED)).flatten())
    }

    /// The next of one owner's blocks to evict, unless all are pinned.
    pub(crate) fn victim_of(&mut self, owner: u32) -> Option<Arc<Entry>> {
        loop {
            let lists = &mut self.owners[owner as usize].lists;
            let entry =
                [REDUNDANT, REGULAR].into_iter().find_map(|list| lists.front(list).cloned())?;
            if !entry.is_pinned() {
                return Some(entry);
            }
            self.move_to(&entry, PINNED);
        }
    }

    fn coldest_unpinned(&mut self, list: List) -> Option<Arc<Entry>> {
        loop {
            let entry = self.coldest(list)?;
            if !entry.is_pinned() {
                return Some(entry);
            }
            self.move_to(&entry, PINNED);
        }
    }

    fn coldest(&mut self, list: List) -> Option<Arc<Entry>> {
        let heads = &mut self.heads[list];
        loop {
            let &(head, id) = heads.first()?;
            let owner = &mut self.owners[id as usize];
            let first = owner.lists.front(list).map(|entry| (entry.last_use.load(Relaxed), entry));
            if let Some((_, entry)) = first.filter(|&(last_use, _)| last_use == head) {
                return Some(Arc::clone(entry));
            }
            heads.pop_first();
            owner.heads[list] = first.map(|(last_use, _)| last_use);
            heads.extend(owner.heads[list].map(|head| (head, id)));
        }
    }

    fn touch(&mut self, entry: &Entry) {
        self.move_to(entry, if entry.redundant.load(Relaxed) { REDUNDANT } else { REGULAR });
    }

    fn move_to(&mut self, entry: &Entry, list: List) {
        self.owners[entry.owner as usize].lists.move_to_back(entry.position.load(Relaxed), list);
        self.stamp(entry, list);
    }

    /// Records that a block has just been put at the back of `list`.
    fn stamp(&mut self, entry: &Entry, list: List) {
        self.clocks[list] += 1;
        let now = self.clocks[list];
        entry.last_use.store(now, Relaxed);
        let head = &mut self.owners[entry.owner as usize].heads[list];
        if head.is_none() {
            *head = Some(now);
            self.heads[list].insert((now, entry.owner));
        }
    }
}
