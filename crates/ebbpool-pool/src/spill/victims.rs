//! Choosing who spills.
//!
//! The order is: the other operators of the request's own task, other tasks from the largest down,
//! and its own operator. An idle operator is spilled at once, however far down that order it is. A
//! busy one is asked, and is given a moment to answer before the request turns on itself.

use std::collections::BTreeMap;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use ebbpool_policy::Claim;
use ebbpool_sync::{Signal, ThreadId};

use super::lock::{Candidate, Status};
use super::registry::Operators;
use super::{Ranked, Registry, SpillLock};
use crate::need::{Call, Need, PoolFigures, TaskFigures, Want};
use crate::wait_queue::Ticket;

/// How many busy operators a patient search looks past, in the hope of an idle one.
const SHORTLIST: usize = 16;

/// Whose memory a request may take.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    /// For a `grow`, that of tasks above their share, and of its own unless that is below its floor.
    AboveShare,
    /// Once it has waited a while, anybody's. Below the floor, its own operator still waits, and so
    /// does one that has just written a small run.
    Anybody,
    /// Rather than fail, anybody's without exception.
    LastChance,
}

/// How far a request's wait has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Round {
    /// Its alarm rings when its patience ends, and each time that its wait has doubled since.
    AfterRings(u32),
    /// It is about to fail.
    Last,
}

/// A request that is short of memory.
pub(crate) struct Shortfall<'a, T> {
    pub(crate) want: &'a Want,
    pub(crate) need: Need,
    pub(crate) task: TaskFigures,
    pub(crate) pool: PoolFigures<'a>,
    pub(crate) scope: Scope,
    pub(crate) round: Round,
    pub(crate) has_slept: bool,
    pub(crate) asker: (Ticket, &'a Arc<Signal>),
    /// The thread that it blocks, and with it any guard that the thread has.
    pub(crate) thread: Option<ThreadId>,
    /// The operator that is growing.
    pub(crate) own: Option<&'a Arc<SpillLock<T>>>,
}

pub(crate) enum Found<T> {
    /// It has been asked, and was not locked then, so the caller spills it.
    Victim(Arc<SpillLock<T>>),
    /// It is the turn of its own operator, which only the caller's caller can spill.
    OwnTurn,
    /// Its task would be over its cap even if all of it spilled.
    Hopeless,
    Nobody {
        /// Whether a spill can be expected, which rules out sterner measures for now.
        expects_spill: bool,
        /// Whether its own operator has nothing that it could spill.
        is_spent: bool,
    },
}

/// One request's dealings with spillable operators.
pub(crate) struct VictimSearch<T> {
    /// By their ids.
    asked: BTreeMap<u64, Asked<T>>,
    /// The busy operators that the last search is waiting for.
    awaited: Vec<Arc<SpillLock<T>>>,
    /// How much more its task can spill than it is over its cap, at least, if that is known.
    margin: Option<u64>,
}

struct Asked<T> {
    operator: Arc<SpillLock<T>>,
    /// Its count of spills when the request first asked it, and when it first did so in `round`.
    spills_at_first: u64,
    spills_in_round: u64,
    round: Round,
}

/// What a walk through the registry has come across.
struct Candidates<T> {
    bytes: u64,
    is_patient: bool,
    idle: Option<Arc<SpillLock<T>>>,
    busy: Vec<(Arc<SpillLock<T>>, u64)>,
    /// What those among the busy that are spilling already may free.
    spilling: u64,
}

impl<T> Candidates<T> {
    fn new(bytes: u64, is_patient: bool) -> Self {
        Self { bytes, is_patient, idle: None, busy: Vec::new(), spilling: 0 }
    }

    /// Breaks when there is no need to look further.
    fn add(
        &mut self,
        operator: &Arc<SpillLock<T>>,
        Candidate { status, bytes, .. }: Candidate,
    ) -> ControlFlow<()> {
        if status == Status::Idle {
            self.idle = Some(operator.clone());
            return Break(());
        }
        self.spilling += if status == Status::Spilling { bytes } else { 0 };
        self.busy.push((operator.clone(), bytes));
        let is_enough = self.spilling >= self.bytes || self.busy.len() >= SHORTLIST;
        if self.is_patient && is_enough { Break(()) } else { Continue(()) }
    }

    /// Those to ask. While there is patience, nobody more is troubled than it takes.
    fn into_victims(self) -> impl Iterator<Item = Arc<SpillLock<T>>> {
        let mut expected = if self.idle.is_some() { u64::MAX } else { 0 };
        let asks_all = !self.is_patient && self.idle.is_none();
        let needed = self.busy.into_iter().map_while(move |(operator, bytes)| {
            let is_needed = asks_all || expected < self.bytes;
            expected = expected.saturating_add(bytes);
            is_needed.then_some(operator)
        });
        self.idle.into_iter().chain(needed)
    }
}

