//! The pool's one lock. It is held for bookkeeping only: never across an eviction, a spill, a sleep
//! or a wake-up.
//!
//! No wake-up is lost. A request raises the `Waiters` alert, reads the figures and records that it
//! sleeps, all in one hold of the lock. Every later change either happens under the lock or ends in
//! an update of `free`, which returns the alert and sends its author here.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ebbpool_policy::Load;
use ebbpool_sync::{Alarm, CachePadded, Mutex, MutexGuard, Signal};
use smallvec::SmallVec;

use super::budget::Budget;
use super::{Engine, Operator, TaskState};
use crate::consumer::Consumer;
use crate::error::Error;
use crate::lease::{LeaseCell, LeaseMark, LeaseOwner, Leases, Pattern, Revocation, Window};
use crate::ledger::{Alert, MAX_BUDGET, Side, Take};
use crate::need::{Call, TaskFigures, Want};
use crate::spill::Silence;
use crate::task_counter::{Flag, Grant};
use crate::wait_queue::{Awaited, Member, Ticket, WaitQueue};

/// For a caller that holds the lock, and that no limit of the policy binds.
const FREELY: Take = Take { locked: true, leaving: 0 };

/// How long the scan of a long queue may be put off, for each waiter. It is about ten times what
/// the scan takes.
const SCAN_DELAY: Duration = Duration::from_micros(4);

/// An operator's [silence](Silence) is long once a request's alarm has rung this often.
const LONG_SILENCE_RINGS: u32 = 2;
/// It is very long after this part of the request's deadline, or after this long if that is less.
const VERY_LONG_SILENCE: (u32, Duration) = (8, Duration::from_secs(3));

/// How long evictions spare a lease. Its owner may have stopped working since it opened.
const SPARED_FOR: Duration = Duration::from_millis(100);

pub(super) struct Lock(CachePadded<Mutex<State>>);

struct State {
    queue: WaitQueue<Queued>,
    leases: Leases<LeaseRecord>,
    /// When evictions were first seen to spare leases, since there last were none.
    spared_since: Option<Instant>,
    /// Set while the queue has a scan to catch up on.
    scan: Option<Alarm>,
    budget: Budget,
}

/// What the engine keeps for a request in the queue.
pub(super) struct Queued {
    task: Arc<TaskState>,
    signal: Arc<Signal>,
    call: Call,
    pub(super) awaited: Vec<Arc<Operator>>,
    /// How often its alarm has rung. It rings when its patience ends, and each time that its wait
    /// has doubled since.
    pub(super) rings: u32,
    silence: Silence,
    /// How long it will have waited when the alarm next rings.
    next_ring: Duration,
    deadline: Duration,
    _alarm: Alarm,
}

/// Weak, so that a reservation can end its lease, and its task, without the lock.
struct LeaseRecord(Weak<TaskState>, Arc<Consumer>);

/// The lock, held. Dropping it restores the two invariants that lock-free callers rely on: every
/// open lease is within its cap, and every waiter with something to do has been woken.
pub(super) struct Locked<'a> {
    engine: &'a Engine,
    state: MutexGuard<'a, State>,
    /// Declared after `state`, so that it is dropped after the lock is released.
    afterwards: Afterwards,
}

#[derive(Default)]
struct Afterwards {
    /// Ending a task may take the lock, and one of these may be the last handle.
    tasks: SmallVec<[Arc<TaskState>; 1]>,
    to_wake: SmallVec<[Arc<Signal>; 1]>,
}

impl Lock {
    pub(super) fn new(budget: u64) -> Self {
        let (queue, leases, budget) = (WaitQueue::new(), Leases::new(), Budget::new(budget));
        Self(Mutex::new(State { queue, leases, spared_since: None, scan: None, budget }).into())
    }
}

impl Engine {
    pub(super) fn lock(&self) -> Locked<'_> {
        Locked { engine: self, state: self.lock.0.lock(), afterwards: Afterwards::default() }
    }

    pub(super) fn try_lock(&self) -> Option<Locked<'_>> {
        Some(Locked {
            engine: self,
            state: self.lock.0.try_lock()?,
            afterwards: Afterwards::default(),
        })
    }

    /// Restores the lock's invariants after a lock-free change that may have broken one.
    #[cold]
    pub(super) fn review(&self) {
        drop(self.lock());
    }

    /// Runs `ring` under the lock, on the timer's thread.
    fn alarm(&self, delay: Duration, ring: impl FnOnce(&mut Locked<'_>) + Send + 'static) -> Alarm {
        let engine = self.this.clone();
        Alarm::set(delay, move || drop(engine.upgrade().inspect(|engine| ring(&mut engine.lock()))))
    }
}

