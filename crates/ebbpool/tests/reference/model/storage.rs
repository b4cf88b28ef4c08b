//! The rules of blocks.

use std::collections::BTreeMap;

use ebbpool::StorageLevel::{self, DiskOnly, MemoryAndDisk, MemoryOnly};
use ebbpool::{Cache, Removal};

use super::{Model, clamp};
use crate::step::*;

/// A cache and a key.
type Name = (usize, u8);

#[derive(Debug, Clone, Copy)]
struct Block {
    /// The number of the call that wrote it.
    value: u64,
    weight: i128,
    level: StorageLevel,
    in_memory: bool,
    on_disk: bool,
    used_at: u64,
    /// A cache learns of a hit late, so it may take the block for warmer than it is.
    was_hit: bool,
}

#[derive(Debug, Default)]
pub(super) struct Storage {
    blocks: BTreeMap<Name, Block>,
    /// Oldest first, each with its cache. The block may have left since.
    pins: Vec<(usize, Block)>,
    unrolling: [Option<(u8, i128)>; CACHES],
    /// Whether the key being unrolled has been removed or written since its reservation began.
    is_overtaken: [bool; CACHES],
    /// How many more bytes of new blocks get a copy on disk at once.
    write_ahead: i128,
}

/// What an eviction must leave alone, besides pinned blocks.
#[derive(Clone, Copy)]
pub(super) struct Sparing {
    /// The key being stored, and so its dataset too.
    name: Option<Name>,
    /// If not, a victim that has no copy on disk is dropped.
    may_write: bool,
}

impl Sparing {
    pub(super) fn nothing(may_write: bool) -> Self {
        Self { name: None, may_write }
    }

    fn spares(self, (cache, key): Name) -> bool {
        let related = |other| dataset_of(key).is_some() && dataset_of(key) == dataset_of(other);
        self.name.is_some_and(|(own, other)| own == cache && related(other))
    }
}

impl Storage {
    fn of(&self, cache: usize) -> impl Iterator<Item = &Block> {
        self.blocks.range((cache, 0)..(cache + 1, 0)).map(|(_, block)| block)
    }

    /// Each value counts once, whether the cache keeps it, or handles, or both.
    fn charged(&self, cache: usize) -> i128 {
        let pinned = self.pins.iter().filter(|pin| pin.0 == cache).map(|pin| &pin.1);
        let values = self.of(cache).filter(|block| block.in_memory).chain(pinned);
        let weights: BTreeMap<_, _> = values.map(|block| (block.value, block.weight)).collect();
        weights.values().sum::<i128>() + self.unrolling[cache].map_or(0, |(_, bytes)| bytes)
    }

    pub(super) fn bytes(&self) -> i128 {
        (0..CACHES).map(|cache| self.charged(cache)).sum()
    }

    pub(super) fn unrolling(&self) -> i128 {
        self.unrolling.iter().flatten().map(|&(_, bytes)| bytes).sum()
    }

    pub(super) fn holdings(&self) -> [[u64; 3]; CACHES] {
        std::array::from_fn(|cache| {
            let in_memory = self.of(cache).filter(|block| block.in_memory).count();
            let on_disk = self.of(cache).filter(|block| block.on_disk).count();
            [in_memory as u64, on_disk as u64, clamp(self.charged(cache))]
        })
    }

    fn overtake(&mut self, cache: usize, affects: impl Fn(u8) -> bool) {
        self.is_overtaken[cache] |= self.unrolling[cache].is_some_and(|(key, _)| affects(key));
    }

    fn is_pinned(&self, block: &Block) -> bool {
        self.pins.iter().any(|pin| pin.1.value == block.value)
    }

    fn victims(&self, sparing: Sparing) -> impl Iterator<Item = (Name, Block)> {
        self.blocks.iter().map(|(&name, &block)| (name, block)).filter(move |(name, block)| {
            block.in_memory && !self.is_pinned(block) && !sparing.spares(*name)
        })
    }

    pub(super) fn evictable(&self, sparing: Sparing) -> i128 {
        self.victims(sparing).map(|(_, block)| block.weight).sum()
    }
}

