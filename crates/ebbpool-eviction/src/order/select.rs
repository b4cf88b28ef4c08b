//! Choosing victims: the shortest run that covers a request, or nothing.

use std::ops::ControlFlow::{Break, Continue};

use smallvec::SmallVec;

use super::{Order, Place, Request};
use crate::BlockId;
use crate::table::{Busy, Frozen, Ids, Table};
use ebbpool_sync::contain;

/// How many more blocks than it freezes a search may pass over before they are parked. Below this,
/// passing over them again is cheaper, and the evictor keeps what it knows about them.
const TOLERATED_SKIPS: usize = 8;

/// The most blocks that are dealt with before the cache's lock is released.
pub(crate) const BATCH: usize = 1024;
/// How many blocks a search takes despite their hits, when a whole batch has shown few without.
/// Going on round a cache in which every block has been hit would take too long.
const FALLBACK: usize = BATCH / 16;

/// What a search found.
pub(crate) enum Selection {
    /// Victims with this many bytes, which cover the request.
    Covered(u64),
    /// Victims with too few bytes. The search stopped at the end of a batch.
    Partial {
        bytes: u64,
        /// Whether most of the batch could not be taken, and will not be met again.
        has_parked: bool,
    },
    /// No victims, because there are only this many bytes. Every pinned block is now watched.
    Short(u64),
}

/// Frozen blocks, in order of eviction.
pub(crate) type Victims = SmallVec<[Frozen; 4]>;

/// A block that the evictor offered, and what became of it.
type Offer = (BlockId, Verdict);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Frozen,
    /// This request may not take it.
    Skipped,
    Pinned,
    Hit,
}

/// One pass over the order.
struct Search<'a, K, V> {
    table: &'a Table<K, V>,
    ids: &'a Ids,
    request: &'a Request,
    /// Whether a block's hit bit saves it. Only the first pass allows that, so that readers cannot
    /// keep an eviction going round.
    second_chance: bool,
    /// Whether this pass may have missed a block that another would take.
    incomplete: bool,
    /// How many more blocks it may look at.
    allowance: usize,
    has_parked: bool,
    victims: &'a mut Victims,
    frozen_bytes: u64,
}

impl<K, V> Search<'_, K, V> {
    fn is_covered(&self) -> bool {
        self.frozen_bytes >= self.request.bytes
    }

    fn is_done(&self) -> bool {
        self.is_covered() || self.allowance == 0
    }

    #[inline(always)]
    fn try_freeze(&mut self, block: BlockId) -> Verdict {
        if self.request.replaced == Some(block) {
            return Verdict::Skipped;
        }
        match self.table.freeze(self.ids, block, self.second_chance) {
            Ok(frozen) => {
                self.frozen_bytes += self.table.header(self.ids, block).weight();
                self.victims.push(frozen);
                Verdict::Frozen
            }
            Err(Busy::Pinned) => Verdict::Pinned,
            Err(Busy::Hit) => {
                self.incomplete = true;
                Verdict::Hit
            }
        }
    }
}

impl Order {
    /// Freezes `victims` for the request. With `honor_hits`, a block that has been hit gets its
    /// second chance, if the evictor defers hits.
    #[inline]
    pub(crate) fn select<K, V>(
        &mut self,
        (table, ids): (&Table<K, V>, &Ids),
        (request, honor_hits): (&Request, bool),
        victims: &mut Victims,
    ) -> Selection {
        let (mut second_chance, mut allowance) = (self.defers_hits && honor_hits, BATCH);
        loop {
            let mut search = Search {
                table,
                ids,
                request,
                second_chance,
                incomplete: false,
                allowance,
                has_parked: false,
                victims,
                frozen_bytes: 0,
            };
            if self.parked.has_queued() {
                self.search_parked(&mut search);
            }
            if !search.is_done() {
                self.search_evictor(&mut search);
            }
            let Search { frozen_bytes: bytes, has_parked, incomplete, .. } = search;
            if search.is_covered() {
                return Selection::Covered(bytes);
            } else if search.allowance == 0 {
                if !incomplete || victims.len() >= FALLBACK {
                    return Selection::Partial { bytes, has_parked };
                }
                allowance = FALLBACK;
            }
            self.unfreeze((table, ids), victims);
            if !incomplete {
                self.last_refusal.remember(request, bytes, self.last_refusal.gains);
                return Selection::Short(bytes);
            }
            second_chance = false;
        }
    }

