//! Choosing victims: the shortest run that covers a request, or nothing.

use std::collections::VecDeque;
use std::ops::ControlFlow::{Break, Continue};

use super::{Group, Order, Place};
use crate::BlockId;
use crate::contain::contain;
use crate::table::{Claim, Ids, Kept, Table};

/// How many more blocks than it claims a search may pass over before they are parked. Below this,
/// passing over them again is cheaper, and the evictor keeps what it knows about them.
const TOLERATED_SKIPS: usize = 8;

/// How many blocks the scratch lists keep room for, after a long run.
const KEPT_SCRATCH: usize = 1024;

/// How many blocks stand for a cache when caches are compared.
const SAMPLE: usize = 32;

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

impl Request {
    #[inline]
    fn bars(&self, group: Group) -> bool {
        (group.needs_write && !self.may_write)
            || (group.dataset.is_some() && group.dataset == self.dataset)
    }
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
    claimed_bytes: u64,
}

impl<K, V> Search<'_, K, V> {
    fn is_done(&self) -> bool {
        self.claimed_bytes >= self.request.bytes
    }

    #[inline]
    fn try_claim(&mut self, block: BlockId, victims: &mut VecDeque<Claim>) -> Verdict {
        if self.request.replaced == Some(block) {
            return Verdict::Skipped;
        }
        match self.table.claim(self.ids, block, self.heed_hits) {
            Ok(claim) => {
                self.claimed_bytes += self.table.header(block).weight();
                victims.push_back(claim);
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
    ) -> Result<(), u64> {
        self.victims.shrink_to(KEPT_SCRATCH);
        let mut heed_hits = self.defers_hits;
        loop {
            let mut search =
                Search { table, ids, request, heed_hits, incomplete: false, claimed_bytes: 0 };
            if self.parked.has_queued() {
                self.search_parked(&mut search);
            }
            if !search.is_done() {
                self.search_evictor(&mut search);
            }
            if search.is_done() {
                return Ok(());
            }
            self.spare(table);
            if !search.incomplete {
                return Err(search.claimed_bytes);
            }
            heed_hits = false;
        }
    }

    /// About how many bytes `request` could take, judging by a sample. A small cache is its own
    /// sample.
    pub(crate) fn estimate_evictable<K, V>(&self, table: &Table<K, V>, request: &Request) -> u64 {
        let ids = self.roll.entries.len();
        let sample =
            (0..ids).step_by(ids.div_ceil(SAMPLE).max(1)).map(|index| BlockId::new(index as u32));
        let (mut seen, mut kept) = (0, 0);
        for block in sample.filter(|&block| self.roll.place(block) != Place::Nowhere) {
            let header = table.header(block);
            seen += header.weight();
            if header.is_pinned() || request.bars(self.roll.group(block)) {
                kept += header.weight();
            }
        }
        self.bytes - (u128::from(self.bytes) * u128::from(kept) / u128::from(seen.max(1))) as u64
    }

    /// The selection's next block. The caller takes them all.
    #[inline]
    pub(crate) fn next_victim(&mut self) -> Option<Claim> {
        self.victims.pop_front()
    }

    /// Undoes a selection.
    pub(crate) fn spare<K, V>(&mut self, table: &Table<K, V>) {
        while let Some(claim) = self.next_victim() {
            self.available(claim.id());
            table.unclaim(claim);
        }
    }

    fn search_parked<K, V>(&mut self, search: &mut Search<'_, K, V>) {
        let Request { dataset, may_write, replaced, .. } = *search.request;
        while !search.is_done()
            && let Some(block) = self.parked.dequeue(dataset, may_write)
        {
            if search.try_claim(block, &mut self.victims) == Verdict::Hit {
                self.unpark(block, search.table.header(block));
            }
        }
        replaced.inspect(|&block| self.available(block));
    }

    fn search_evictor<K, V>(&mut self, search: &mut Search<'_, K, V>) {
        let Self { evictor, roll, offers, victims, .. } = self;
        let request = search.request;
        let mut honest = true;
        let mut offer = |block| {
            honest &= search.is_done() || roll.place(block) == Place::Tracked;
            if !honest || search.is_done() {
                return Break(());
            }
            roll.put(block, Place::Offered);
            let barred = request.bars(roll.group(block));
            offers.push((
                block,
                if barred { Verdict::Skipped } else { search.try_claim(block, victims) },
            ));
            if search.is_done() { Break(()) } else { Continue(()) }
        };
        let returned = contain(|| evictor.propose(&mut offer)).is_some();

        self.offers.iter().for_each(|&(block, _)| self.roll.put(block, Place::Tracked));
        if !(returned && honest && (search.is_done() || self.offers.len() == self.tracked)) {
            self.replace_evictor();
            search.incomplete = true;
        }
        self.follow_up(search);
    }

    /// Reports deferred hits, and parks a long run of skipped blocks.
    #[inline]
    fn follow_up<K, V>(&mut self, search: &Search<'_, K, V>) {
        let count = |wanted| self.offers.iter().filter(|&&(_, verdict)| verdict == wanted).count();
        let parking = self.offers.len() > TOLERATED_SKIPS
            && count(Verdict::Skipped) > count(Verdict::Claimed) + TOLERATED_SKIPS;
        for index in 0..self.offers.len() {
            match self.offers[index] {
                (block, Verdict::Hit) => self.touch(block, search.table),
                // Claimed blocks too: if they are spared, they must keep their place in the run.
                (block, _) if parking => self.park(block),
                _ => {}
            }
        }
        self.offers.clear();
        self.offers.shrink_to(KEPT_SCRATCH);
    }
}