impl Model {
    pub(super) fn call_cache(&mut self, call: Call, at: At, bytes: i128) -> Answer {
        let At { cache, key, .. } = at;
        let (name, storage) = ((cache, key), &mut self.storage);
        let level = [MemoryOnly, MemoryAndDisk][cache];
        let block = storage.blocks.get(&name).copied();
        let in_memory = block.filter(|block| block.in_memory);
        match call {
            Call::Insert(MemoryAndDisk | DiskOnly) if level == MemoryOnly => Answer::Invalid,
            Call::Insert(level) => self.insert(name, bytes, level, None),
            Call::InsertMeasured => {
                let weight = size_of::<u64>() as u64 + Cache::<u8, Vec<u8>>::overhead(&key);
                self.insert(name, weight.into(), level, None)
            }
            Call::InsertIfAbsent if block.is_some() => Answer::Stored(false),
            Call::InsertIfAbsent => self.insert(name, bytes, level, None),
            Call::Peek => Answer::Found(in_memory.map(|block| block.value)),
            Call::Get { .. } if in_memory.is_none() => Answer::Found(None),
            Call::Get { pin } => {
                storage.pins.extend(in_memory.filter(|_| pin).map(|block| (cache, block)));
                self.fetch(name)
            }
            Call::Fetch if block.is_none() => Answer::Found(None),
            Call::Fetch | Call::Load { .. } if block.is_some() => self.fetch(name),
            Call::Load { succeeds, .. } => match (self.make_room(name, bytes, false), succeeds) {
                (false, _) => Answer::Refused,
                (true, false) => Answer::LoaderFailed,
                (true, true) => {
                    self.put(name, bytes, level, true);
                    Answer::Found(Some(self.calls))
                }
            },
            Call::Unpin => {
                Answer::Found((!storage.pins.is_empty()).then(|| storage.pins.remove(0).1.value))
            }
            Call::Remove => {
                storage.overtake(cache, |other| other == key);
                Answer::Stored(storage.blocks.remove(&name).is_some())
            }
            Call::TryRemove => Answer::Removal(match block {
                None => Removal::Absent,
                Some(block) if storage.is_pinned(&block) => Removal::Pinned,
                Some(_) => {
                    storage.blocks.remove(&name);
                    Removal::Removed
                }
            }),
            Call::RemoveDataset | Call::Clear => {
                let stays = |other| call != Call::Clear && dataset_of(other) != dataset_of(key % 2);
                storage.overtake(cache, |other| !stays(other));
                storage.blocks.retain(|name, _| name.0 != cache || stays(name.1));
                Answer::Done
            }
            Call::Unroll => {
                let (key, reserved) = *storage.unrolling[cache].get_or_insert((key, 0));
                if !self.make_room((cache, key), bytes, true) {
                    return Answer::Refused;
                }
                self.storage.unrolling[cache] = Some((key, reserved + bytes));
                Answer::Done
            }
            Call::Commit => {
                let (key, reserved) = *storage.unrolling[cache].get_or_insert((key, 0));
                let answer = self.insert((cache, key), bytes, level, Some(reserved));
                if answer == Answer::Stored(true) {
                    self.storage.unrolling[cache] = Some((key, 0));
                    self.storage.is_overtaken[cache] = false;
                }
                answer
            }
            Call::Abandon => {
                storage.is_overtaken[cache] = false;
                Answer::Granted(
                    storage.unrolling[cache].take().map_or(0, |(_, bytes)| clamp(bytes)),
                )
            }
            _ => unreachable!("{call:?} is not a call on a cache"),
        }
    }

    /// An unpinned old value counts as room for its replacement, and is no victim.
    fn insert(
        &mut self,
        name: Name,
        weight: i128,
        level: StorageLevel,
        unrolled: Option<i128>,
    ) -> Answer {
        if unrolled.is_some() && self.storage.is_overtaken[name.0] {
            return Answer::Stored(true);
        }
        let old = self.storage.blocks.get(&name).copied().filter(|old| old.in_memory);
        let credit = old.filter(|old| !self.storage.is_pinned(old)).map_or(0, |old| old.weight);
        let lacking = weight - credit - unrolled.unwrap_or(0);

        let pins = self.storage.pins.len();
        self.storage.pins.extend(old.map(|old| (name.0, old)));
        let fits = level != DiskOnly && self.make_room(name, lacking, unrolled.is_some());
        self.storage.pins.truncate(pins);

        if !fits && level == MemoryOnly {
            return Answer::Refused;
        }
        self.storage.overtake(name.0, |key| key == name.1);
        self.put(name, weight, level, fits);
        Answer::Stored(true)
    }

