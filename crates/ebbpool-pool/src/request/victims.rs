//! Choosing who spills for a `grow`.
//!
//! The order is: the other consumers of its own task, tasks above their share, and itself. A
//! consumer that is in use is asked, and given a moment to answer before the request turns on
//! itself or on the protected cache.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use ebbpool_policy::Claim;
use ebbpool_sync::Alarm;
use ebbpool_sync::atomic::Ordering::Relaxed;

use super::Request;
use crate::ErrorKind;
use crate::arbiter::{Bell, Outlook, Ticket};
use crate::spill::{Answer, Loan, Source, Sources};
use crate::task::TaskState;

/// How long a busy consumer has to start spilling. Long enough to finish a batch of rows; without
/// it, a small sort would spill itself again and again beside a large one that is always busy.
const PATIENCE: Duration = Duration::from_millis(50);

/// How many consumers of other tasks a search considers while its patience lasts.
const SHORTLIST: usize = 16;

/// What a spill has to free.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Quarry {
    bytes: u64,
    /// Whether the task is over its cap, which no other task's spill can mend.
    own_task_only: bool,
}

/// A request's dealings with spillable consumers.
#[derive(Default)]
pub(super) struct Hunt {
    /// Whether the request holds up its thread, and with it any guard that the thread has.
    pub(super) blocks_thread: bool,
    /// By the id of their source.
    contacts: BTreeMap<u64, Contact>,
    /// What the last search was for, if it found nothing to do but sleep.
    exhausted: Option<Quarry>,
    /// The consumers that the last search asked and is waiting for.
    awaited: Vec<Arc<Source>>,
    /// Whether it is waiting for them still, and whether that rules out sterner measures.
    pending: bool,
    patient: bool,
    patience: Option<Alarm>,
}

/// A consumer that has been tried, and how many fruitless spills it had made before that.
struct Contact {
    source: Arc<Source>,
    fruitless: u64,
}

struct Candidate {
    source: Arc<Source>,
    size: u64,
    /// How far its task is above its share, for each unit of weight; `None` for the requester's own task.
    excess: Option<u64>,
}

impl Hunt {
    /// What to search for, unless that search has just been made.
    pub(super) fn quarry(&self, outlook: Outlook) -> Option<Quarry> {
        let quarry = match outlook {
            Outlook::Ready => return None,
            Outlook::Short(bytes) => Quarry { bytes, own_task_only: false },
            Outlook::OverCap(bytes) => Quarry { bytes, own_task_only: true },
        };
        // A task over its cap has to know exactly whether spilling can still save it.
        let searched =
            |last: Quarry| last == quarry || !(last.own_task_only || quarry.own_task_only);
        (!self.exhausted.is_some_and(searched)).then_some(quarry)
    }

    pub(super) fn is_patient(&self) -> bool {
        self.patient
    }

    pub(super) fn awaits_spill(&self) -> bool {
        self.pending
    }

    pub(super) fn awaited(&self) -> Vec<CompactString> {
        self.awaited.iter().map(|source| source.meter.name.clone()).collect()
    }

    pub(super) fn start_afresh(&mut self) {
        (self.exhausted, self.pending, self.patient) = (None, false, false);
    }

    pub(super) fn withdraw(&self, ticket: Ticket) {
        self.contacts.values().for_each(|contact| contact.source.withdraw(ticket));
    }

    /// What `source` could free. That is nothing if it has freed nothing for this request and
    /// has not changed since, or if nobody can get at it until this request ends.
    fn prospect(&self, source: &Arc<Source>, is_own: bool) -> u64 {
        let contact = self.contacts.get(&source.id);
        source.prospect(contact.map(|contact| contact.fruitless), self.blocks_thread && !is_own)
    }

    fn approach(
        &mut self,
        source: &Arc<Source>,
        bell: &Arc<Bell>,
        bytes: u64,
        ask: bool,
    ) -> Answer {
        let contact = || Contact { source: source.clone(), fruitless: source.fruitless() };
        self.contacts.entry(source.id).or_insert_with(contact);
        source.approach(bell, bytes, ask)
    }

    /// Whether busy consumers still have time to answer. The first call starts the clock.
    fn has_patience(&mut self, bell: &Arc<Bell>) -> bool {
        if bell.impatient.load(Relaxed) {
            return false;
        }
        self.patience.get_or_insert_with(|| {
            let bell = Arc::downgrade(bell);
            Alarm::set(PATIENCE, move || {
                if let Some(bell) = bell.upgrade() {
                    // Relaxed: the notification publishes it.
                    bell.impatient.store(true, Relaxed);
                    bell.signal.notify();
                }
            })
        });
        true
    }
}

