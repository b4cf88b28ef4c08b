use std::ops::ControlFlow;

use super::check;
use crate::{BlockId, BlockInfo, Clock, Departure, Evictor, Lru};

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    KeepsSetAsideBlocks,
    QueuesHitsAgain,
    RemovesWhatItOffers,
    OffersAtMostTwenty,
    MergesEqualHashes,
    NeverStops,
    DividesByWeight,
    DoublesWeights,
    OnlyPretendsToRename,
}

/// First in, first out, with one flaw.
struct Fifo {
    flaw: Flaw,
    queue: Vec<(BlockId, u64)>,
}

impl Evictor for Fifo {
    fn insert(&mut self, block: BlockId, info: BlockInfo) {
        match self.flaw {
            Flaw::KeepsSetAsideBlocks => self.queue.retain(|&(queued, _)| queued != block),
            Flaw::MergesEqualHashes => self.queue.retain(|&(_, hash)| hash != info.hash),
            Flaw::DividesByWeight => assert!(1_u64.checked_div(info.weight).is_some(), "by zero"),
            Flaw::DoublesWeights => drop(info.weight.checked_mul(2).expect("overflow")),
            _ => {}
        }
        self.queue.push((block, info.hash));
    }

    fn touch(&mut self, block: BlockId) {
        if self.flaw == Flaw::QueuesHitsAgain {
            self.queue.push((block, 0));
        }
    }

    fn remove(&mut self, block: BlockId, why: Departure) {
        if (self.flaw, why) != (Flaw::KeepsSetAsideBlocks, Departure::SetAside) {
            self.queue.retain(|&(queued, _)| queued != block);
        }
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        let limit = if self.flaw == Flaw::OffersAtMostTwenty { 20 } else { usize::MAX };
        for (block, _) in self.queue.clone().into_iter().take(limit) {
            if self.flaw == Flaw::RemovesWhatItOffers {
                self.queue.remove(0);
            }
            if offer(block).is_break() && self.flaw != Flaw::NeverStops {
                return;
            }
        }
    }

    fn rename(&mut self, _: BlockId, _: BlockId) -> bool {
        self.flaw == Flaw::OnlyPretendsToRename
    }
}

fn report(flaw: Flaw) -> String {
    let outcome = std::panic::catch_unwind(|| check(|| Fifo { flaw, queue: Vec::new() }));
    *outcome.expect_err("the flaw went unnoticed").downcast().unwrap()
}

#[test]
fn sound_evictors_pass() {
    check(Lru::default);
    check(Clock::default);
    check(|| Fifo { flaw: Flaw::None, queue: Vec::new() });
}

#[test]
fn each_flaw_is_reported_with_the_rule_that_it_breaks() {
    for (flaw, rule) in [
        (Flaw::KeepsSetAsideBlocks, "only tracked blocks may be offered"),
        (Flaw::QueuesHitsAgain, "no block may be offered twice"),
        (Flaw::RemovesWhatItOffers, "every tracked block must be offered"),
        (Flaw::OffersAtMostTwenty, "every tracked block must be offered"),
        (Flaw::MergesEqualHashes, "every tracked block must be offered"),
        (Flaw::OnlyPretendsToRename, "tracked block"),
        (Flaw::NeverStops, "it must stop when told to"),
        (Flaw::DividesByWeight, "panicked (by zero)"),
        (Flaw::DoublesWeights, "panicked (overflow)"),
    ] {
        let report = report(flaw);
        assert!(report.contains(rule), "{report}");
    }
}

#[test]
fn a_report_lists_only_the_calls_that_matter() {
    let report = report(Flaw::QueuesHitsAgain);
    let calls = report.lines().skip(2).map(|line| line.trim().split_once('(').unwrap().0);
    assert_eq!(calls.collect::<Vec<_>>(), ["insert", "touch", "propose"], "{report}");
}
