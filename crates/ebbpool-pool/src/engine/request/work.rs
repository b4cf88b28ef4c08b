//! What a request does with no lock held: evicting, spilling and sleeping.

use std::time::{Duration, Instant};

use ebbpool_sync::Caller;

use super::{Place, Request, Searched, Seen};
use crate::engine::storage::Reclaimed;
use crate::error::ErrorKind;
use crate::hook::Hook;
use crate::spill::{Found, Round, Scope, Shortfall};
use crate::storage::Eviction;

impl<'a> Request<'a> {
    pub(super) async fn sleep(&mut self) {
        if self.since.is_none() {
            self.since = Some(Instant::now());
            self.engine().note_sleep(self.task, self.want.claim.bytes);
        }
        let place = self.place.as_ref().expect("a request takes a place before it sleeps");
        self.caller.wait(&place.signal).await;
        self.forget_findings();
    }

    /// After a sleep, anything may have changed.
    pub(super) fn forget_findings(&mut self) {
        (self.want.evictable, self.want.claim.last_resort) = (u64::MAX, false);
        (self.searched, self.ending) = (None, None);
        self.search.doubt(u64::MAX);
    }

    pub(super) async fn evict(&mut self, bytes: u64, protected: u64) {
        let (engine, may_write) = (self.engine(), self.want.call.may_wait());
        let mut reclaimed = Reclaimed::new(engine.share(), Eviction::sparing(protected, bytes));
        let evict = move || reclaimed.evict(bytes, may_write, None).map(|()| reclaimed);
        match self.work(self.hook_for_eviction(), evict).await {
            Some(Ok(reclaimed)) => self.in_hand += reclaimed.into_execution(),
            Some(Err(evictable)) => self.want.evictable = evictable,
            None => {}
        }
    }

    pub(super) async fn spill(
        &mut self,
        scope: Scope,
        Seen { need, task, pool }: Seen<'_>,
    ) -> Result<(), ErrorKind> {
        let (engine, own) = (self.engine(), self.operator.as_ref());
        if own.is_some_and(|own| own.has_failed()) {
            // The owner could not use the bytes. It replaces this error with the spill's own.
            return Err(ErrorKind::SpillFailed);
        }
        let Place { ticket, ref signal, .. } = *self.place.as_ref().expect("it has taken a place");
        let (want, asker, thread) = (&self.want, (ticket, signal), self.caller.thread());
        let round = if self.ending.is_some() { Round::Last } else { Round::AfterRings(self.rings) };
        let has_slept = self.since.is_some();
        let shortfall =
            Shortfall { want, need, task, pool, scope, round, has_slept, asker, thread, own };
        match self.search.find(&engine.operators, &shortfall) {
            Found::Victim(victim) => {
                let (engine, size) = (engine.share(), victim.consumer.lease.size());
                let spill = move || engine.spill(&victim, Some(ticket));
                if self.work(self.hook(), spill).await == Some(0) {
                    self.search.doubt(size);
                }
                // Whether there still is a deadlock is for the queue to say.
                self.ending.take_if(|kind| *kind == ErrorKind::Deadlock);
            }
            // A short grant is the cue to spill.
            Found::OwnTurn if self.want.call.is_partial() => self.want.has_floor = false,
            Found::OwnTurn => return Err(ErrorKind::SpillRequested),
            // Another request's spill may have done the job since we looked.
            Found::Hopeless if self.task.counter.figures().held < task.held => {}
            Found::Hopeless => return Err(self.bound_met(&Seen { need, task, pool })),
            Found::Nobody { expects_spill, is_spent } => {
                self.want.claim.spillable &= !is_spent;
                self.searched = Some(Searched { scope, excess: need.excess, expects_spill });
            }
        }
        Ok(())
    }

    /// Does something that may block. `None` means that the request was served, or lost its place,
    /// while the work waited for the hook.
    async fn work<T: Send + 'static>(
        &mut self,
        hook: Option<&Hook>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let (Some(hook), Some(Place { ticket, signal, .. })) = (hook, &self.place) else {
            return Some(work());
        };
        // An `acquire` that has been served its floor still evicts for the rest.
        let is_needed = || {
            let mut locked = self.task.engine.lock();
            let is_queued = locked.queue().member(*ticket).is_some();
            locked.queue().is_unserved(*ticket) || (is_queued && self.want.call.is_partial())
        };
        let deadline = if self.ending.is_some() { Duration::ZERO } else { self.deadline };
        let result = Box::pin(hook.run(work, (signal, deadline), is_needed)).await;
        // The wait for the hook may have taken a notification from an operator.
        self.searched = None;
        result
    }

    fn hook(&self) -> Option<&'a Hook> {
        self.engine().config.hook.as_ref().filter(|_| self.caller == Caller::Async)
    }

    pub(super) fn hook_for_eviction(&self) -> Option<&'a Hook> {
        self.hook().filter(|_| self.want.call.may_wait() && self.engine().eviction_may_block())
    }
}