impl Request<'_> {
    /// Finds a consumer to spill now. `None` means that there is nothing to do but look again.
    pub(super) fn find_victim(&mut self, quarry: Quarry) -> Result<Option<Loan>, ErrorKind> {
        let bell = self.place.as_ref().expect("a request enrols before it spills").bell.clone();
        let own = self.consumer.as_ref().and_then(|consumer| consumer.source.clone());
        if own.as_ref().is_some_and(|source| source.has_failed()) {
            // The owner could not use the bytes. It replaces this error with the spill's own.
            return Err(ErrorKind::SpillFailed);
        }
        let own = own.map(|source| (self.hunt.prospect(&source, true), source));
        let own_size = own.as_ref().map_or(0, |&(size, _)| size);
        if self.deadline() <= PATIENCE {
            bell.impatient.store(true, Relaxed);
        }
        let shortlist = if bell.impatient.load(Relaxed) { usize::MAX } else { SHORTLIST };
        let candidates = self.candidates(quarry, own_size, shortlist);
        if quarry.own_task_only
            && own_size + candidates.iter().map(|candidate| candidate.size).sum::<u64>()
                < quarry.bytes
        {
            // Another request's spill may have done the job since we looked.
            let (offer, _) = self.want.offer(self.task, self.task.pool.exact_view(self.task), 0, 0);
            let eased = offer.excess(self.want.claim.bytes) < quarry.bytes;
            return if eased { Ok(None) } else { Err(self.over_cap()) };
        }

        // An idle consumer, however far down the order, is better than a wait. But while patience
        // lasts, nobody more is troubled than it takes to cover the need.
        let (mut spilling, mut promised) = (false, 0);
        self.hunt.awaited.clear();
        for (ask, Candidate { source, size, .. }) in
            [false, true].into_iter().flat_map(|ask| candidates.iter().map(move |c| (ask, c)))
        {
            if promised >= quarry.bytes && self.hunt.has_patience(&bell) {
                break;
            }
            if self.hunt.awaited.iter().any(|awaited| Arc::ptr_eq(awaited, source)) {
                continue;
            }
            match self.hunt.approach(source, &bell, quarry.bytes, ask) {
                Answer::Lent(loan) => return Ok(Some(loan)),
                Answer::Gone => return Ok(None),
                Answer::Busy if !ask => continue,
                Answer::Busy => {}
                Answer::Spilling => spilling = true,
            }
            promised += size;
            self.hunt.awaited.push(source.clone());
        }
        self.hunt.patient =
            !self.hunt.awaited.is_empty() && (self.hunt.has_patience(&bell) || spilling);

        if let Some((size, source)) = own {
            // An operator that has been asked to spill must not keep its askers waiting.
            let its_turn = !self.hunt.patient || source.is_asked();
            if size > 0 && its_turn {
                match self.hunt.approach(&source, &bell, quarry.bytes, true) {
                    Answer::Lent(loan) => return Ok(Some(loan)),
                    Answer::Busy => return Err(ErrorKind::SpillRequested),
                    Answer::Gone => return Ok(None),
                    Answer::Spilling => {
                        self.hunt.awaited.push(source);
                        self.hunt.patient = true;
                    }
                }
            } else if size == 0 {
                self.want.claim.spillable = false;
            }
        }
        self.hunt.exhausted = Some(quarry);
        self.hunt.pending = !self.hunt.awaited.is_empty();
        Ok(None)
    }

    /// The other consumers that may be made to spill, best first.
    fn candidates(&self, quarry: Quarry, own_size: u64, shortlist: usize) -> Vec<Candidate> {
        let pool = &self.task.pool;
        let own_meter = self.consumer.as_ref().map(|consumer| &consumer.meter);
        let mut candidates = Vec::new();
        let mut consider = |sources: &Sources, excess| {
            for source in sources.values() {
                let is_own = own_meter.is_some_and(|own| Arc::ptr_eq(own, &source.meter));
                let size = if is_own { 0 } else { self.hunt.prospect(source, false) };
                candidates.extend((size > 0).then(|| Candidate {
                    source: source.clone(),
                    size,
                    excess,
                }));
            }
            candidates.len()
        };
        let siblings = consider(&pool.roster.sources_of(self.task), None);

        let excess = |task: &TaskState, asked: u64| {
            let view = pool.exact_view(task);
            let share = pool.terms_for(task, &view, &task.claim(0)).share;
            task.per_weight(view.held.bytes().saturating_add(asked).saturating_sub(share))
        };
        if !quarry.own_task_only {
            // A task that can spill itself asks only those that are further above their share.
            let bar = if own_size > 0 { excess(self.task, self.want.claim.bytes) } else { 0 };
            let least_share = pool.terms(&pool.ledger.load().0, &Claim::new(0)).share;
            pool.roster.visit_above(least_share, |task, sources| {
                let excess = if Arc::ptr_eq(task, self.task) { 0 } else { excess(task, 0) };
                let done = if excess > bar {
                    consider(sources, Some(excess)) - siblings >= shortlist
                } else {
                    // Those that follow hold still less for their weight.
                    excess > 0 && task.guarantee == 0
                };
                if done { Break(()) } else { Continue(()) }
            });
        }
        candidates.sort_by_key(|&Candidate { size, excess, .. }| {
            // Within a task, the smallest that covers the need, or else the largest.
            let fit = if size >= quarry.bytes { (false, size) } else { (true, u64::MAX - size) };
            (excess.map(Reverse), fit)
        });
        candidates
    }
}