impl<T: Ranked> VictimSearch<T> {
    pub(crate) fn new() -> Self {
        Self { asked: BTreeMap::new(), awaited: Vec::new(), margin: None }
    }

    pub(crate) fn awaited(&self) -> &[Arc<SpillLock<T>>] {
        &self.awaited
    }

    /// For when what operators could spill may have fallen by `bytes`.
    pub(crate) fn doubt(&mut self, bytes: u64) {
        self.margin = self.margin.and_then(|margin| margin.checked_sub(bytes));
    }

    pub(crate) fn find(&mut self, registry: &Registry<T>, short: &Shortfall<'_, T>) -> Found<T> {
        let Shortfall { need, scope, own, asker, .. } = *short;
        let (bytes, is_grow) = (need.shortfall().max(1), short.want.call == Call::Grow);
        let debt = u64::try_from(-short.pool.free).unwrap_or(0);
        let own = own.filter(|own| is_grow || own.spills_on_own_thread);
        let own_is_asked = own.is_some_and(|own| own.set_own_request(Some(asker.1.clone()), debt));
        let own = own.and_then(|own| Some((own, self.candidate(own)?)));
        let own_bytes = own.map_or(0, |(_, own)| own.bytes);
        if need.excess == 0 {
            self.margin = None;
        } else if self.margin.is_none() {
            let Some(margin) = self.margin_over_cap(registry, short, own_bytes) else {
                return Found::Hopeless;
            };
            self.margin = Some(margin);
        }

        self.awaited.clear();
        let mut candidates = Candidates::new(bytes, short.is_patient());
        // Getting within its own cap overtakes nobody.
        let is_in_turn = !need.is_held_back || need.excess > 0;
        let may_spill = match scope {
            Scope::AboveShare => is_grow && is_in_turn,
            Scope::Anybody => is_in_turn,
            Scope::LastChance => true,
        };
        if may_spill {
            _ = self.walk(registry, short, own_bytes > 0, &mut candidates);
        }
        let mut expects_spill = scope < Scope::LastChance
            && (candidates.spilling > 0 || (short.is_patient() && !candidates.busy.is_empty()));
        for victim in candidates.into_victims() {
            if !self.ask(&victim, short, bytes) {
                return Found::Victim(victim);
            }
            self.awaited.push(victim);
        }

        if let Some((own, Candidate { status, .. })) = own {
            let is_last = scope == Scope::LastChance;
            let waits = need.is_below_floor()
                && own.waits_for_floor(is_last && short.has_slept)
                && !is_last;
            // An operator that has been asked to spill must not keep its askers waiting.
            if own_is_asked
                || status == Status::Spilling
                || (is_grow && may_spill && !expects_spill && !waits)
            {
                match status {
                    Status::Locked(_) => {
                        own.spills_on_own_thread.then(|| own.note_own_turn(bytes));
                        return Found::OwnTurn;
                    }
                    _ if !self.ask(own, short, bytes) => return Found::Victim(own.clone()),
                    _ => self.awaited.push(own.clone()),
                }
                expects_spill = true;
            }
        }
        Found::Nobody { expects_spill, is_spent: is_grow && short.own.is_some() && own.is_none() }
    }

    /// Takes back all that the request has asked.
    pub(crate) fn withdraw(&self, ticket: Ticket, own: Option<&Arc<SpillLock<T>>>) {
        self.asked.values().for_each(|asked| asked.operator.withdraw(ticket));
        own.inspect(|own| _ = own.set_own_request(None, 0));
    }

    /// Goes through the operators of others, in order.
    fn walk(
        &mut self,
        registry: &Registry<T>,
        short: &Shortfall<'_, T>,
        can_spill_itself: bool,
        candidates: &mut Candidates<T>,
    ) -> ControlFlow<()> {
        let Shortfall { need, task, pool, scope, .. } = *short;
        let mut visit = |operators: &mut Operators<T>| {
            for operator in operators.best_for(candidates.bytes).filter(|it| !short.is_own(it)) {
                let Some(candidate) = self.candidate(operator) else { continue };
                let is_taken = candidate.status != Status::Idle
                    && candidate.asked_bytes >= candidate.bytes
                    && !operator.is_asked_by(short.asker.0);
                if short.blocks(candidate.status) || (is_taken && need.excess == 0) {
                    // It has nothing for this request, but the search for deadlocks has to know of it.
                    self.awaited.push(operator.clone());
                } else if !self.is_too_soon(operator, &candidate, short) {
                    candidates.add(operator, candidate)?;
                }
            }
            Continue(())
        };
        if scope > Scope::AboveShare || !need.is_below_floor() {
            registry.visit_task(task.id, &mut visit)?;
        }
        if need.excess > 0 {
            return Continue(());
        }
        if scope > Scope::AboveShare {
            return registry.visit_above(0, |other, operators| {
                if other.id == task.id { Continue(()) } else { visit(operators) }
            });
        }
        // A task that can spill itself asks only those that are further above their share.
        let bar =
            if can_spill_itself { pool.above_share(&task, short.want.claim.bytes) } else { 0 };
        let least_share = pool.rules.terms(&pool.load, &Claim::new(0)).share;
        registry.visit_above(least_share, |other, operators| match pool.above_share(other, 0) {
            _ if other.id == task.id => Continue(()),
            above if above > bar => visit(operators),
            // Those that follow hold still less for their weight.
            1.. if other.guarantee == 0 => Break(()),
            _ => Continue(()),
        })
    }