impl Locked<'_> {
    pub(super) fn queue(&mut self) -> &mut WaitQueue<Queued> {
        &mut self.state.queue
    }

    pub(super) fn budget(&mut self) -> &mut Budget {
        &mut self.state.budget
    }

    /// Gives a request a place. The caller has revoked the leases, and must read the figures again.
    pub(super) fn enqueue(
        &mut self,
        task: &Arc<TaskState>,
        want: Want,
        signal: Arc<Signal>,
        deadline: Duration,
    ) -> Ticket {
        let engine = self.engine;
        engine.ledger.raise(Alert::Waiters);
        if want.call != Call::Admit && task.waiters.fetch_add(1, Relaxed) == 0 {
            _ = task.counter.grant(&engine.ledger, Grant::Flag(Flag::Waiting), FREELY, &mut 0);
        }
        let (rings, silence, next_ring) = match engine.config.patience {
            Duration::ZERO => (u32::MAX, Silence::VeryLong, deadline),
            patience => (0, Silence::Brief, patience.min(deadline)),
        };
        self.queue().enqueue(want, |ticket| Queued {
            task: task.clone(),
            signal,
            call: want.call,
            awaited: Vec::new(),
            rings,
            silence,
            next_ring,
            deadline,
            _alarm: engine.alarm(next_ring, move |locked| locked.ring(ticket)),
        })
    }

    /// Gives up a place, if it is still held. Returns the signal that wakes its request.
    pub(super) fn dequeue(&mut self, ticket: Ticket) -> Option<Arc<Signal>> {
        let Queued { task, signal, call, .. } = self.queue().remove(ticket)?;
        if call != Call::Admit && task.waiters.fetch_sub(1, Relaxed) == 1 {
            _ = task.counter.clear(&self.engine.ledger, Flag::Waiting);
        }
        self.afterwards.tasks.push(task);
        Some(signal)
    }

    /// Ends a wait from outside. The request finds that it has lost its place.
    pub(super) fn end_wait(&mut self, ticket: Ticket) {
        let signal = self.dequeue(ticket);
        self.afterwards.to_wake.extend(signal);
    }

    fn ring(&mut self, ticket: Ticket) {
        let engine = self.engine;
        let Some(queued) = self.queue().member(ticket) else { return };
        let waited = queued.next_ring;
        if waited >= queued.deadline {
            return self.end_wait(ticket);
        }
        queued.rings += 1;
        if waited >= (queued.deadline / VERY_LONG_SILENCE.0).min(VERY_LONG_SILENCE.1) {
            queued.silence = Silence::VeryLong;
        } else if queued.rings >= LONG_SILENCE_RINGS {
            queued.silence = Silence::Long;
        }
        queued.next_ring = waited.saturating_mul(2).min(queued.deadline);
        queued._alarm = engine.alarm(queued.next_ring - waited, move |locked| locked.ring(ticket));
        // More may be spilled for it now, or an admission may take protected storage.
        if !engine.operators.is_empty() || (queued.call, queued.rings) == (Call::Admit, 1) {
            self.queue().nudge(ticket);
        }
        self.queue().note_long_wait(ticket);
    }

    /// Charges `bytes` to `task` whether or not they are free.
    pub(super) fn overdraw(&mut self, task: &TaskState, bytes: u64) -> Result<(), Error> {
        // Credit left in a lease could be spent while the pool is in debt.
        self.revoke_leases();
        let ledger = &self.engine.ledger;
        let execution = ledger.load().0.execution.saturating_add(bytes);
        let mut in_hand = if execution <= MAX_BUDGET { bytes } else { 0 };
        ledger.overdraw(in_hand);
        let grant = Grant::Bytes { bytes, cap: if in_hand > 0 { u64::MAX } else { 0 } };
        let change = task.counter.grant(ledger, grant, FREELY, &mut in_hand);
        self.free(in_hand);
        let change = change.ok_or_else(|| {
            Error::invalid(format!(
                "task {:?} cannot record {bytes} B more: no pool holds 1 EiB; check the count",
                task.name()
            ))
        })?;
        self.queue().note_grant(None, task.counter.id(), change.moved);
        self.engine.note_peaks(task, change.held, execution);
        Ok(())
    }

    /// Frees bytes that belong to no task.
    pub(super) fn free(&mut self, bytes: u64) {
        if bytes > 0 {
            self.engine.ledger.give(Side::Execution, bytes);
        }
    }

    /// Opens a lease that suits `pattern`, if there is room.
    pub(super) fn open_lease(
        &mut self,
        task: &Arc<TaskState>,
        (owner, consumer): (&mut LeaseOwner, &Arc<Consumer>),
        pattern: Pattern,
    ) -> Option<()> {
        let Engine { ledger, rules, lease_mark, lease_threads, .. } = self.engine;
        if !self.state.queue.is_empty() || task.is_cancelled() {
            return None;
        }
        let view = task.counter.view(ledger);
        let pool = self.engine.figures_of(view.load, view.free);
        let cap = pool.terms(&view.task, &view.task.claim(pattern.bytes())).cap;
        let free = view.free.bytes().try_into().ok()?;
        let window = Window::new(owner.size(), pattern, free, cap.checked_sub(view.task.held)?)?;
        let bytes = window.high - owner.size();
        let with_lease = Load { execution: view.load.execution + bytes, ..view.load };
        if !LeaseMark::allows(rules, &with_lease, view.task.per_weight(view.task.held + bytes)) {
            return None;
        }

        lease_threads.add(owner.worker());
        // First the alert, so that whoever lowers the cap after the grant checks the leases. One who
        // lowers it before is seen by the check that ends this hold of the lock.
        ledger.raise(Alert::Leases);
        let mut in_hand = 0;
        let change = task.counter.grant(ledger, Grant::Bytes { bytes, cap }, FREELY, &mut in_hand);
        self.free(in_hand);
        lease_mark.raise(view.task.per_weight(change?.held));
        ledger.synchronize();
        let record = || LeaseRecord(Arc::downgrade(task), consumer.clone());
        self.state.leases.open((owner, &consumer.lease), window, record);
        Some(())
    }

    pub(super) fn has_leases(&self) -> bool {
        !self.state.leases.is_empty()
    }

    /// Closes every lease and frees its credit, so that the shared figures are exact. The cost
    /// depends on the number of leases, not of tasks.
    pub(super) fn revoke_leases(&mut self) {
        self.revoke(Revocation::All);
    }

    /// Revokes every lease if some have been spared for long.
    pub(super) fn revoke_stale_leases(&mut self) {
        let now = Instant::now();
        if self.has_leases() && now - *self.state.spared_since.get_or_insert(now) >= SPARED_FOR {
            self.revoke_leases();
        }
    }

    pub(super) fn revoke(&mut self, revocation: Revocation) {
        if !self.has_leases() {
            return;
        }
        for (LeaseRecord(task, consumer), granted) in self.state.leases.revoke(revocation) {
            // If the task has gone, the owner has ended the lease itself.
            let Some(task) = task.upgrade() else { continue };
            if let Some(size) = consumer.lease.close() {
                self.engine.note_lease_peaks(&task, &consumer, granted);
                _ = task.counter.release(&self.engine.ledger, granted - size);
            }
            self.afterwards.tasks.push(task);
        }
        self.engine.lease_threads.reset(self.state.leases.workers());
        if !self.has_leases() {
            self.state.spared_since = None;
            self.engine.lease_mark.reset();
            self.engine.ledger.lower(Alert::Leases);
        }
    }

    fn dispatch(&mut self) {
        let (engine, State { queue, scan, .. }) = (self.engine, &mut *self.state);
        if queue.is_empty() {
            engine.ledger.lower(Alert::Waiters);
            *scan = None;
        } else if queue.dispatch(&engine.figures()) {
            *scan = None;
        } else if scan.is_none() {
            let delay = SCAN_DELAY.saturating_mul(queue.len().try_into().unwrap_or(u32::MAX));
            *scan = Some(engine.alarm(delay, |locked| locked.queue().owe_scan()));
        }
        self.afterwards.to_wake.extend(queue.take_woken().map(|queued| queued.signal.clone()));
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if self.state.leases.is_empty() {
            self.engine.ledger.lower(Alert::Leases);
        } else if !self.engine.leases_hold() {
            self.revoke_leases();
        }
        self.dispatch();
    }
}

impl Drop for Afterwards {
    fn drop(&mut self) {
        // First, so that a request that is woken is the one to end its task.
        self.tasks.clear();
        self.to_wake.iter().for_each(|signal| signal.notify());
    }
}

impl Member for Queued {
    fn task(&self) -> TaskFigures {
        self.task.counter.figures()
    }

    fn is_impatient(&self) -> bool {
        self.rings > 0
    }

    fn awaited(&self, is_async: bool) -> Vec<Awaited> {
        self.awaited.iter().map(|operator| operator.as_awaited(self.silence, is_async)).collect()
    }
}

impl AsRef<LeaseCell> for LeaseRecord {
    fn as_ref(&self) -> &LeaseCell {
        &self.1.lease
    }
}
