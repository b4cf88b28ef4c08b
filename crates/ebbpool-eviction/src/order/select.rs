//! Choosing victims: the shortest run that covers a request, or nothing.

use std::ops::ControlFlow::{Break, Continue};

use smallvec::SmallVec;

use super::{Order, Place};
use crate::BlockId;
use crate::contain::contain;
use crate::table::{Claim, Ids, Kept, Table};

/// How many more blocks than it claims a search may pass over before they are parked. Below this,
/// passing over them again is cheaper, and the evictor keeps what it knows about them.
const TOLERATED_SKIPS: usize = 8;

/// What an eviction needs, and what it must leave alone.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Request {
    pub(crate) bytes: u64,
    pub(crate) may_write: bool,
    /// The dataset being inserted.
    pub(crate) dataset: Option<u64>,
    /// The block being replaced.
    pub(crate) replaced: Option<BlockId>,
}

/// Claimed blocks, in order of eviction.
#[derive(Debug, Default)]
pub(crate) struct Victims {
    pub(crate) claims: SmallVec<[Claim; 4]>,
    pub(crate) bytes: u64,
}

/// A block that the evictor offered, and what became of it.
pub(super) type Offer = (BlockId, Verdict);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Claimed,
    Skipped,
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
    victims: Victims,
}

impl<K, V> Search<'_, K, V> {
    fn is_done(&self) -> bool {
        self.victims.bytes >= self.request.bytes
    }

    fn try_claim(&mut self, block: BlockId) -> Verdict {
        if self.request.replaced == Some(block) {
            return Verdict::Skipped;
        }
        match self.table.claim(self.ids, block, self.heed_hits) {
            Ok(claim) => {
                self.victims.bytes += self.table.header(block).weight();
                self.victims.claims.push(claim);
                Verdict::Claimed
            }
            Err(Kept::Pinned) => Verdict::Skipped,
            Err(Kept::Hit) => {
                self.incomplete = true;
                Verdict::Hit
            }
        }
    }
}

impl Order {
    /// Claims victims that cover the request. If it cannot, it claims nothing and returns the bytes
    /// that were evictable, and every pinned block that it wanted is watched.
    pub(crate) fn select<K, V>(
        &mut self,
        table: &Table<K, V>,
        ids: &Ids,
        request: &Request,
    ) -> Result<Victims, u64> {
        let mut heed_hits = true;
        loop {
            let victims = Victims::default();
            let mut search = Search { table, ids, request, heed_hits, incomplete: false, victims };
            self.search_parked(&mut search);
            if !search.is_done() {
                self.search_evictor(&mut search);
            }
            if search.is_done() {
                return Ok(search.victims);
            }
            let evictable = search.victims.bytes;
            self.spare(table, search.victims);
            if !search.incomplete {
                return Err(evictable);
            }
            heed_hits = false;
        }
    }

    /// Undoes a selection.
    pub(crate) fn spare<K, V>(&mut self, table: &Table<K, V>, victims: Victims) {
        for claim in victims.claims {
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
        let Self { evictor, roll, offers, .. } = self;
        let request = search.request;
        let mut honest = true;
        let mut offer = |block| {
            honest &= search.is_done() || roll.place(block) == Place::Tracked;
            if !honest || search.is_done() {
                return Break(());
            }
            roll.put(block, Place::Offered);
            let group = roll.group(block);
            let barred = (group.needs_write && !request.may_write)
                || (group.dataset.is_some() && group.dataset == request.dataset);
            offers.push((block, if barred { Verdict::Skipped } else { search.try_claim(block) }));
            if search.is_done() { Break(()) } else { Continue(()) }
        };
        let returned = contain(|| evictor.propose(&mut offer)).is_some();

        let mut offers = std::mem::take(&mut self.offers);
        offers.iter().for_each(|&(block, _)| self.roll.put(block, Place::Tracked));
        if !(returned && honest && (search.is_done() || offers.len() == self.tracked)) {
            self.replace_evictor();
            search.incomplete = true;
        }
        self.follow_up(&offers, search);
        offers.clear();
        offers.shrink_to(1024);
        self.offers = offers;
    }

    /// Reports deferred hits, and parks a long run of skipped blocks.
    fn follow_up<K, V>(&mut self, offers: &[Offer], search: &Search<'_, K, V>) {
        let count = |wanted| offers.iter().filter(|&&(_, verdict)| verdict == wanted).count();
        let parking = offers.len() > TOLERATED_SKIPS
            && count(Verdict::Skipped) > count(Verdict::Claimed) + TOLERATED_SKIPS;
        for &(block, verdict) in offers {
            match verdict {
                Verdict::Hit => self.touch(block, search.table),
                // Claimed blocks too: if they are spared, they must keep their place in the run.
                _ if parking => self.park(block),
                _ => {}
            }
        }
    }
}
