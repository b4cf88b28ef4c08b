//! Choosing victims: the shortest run that covers a request, or nothing.

use std::ops::ControlFlow::{Break, Continue};

use smallvec::SmallVec;

use super::{Group, Order, Place};
use crate::BlockId;
use crate::table::{Claim, Ids, Kept, Table};
use ebbpool_sync::contain;

/// How many more blocks than it claims a search may pass over before they are parked. Below this,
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

/// Claimed blocks, in order of eviction.
pub(crate) type Victims = SmallVec<[Claim; 4]>;

/// A block that the evictor offered, and what became of it.
type Offer = (BlockId, Verdict);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Claimed,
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
    heed_hits: bool,
    /// Whether this pass may have missed a block that another would take.
    incomplete: bool,
    victims: &'a mut Victims,
    claimed_bytes: u64,
}

impl<K, V> Search<'_, K, V> {
    fn is_done(&self) -> bool {
        self.claimed_bytes >= self.request.bytes
    }

    #[inline]
    fn try_claim(&mut self, block: BlockId) -> Verdict {
        if self.request.replaced == Some(block) {
            return Verdict::Skipped;
        }
        match self.table.claim(self.ids, block, self.heed_hits) {
            Ok(claim) => {
                self.claimed_bytes += self.table.header(block).weight();
                self.victims.push(claim);
                Verdict::Claimed
            }
            Err(Kept::Pinned) => Verdict::Pinned,
            Err(Kept::Hit) => {
                self.incomplete = true;
                Verdict::Hit
            }
        }
    }
}

impl Order {
    /// Claims `victims` that cover the request, and returns their bytes. If it cannot, it claims
    /// nothing, the error is what was evictable, and every pinned block that it wanted is watched.
    pub(crate) fn select<K, V>(
        &mut self,
        (table, ids): (&Table<K, V>, &Ids),
        request: &Request,
        victims: &mut Victims,
    ) -> Result<u64, u64> {
        let mut heed_hits = self.defers_hits;
        loop {
            let mut search = Search {
                table,
                ids,
                request,
                heed_hits,
                incomplete: false,
                victims,
                claimed_bytes: 0,
            };
            if self.parked.has_queued() {
                self.search_parked(&mut search);
            }
            if !search.is_done() {
                self.search_evictor(&mut search);
            }
            if search.is_done() {
                return Ok(search.claimed_bytes);
            }
            self.spare(table, search.victims);
            if !search.incomplete {
                self.ceiling = Some(Request { bytes: search.claimed_bytes, ..*request });
                return Err(search.claimed_bytes);
            }
            heed_hits = false;
        }
    }

    /// Refuses without a search if an earlier one shows that it would fail. The error is the most
    /// that it could find.
    #[inline]
    pub(crate) fn check_ceiling(&self, request: &Request) -> Result<(), u64> {
        match self.ceiling {
            Some(ceiling @ Request { bytes, .. })
                if request.bytes > bytes && ceiling == Request { bytes, ..*request } =>
            {
                Err(bytes)
            }
            _ => Ok(()),
        }
    }

    /// Undoes a selection.
    pub(crate) fn spare<K, V>(&mut self, table: &Table<K, V>, victims: &mut Victims) {
        for claim in victims.drain(..) {
            self.available(claim.id());
            table.unclaim(claim);
        }
    }

    fn search_parked<K, V>(&mut self, search: &mut Search<'_, K, V>) {
        let Request { dataset, may_write, replaced, .. } = *search.request;
        while !search.is_done()
            && let Some(block) = self.parked.dequeue(dataset, may_write)
        {
            if search.try_claim(block) == Verdict::Hit {
                self.unpark(block, search.table.header(block));
            }
        }
        replaced.inspect(|&block| self.available(block));
    }

    fn search_evictor<K, V>(&mut self, search: &mut Search<'_, K, V>) {
        let Self { evictor, roll, .. } = self;
        let mut offers = SmallVec::<[Offer; 16]>::new();
        let request = search.request;
        let mut honest = true;
        let mut offer = |block| {
            honest &= search.is_done() || roll.place(block) == Place::Tracked;
            if !honest || search.is_done() {
                return Break(());
            }
            roll.put(block, Place::Offered);
            let barred = request.bars(roll.group(block));
            offers.push((block, if barred { Verdict::Skipped } else { search.try_claim(block) }));
            if search.is_done() { Break(()) } else { Continue(()) }
        };
        let returned = contain(|| evictor.propose(&mut offer)).is_some();

        offers.iter().for_each(|&(block, _)| self.roll.put(block, Place::Tracked));
        if !(returned && honest && (search.is_done() || offers.len() == self.tracked)) {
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
                > count(Verdict::Claimed) + TOLERATED_SKIPS;
        for &(block, verdict) in offers {
            match verdict {
                Verdict::Hit => self.touch(block, search.table),
                // Claimed blocks too, so that they keep their place in the run if they are spared.
                _ if parking => self.park(block, verdict == Verdict::Skipped),
                _ => {}
            }
        }
    }
}