    /// Freezes the victim that [`select`](Self::select) would, if one block covers `bytes` and finding
    /// it takes no search. Returns its weight too.
    #[inline(always)]
    pub(crate) fn sole_victim<K, V>(
        &mut self,
        (table, ids): (&Table<K, V>, &Ids),
        bytes: u64,
    ) -> Option<(Frozen, u64)> {
        if self.parked.has_queued() {
            return None;
        }
        for _ in 0..TOLERATED_SKIPS {
            let mut first = None;
            let mut offer = |block| {
                first.get_or_insert(block);
                Break(())
            };
            self.call_evictor(|evictor| evictor.propose(&mut offer));
            let block = first.filter(|&block| self.entries.place(block) == Place::Tracked)?;
            let weight = table.header(ids, block).weight();
            if weight < bytes {
                return None;
            }
            match table.freeze(ids, block, self.defers_hits) {
                Ok(frozen) => return Some((frozen, weight)),
                Err(Busy::Hit) => self.touch(block, (table, ids)),
                Err(Busy::Pinned) => return None,
            }
        }
        None
    }

    /// The most that a search for `request` could find, as far as is known without one.
    #[inline]
    pub(crate) fn limit(&self, request: &Request) -> u64 {
        if request.dataset.is_some_and(|dataset| self.entries.bytes_of(dataset) == self.bytes) {
            return 0;
        }
        self.last_refusal.limit(request).unwrap_or(u64::MAX)
    }

    /// The bytes that `request` could take from a block. If it is pinned, it is watched from now on.
    pub(crate) fn evictable<K, V>(
        &self,
        (table, ids): (&Table<K, V>, &Ids),
        request: &Request,
        block: BlockId,
    ) -> u64 {
        if request.replaced == Some(block) || request.bars(self.entries.dataset(block)) {
            return 0;
        }
        let header = table.header(ids, block);
        let word = header.load();
        let is_free = !(word.is_pinned() || word.may_have_hazards())
            || table.freeze(ids, block, false).map(|frozen| table.unfreeze(ids, frozen)).is_ok();
        if is_free { header.weight() } else { 0 }
    }

    /// Undoes a selection.
    pub(crate) fn unfreeze<K, V>(
        &mut self,
        (table, ids): (&Table<K, V>, &Ids),
        victims: &mut Victims,
    ) {
        for frozen in victims.drain(..) {
            self.available(frozen.id());
            table.unfreeze(ids, frozen);
        }
    }

    fn search_parked<K, V>(&mut self, search: &mut Search<'_, K, V>) {
        let Request { dataset, replaced, .. } = *search.request;
        while !search.is_done()
            && let Some(block) = self.parked.dequeue(dataset)
        {
            search.allowance -= 1;
            if search.try_freeze(block) == Verdict::Hit {
                self.unpark(block, search.table.header(search.ids, block));
            }
        }
        replaced.inspect(|&block| self.available(block));
    }

    #[inline(always)]
    fn search_evictor<K, V>(&mut self, search: &mut Search<'_, K, V>) {
        let Self { evictor, entries, .. } = self;
        let mut offers = SmallVec::<[Offer; 16]>::new();
        let request = search.request;
        let mut conforms = true;
        let mut offer = |block| {
            conforms &= search.is_done() || entries.place(block) == Place::Tracked;
            if !conforms || search.is_done() {
                return Break(());
            }
            entries.put(block, Place::Offered);
            search.allowance -= 1;
            let barred = request.bars(entries.dataset(block));
            offers.push((block, if barred { Verdict::Skipped } else { search.try_freeze(block) }));
            if search.is_done() { Break(()) } else { Continue(()) }
        };
        let returned = contain(|| evictor.propose(&mut offer)).is_some();

        offers.iter().for_each(|&(block, _)| self.entries.put(block, Place::Tracked));
        if !(returned && conforms && (search.is_done() || offers.len() == self.tracked)) {
            self.replace_evictor();
            search.incomplete = true;
        }
        self.follow_up(&offers, search);
    }

    /// Reports deferred hits, and parks a long run of skipped blocks.
    #[inline(always)]
    fn follow_up<K, V>(&mut self, offers: &[Offer], search: &mut Search<'_, K, V>) {
        let count = |wanted| offers.iter().filter(|&&(_, verdict)| verdict == wanted).count();
        let parking = offers.len() > TOLERATED_SKIPS
            && count(Verdict::Skipped) + count(Verdict::Pinned)
                > count(Verdict::Frozen) + TOLERATED_SKIPS;
        search.has_parked = parking;
        for &(block, verdict) in offers {
            match verdict {
                Verdict::Hit => self.touch(block, (search.table, search.ids)),
                // Frozen blocks too, so that they keep their place in the run if they are spared.
                _ if parking => self.park(block, verdict == Verdict::Skipped),
                _ => {}
            }
        }
    }
}
