//! The word on which pins and evictions race.

use std::sync::atomic::AtomicU64 as PlainU64;

use ebbpool_sync::atomic::AtomicU64;
use ebbpool_sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::KeyHash;

/// Bits 0..27: the counted pins. They are also the block's reference count.
const PINS: u64 = (1 << 27) - 1;
/// The block has a lifetime, which a reader has to check. It never changes.
const EXPIRES: u64 = 1 << 27;
/// The block may also be pinned by [hazard pointers](super::hazards). Set by a reader, unless the block
/// is watched. Cleared under the cache's lock, whose holder goes on to count those pins.
const SHARED: u64 = 1 << 28;
/// The block is its key's current value and may be pinned. Changed only under the cache's lock.
const LIVE: u64 = 1 << 29;
/// The last unpin must take the cache's lock, because an eviction wanted the block or because it
/// has left the cache. Changed only under that lock, and never set without a pin.
const WATCHED: u64 = 1 << 30;
/// The block was hit since an eviction last looked. Set by hits, cleared by evictions.
const HIT: u64 = 1 << 31;
/// Bits 32..64 hold the key's hash.
const HASH_SHIFT: u32 = 32;

/// The part of a slot that any thread may read at any time.
///
/// | `LIVE` | Pins | The slot is |
/// | --- | --- | --- |
/// | set | any | a cached block |
/// | clear | some | an orphan: a block that has left the cache, kept by its handles |
/// | clear | none | vacant, or frozen by the holder of the cache's lock |
#[derive(Debug, Default)]
pub(crate) struct Header {
    word: AtomicU64,
    /// Written before the word publishes the block, so it needs no ordering of its own.
    weight: PlainU64,
}

/// A header's word at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Word(u64);

impl Word {
    /// Whether it has counted pins.
    #[inline]
    pub(crate) fn is_pinned(self) -> bool {
        self.0 & PINS != 0
    }

    #[inline]
    pub(crate) fn may_have_hazards(self) -> bool {
        self.0 & SHARED != 0
    }

    #[inline]
    pub(super) fn expires(self) -> bool {
        self.0 & EXPIRES != 0
    }

    pub(super) fn was_hit(self) -> bool {
        self.0 & HIT != 0
    }

    /// Whether it is a shared block with this hash, which another hit would not change.
    #[inline]
    pub(super) fn is_shared(self, hash: KeyHash) -> bool {
        self.0 & !(PINS | EXPIRES) == cached(hash) | SHARED | HIT
    }
}

/// Why a block could not be frozen.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Busy {
    /// It is pinned, and now watched.
    Pinned,
    /// It had been hit, and the bit is now clear.
    Hit,
}

/// What a block is left as by an unpin under the cache's lock.
pub(super) enum AfterUnpin {
    Pinned,
    Evictable,
    Frozen,
}

#[inline]
fn with_one_more_pin(word: u64) -> u64 {
    assert!(word & PINS != PINS, "a block has {PINS} handles; are they being leaked?");
    word + 1
}

#[inline]
fn cached(hash: KeyHash) -> u64 {
    u64::from(hash.0) << HASH_SHIFT | LIVE
}

impl Header {
    #[inline]
    pub(crate) fn weight(&self) -> u64 {
        self.weight.load(Relaxed)
    }

    /// Relaxed: the hash of an indexed or pinned block does not change.
    #[inline]
    pub(crate) fn hash(&self) -> KeyHash {
        KeyHash((self.word.load(Relaxed) >> HASH_SHIFT) as u32)
    }