    /// Whether spilling the operator again would only make it write one small run after another.
    fn is_too_soon(
        &self,
        operator: &SpillLock<T>,
        now: &Candidate,
        short: &Shortfall<'_, T>,
    ) -> bool {
        let Shortfall { need, scope, round, .. } = *short;
        let asked = self.asked.get(&operator.id).filter(|asked| asked.round == round);
        let is_again = now.has_refilled && asked.is_some_and(|it| now.spills > it.spills_in_round);
        let is_worth_it = match round {
            Round::Last => now.bytes >= need.shortfall(),
            // A request with no patience at all has no rounds.
            Round::AfterRings(u32::MAX) => true,
            Round::AfterRings(_) => {
                need.excess > 0 || now.bytes >= need.shortfall().min(need.terms.floor)
            }
        };
        // Two operators that wait for their floors would only pass the same few bytes to and fro.
        let is_brief = !(short.own.is_some() && need.is_below_floor());
        (is_again && !is_worth_it) || (scope == Scope::Anybody && operator.is_backing_off(is_brief))
    }

    /// How much more the task's operators hold than it is over its cap, at least, if any more.
    fn margin_over_cap(
        &self,
        registry: &Registry<T>,
        short: &Shortfall<'_, T>,
        own_bytes: u64,
    ) -> Option<u64> {
        let mut sum = own_bytes;
        _ = registry.visit_task(short.task.id, |operators| {
            let others = operators.best_for(u64::MAX).filter(|operator| !short.is_own(operator));
            for other in others.filter_map(|operator| self.candidate(operator)) {
                sum += if short.blocks(other.status) { 0 } else { other.bytes };
                // With room to spare, so that a spill that frees nothing rarely needs a new sum.
                if sum / 2 >= short.need.excess {
                    return Break(());
                }
            }
            Continue(())
        });
        sum.checked_sub(short.need.excess)
    }

    /// Leaves out an operator that has freed nothing for this request, and has not changed since.
    fn candidate(&self, operator: &SpillLock<T>) -> Option<Candidate> {
        let asked = self.asked.get(&operator.id);
        let is_tried =
            |it: &Candidate| asked.is_some_and(|asked| it.spills > asked.spills_at_first);
        operator.candidate().filter(|candidate| !(candidate.is_spent && is_tried(candidate)))
    }

    fn ask(&mut self, operator: &Arc<SpillLock<T>>, short: &Shortfall<'_, T>, bytes: u64) -> bool {
        let (spills, round) = (operator.candidate().map_or(0, |it| it.spills), short.round);
        let first = || Asked {
            operator: operator.clone(),
            spills_at_first: spills,
            spills_in_round: spills,
            round,
        };
        let asked = self.asked.entry(operator.id).or_insert_with(first);
        if std::mem::replace(&mut asked.round, round) != round {
            asked.spills_in_round = spills;
        }
        operator.ask(Some(short.asker), bytes)
    }
}

impl<T> Shortfall<'_, T> {
    /// Whether busy operators still have time to answer.
    fn is_patient(&self) -> bool {
        self.round == Round::AfterRings(0)
    }

    fn is_own(&self, operator: &Arc<SpillLock<T>>) -> bool {
        self.own.is_some_and(|own| Arc::ptr_eq(own, operator))
    }

    /// Whether the request's own thread has the operator's guard.
    fn blocks(&self, status: Status) -> bool {
        self.thread.is_some() && status == Status::Locked(self.thread)
    }
}

impl<T: Ranked> Registry<T> {
    /// Asks the largest tasks to spill `debt`. Returns an operator that the caller can spill now.
    pub(crate) fn ask_for_debt(&self, debt: u64) -> Option<Arc<SpillLock<T>>> {
        let mut candidates = Candidates::new(debt, true);
        _ = self.visit_above(0, |_, operators| {
            let mut operators = operators.best_for(debt);
            operators.try_for_each(|it| {
                let candidate = it.candidate().filter(|candidate| !candidate.is_spent);
                candidate.map_or(Continue(()), |candidate| candidates.add(it, candidate))
            })
        });
        candidates.into_victims().find(|victim| !victim.ask(None, debt))
    }
}
