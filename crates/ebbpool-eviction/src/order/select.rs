//! Choosing victims: the shortest run that covers a request, or nothing.

use std::ops::ControlFlow::{Break, Continue};

use smallvec::SmallVec;

use super::{Group, Order, Place};
use crate::BlockId;
use crate::table::{Busy, Frozen, Ids, Table};
use ebbpool_sync::contain;

/// How many more blocks than it freezes a search may pass over before they are parked. Below this,
/// passing over them again is cheaper, and the evictor keeps what it knows about them.
const TOLERATED_SKIPS: usize = 8;

/// What an eviction needs, and what it must leave alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) bytes: u64,
    pub(crate) may_write: bool,
    /// The dataset being inserted.
    pub(crate) dataset: Option<u64>,
    /// The block being replaced.
    pub(crate) replaced: Option<BlockId>,
}

impl Request {
    #[inline]
    pub(super) fn bars(&self, group: Group) -> bool {
        (group.needs_write && !self.may_write)
            || (group.dataset.is_some() && group.dataset == self.dataset)
    }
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
    victims: &'a mut Victims,
    frozen_bytes: u64,
}

impl<K, V> Search<'_, K, V> {
    fn is_done(&self) -> bool {
        self.frozen_bytes >= self.request.bytes
    }

    #[inline]
    fn try_freeze(&mut self, block: BlockId) -> Verdict {
        if self.request.replaced == Some(block) {
            return Verdict::Skipped;
        }
        match self.table.freeze(self.ids, block, self.second_chance) {
            Ok(frozen) => {
                self.frozen_bytes += self.table.header(block).weight();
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
    /// Freezes `victims` that cover the request, and returns their bytes. If it cannot, it freezes
    /// nothing, the error is what was evictable, and every pinned block that it wanted is watched.
    pub(crate) fn select<K, V>(
        &mut self,
        (table, ids): (&Table<K, V>, &Ids),
        request: &Request,
        victims: &mut Victims,
    ) -> Result<u64, u64> {
        let mut second_chance = self.defers_hits;
        loop {
            let mut search = Search {
                table,
                ids,
                request,
                second_chance,
                incomplete: false,
                victims,
                frozen_bytes: 0,
            };
            if self.parked.has_queued() {
                self.search_parked(&mut search);
            }
            if !search.is_done() {
                self.search_evictor(&mut search);
            }
            if search.is_done() {
                return Ok(search.frozen_bytes);
            }
            self.unfreeze(table, search.victims);
            if !search.incomplete {
                self.last_refusal = Some(Request { bytes: search.frozen_bytes, ..*request });
                return Err(search.frozen_bytes);
            }
            second_chance = false;
        }
    }

    /// Refuses without a search if an earlier one shows that it would fail. The error is the most
    /// that it could find.
    #[inline]
    pub(crate) fn check_last_refusal(&self, request: &Request) -> Result<(), u64> {
        match self.last_refusal {
            Some(last_refusal @ Request { bytes, .. })
                if request.bytes > bytes && last_refusal == Request { bytes, ..*request } =>
            {
                Err(bytes)
            }
            _ => Ok(()),
        }
    }

    /// Undoes a selection.
    pub(crate) fn unfreeze<K, V>(&mut self, table: &Table<K, V>, victims: &mut Victims) {
        for frozen in victims.drain(..) {
            self.available(frozen.id());
            table.unfreeze(frozen);
        }
    }

    fn search_parked<K, V>(&mut self, search: &mut Search<'_, K, V>) {
        let Request { dataset, may_write, replaced, .. } = *search.request;
        while !search.is_done()
            && let Some(block) = self.parked.dequeue(dataset, may_write)
        {
            if search.try_freeze(block) == Verdict::Hit {
                self.unpark(block, search.table.header(block));
            }
        }
        replaced.inspect(|&block| self.available(block));
    }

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
            let barred = request.bars(entries.group(block));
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
    #[inline]
    fn follow_up<K, V>(&mut self, offers: &[Offer], search: &Search<'_, K, V>) {
        let count = |wanted| offers.iter().filter(|&&(_, verdict)| verdict == wanted).count();
        let parking = offers.len() > TOLERATED_SKIPS
            && count(Verdict::Skipped) + count(Verdict::Pinned)
                > count(Verdict::Frozen) + TOLERATED_SKIPS;
        for &(block, verdict) in offers {
            match verdict {
                Verdict::Hit => self.touch(block, search.table),
                // Frozen blocks too, so that they keep their place in the run if they are spared.
                _ if parking => self.park(block, verdict == Verdict::Skipped),
                _ => {}
            }
        }
    }
}