    /// Exact under the cache's lock.
    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        self.word.load(Relaxed) & LIVE != 0
    }

    /// Relaxed: this does not change while the block is pinned or the cache's lock is held.
    #[inline]
    pub(crate) fn expires(&self) -> bool {
        self.word.load(Relaxed) & EXPIRES != 0
    }

    /// Turns a vacant slot into a cached block.
    #[inline]
    pub(super) fn publish(&self, hash: KeyHash, weight: u64, expires: bool, was_hit: bool) {
        let flags = if expires { EXPIRES } else { 0 } | if was_hit { HIT } else { 0 };
        self.weight.store(weight, Relaxed);
        // Release: pairs with the Acquire in `pin`, and publishes the key and the value.
        self.word.store(cached(hash) | flags, Release);
    }

    /// Turns a vacant slot into an orphan with one pin.
    pub(super) fn publish_orphan(&self, weight: u64) {
        self.weight.store(weight, Relaxed);
        self.word.store(WATCHED | 1, Relaxed);
    }

    /// SeqCst: see [`hazards`](super::hazards). It also acquires the key and the value.
    #[inline]
    pub(crate) fn load(&self) -> Word {
        Word(self.word.load(SeqCst))
    }

    /// Pins the slot if it is a cached block with this hash, and returns its word. Lock-free.
    #[inline]
    pub(super) fn pin(&self, Word(mut word): Word, hash: KeyHash, is_hit: bool) -> Option<Word> {
        while word & !(PINS | EXPIRES | SHARED | WATCHED | HIT) == cached(hash) {
            let pinned = with_one_more_pin(word) | if is_hit { HIT } else { 0 };
            match self.word.compare_exchange_weak(word, pinned, Acquire, Relaxed) {
                Ok(_) => return Some(Word(word)),
                Err(now) => word = now,
            }
        }
        None
    }

    /// Lets later hits use hazard pointers. The caller has a pin.
    pub(super) fn share(&self) {
        let shared = |word| (word & (LIVE | SHARED | WATCHED) == LIVE).then_some(word | SHARED);
        // Relaxed: this continues the release sequence of `publish`.
        _ = self.word.fetch_update(Relaxed, Relaxed, shared);
    }

    /// Adds a pin for someone who has one. Relaxed, as in `Arc::clone`.
    #[inline]
    pub(super) fn pin_again(&self) {
        let _ = self.word.fetch_update(Relaxed, Relaxed, |word| Some(with_one_more_pin(word)));
    }

    /// Drops a pin, unless it is the last of a watched block. Lock-free.
    #[inline]
    pub(super) fn unpin_unwatched(&self) -> bool {
        let unpinned = |word: u64| (word & (WATCHED | PINS) != WATCHED | 1).then(|| word - 1);
        // Release: pairs with the Acquire of whoever freezes the block, so that our reads of the
        // value happen before it is dropped.
        self.word.fetch_update(Release, Relaxed, unpinned).is_ok()
    }

    /// Drops any pin. The caller holds the cache's lock.
    pub(super) fn unpin(&self) -> AfterUnpin {
        let before =
            self.update(|word| if word & PINS == 1 { (word - 1) & !WATCHED } else { word - 1 });
        match (before & PINS, before & LIVE) {
            (1, 0) => AfterUnpin::Frozen,
            (1, _) => AfterUnpin::Evictable,
            _ => AfterUnpin::Pinned,
        }
    }

    /// Makes an unpinned block ours alone. The caller holds the cache's lock.
    #[inline(always)]
    pub(super) fn freeze(&self, second_chance: bool, count_hazards: impl Fn()) -> Result<(), Busy> {
        let verdict = |word: u64| match word {
            _ if second_chance && word & HIT != 0 => (word & !HIT, Some(Err(Busy::Hit))),
            _ if word & SHARED != 0 => (word & !SHARED, None),
            _ if word & PINS != 0 => (word | WATCHED, Some(Err(Busy::Pinned))),
            _ => (word & !LIVE, Some(Ok(()))),
        };
        loop {
            let before = self.update(|word| verdict(word).0);
            assert!(before & LIVE != 0, "froze a block that is not cached");
            match verdict(before).1 {
                Some(outcome) => return outcome,
                None => count_hazards(),
            }
        }
    }

    /// Undoes a freeze. Nobody else writes to a frozen word.
    pub(super) fn unfreeze(&self) {
        self.word.store(self.word.load(Relaxed) | LIVE, Release);
    }

    /// Freezes the block if it is certainly unpinned and returns true. Otherwise makes it an orphan,
    /// with one more pin for the caller, who holds the cache's lock.
    pub(super) fn invalidate(&self, count_hazards: impl Fn()) -> bool {
        let before = self.update(|word| match word & (PINS | SHARED) {
            0 => word & !LIVE,
            _ => with_one_more_pin(word) & !(LIVE | SHARED) | WATCHED,
        });
        assert!(before & LIVE != 0, "invalidated a block that is not cached");
        if before & SHARED != 0 {
            count_hazards();
        }
        before & (PINS | SHARED) == 0
    }

    /// Applies `change` atomically and returns the word before. Acquires every earlier unpin.
    #[inline]
    fn update(&self, change: impl Fn(u64) -> u64) -> u64 {
        let (Ok(before) | Err(before)) =
            self.word.fetch_update(AcqRel, Relaxed, |word| Some(change(word)));
        before
    }
}