    fn put(&mut self, name: Name, weight: i128, level: StorageLevel, in_memory: bool) {
        let ahead = in_memory && level == MemoryAndDisk && self.storage.write_ahead > 0;
        if ahead {
            self.storage.write_ahead = (self.storage.write_ahead - weight.max(1)).max(0);
        }
        let (value, used_at, on_disk) = (self.calls, self.calls, ahead || !in_memory);
        self.storage.blocks.insert(
            name,
            Block { value, weight, level, in_memory, on_disk, used_at, was_hit: false },
        );
    }

    fn fetch(&mut self, name: Name) -> Answer {
        let block = self.storage.blocks[&name];
        if !block.in_memory && !self.make_room(name, block.weight, false) {
            return Answer::Refused;
        }
        let in_memory = block.level != DiskOnly;
        self.storage.blocks.insert(
            name,
            Block { in_memory, used_at: self.calls, was_hit: block.in_memory, ..block },
        );
        Answer::Found(Some(block.value))
    }

    /// Spark's `store` and `unroll`.
    fn make_room(&mut self, name: Name, bytes: i128, unroll: bool) -> bool {
        if bytes <= 0 {
            return true;
        }
        let sparing = Sparing { name: Some(name), may_write: true };
        if unroll && !self.is_shared() {
            let allowed = self.budget * 2 / 10 - self.storage.unrolling();
            self.evict(bytes.min(allowed) - self.free_for_storage(), sparing);
        } else if bytes <= self.storage_ceiling() {
            self.evict(bytes - self.free_for_storage(), sparing);
        }
        bytes <= self.free_for_storage()
    }

    /// Evicts as much of a debt as it can.
    pub(super) fn evict_debt(&mut self, may_write: bool) {
        let sparing = Sparing::nothing(may_write);
        self.evict(self.storage.evictable(sparing).min(-self.free_for_storage()), sparing);
    }

    /// The shortest run of victims that totals `bytes`, or nothing at all. Under `Lru` each is
    /// the least recently used of its cache, and no other cache has a block that is older than the
    /// first and was never hit.
    pub(super) fn evict(&mut self, mut bytes: i128, sparing: Sparing) {
        if self.storage.evictable(sparing) < bytes {
            return;
        }
        let mut is_first = true;
        while bytes > 0 {
            assert!(!self.events.evicted.is_empty(), "{bytes} B more should have been evicted");
            let name = self.events.evicted.remove(0);
            let victims = |cache| self.storage.victims(sparing).filter(move |it| it.0.0 == cache);
            let Some((_, block)) = victims(name.0).find(|it| it.0 == name) else {
                panic!("{name:?} may not be evicted")
            };
            if self.setup.order == Order::Lru {
                let oldest = victims(name.0).min_by_key(|it| it.1.used_at).map(|it| it.0);
                assert_eq!(Some(name), oldest, "the victim is not the least recently used");
                let mut unused =
                    self.storage.victims(sparing).filter(|it| !it.1.was_hit && it.1.weight > 0);
                assert!(
                    !std::mem::take(&mut is_first)
                        || unused.all(|it| it.1.used_at >= block.used_at),
                    "{name:?} is from the wrong cache"
                );
            }

            bytes -= block.weight;
            self.storage.blocks.remove(&name);
            if block.level == MemoryAndDisk && !sparing.may_write {
                let storage = self.storage_region();
                self.storage.write_ahead =
                    (self.storage.write_ahead + 2 * block.weight).min(storage);
            }
            if block.level == MemoryAndDisk && (sparing.may_write || block.on_disk) {
                self.storage
                    .blocks
                    .insert(name, Block { in_memory: false, on_disk: true, ..block });
            }
        }
    }
}
