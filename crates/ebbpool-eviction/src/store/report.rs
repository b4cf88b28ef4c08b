//! Bringing the hits in each thread's log to the evictor.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{State, Store};
use crate::table::{Header, Reader};

/// A log that has been found empty this many times in a row is no longer read.
const IDLE_READS: u8 = 32;

/// A thread that has hit lately. Only such threads' logs are read before an eviction, so its cost
/// does not grow with the number that ever have.
pub(super) struct ActiveReader {
    reader: Arc<Reader>,
    empty_reads: u8,
}

impl<K, V> Store<K, V> {
    /// Shares a sample of the blocks that are hit, and tells the evictor of a thread's hits unless
    /// that would mean waiting.
    #[cold]
    pub(super) fn offer_hits(&self, last: &Header) {
        let reader = self.table.reader();
        let log = &reader.log;
        log.completed_batch().inspect(|&batch| self.table.hazards.sample(batch, last));
        if self.defers_hits {
            log.is_listed.store(true, Relaxed);
        } else if let Some(mut state) = self.state.try_lock() {
            if !log.is_listed.load(Relaxed) {
                log.is_listed.store(true, Relaxed);
                state
                    .active_readers
                    .push(ActiveReader { reader: Arc::clone(reader), empty_reads: 0 });
            }
            state.order.now = self.account.tick();
            self.report(&mut state, reader);
        }
    }

    /// Tells the evictor of this thread's hits, which came before the change that it is making.
    #[inline]
    pub(super) fn report_own_hits(&self, state: &mut State<K, V>) {
        if !self.defers_hits {
            state.order.now = self.account.now();
            self.report(state, self.table.reader());
        }
    }

    #[inline(always)]
    pub(super) fn report_all_hits(&self, state: &mut State<K, V>) {
        state.order.now = self.account.now();
        if !state.active_readers.is_empty() {
            self.read_logs(state);
        }
    }

    fn read_logs(&self, State { active_readers, order, ids, .. }: &mut State<K, V>) {
        active_readers.retain_mut(|ActiveReader { reader, empty_reads }| {
            let had_hits =
                reader.log.drain(|blocks| order.touch_all(blocks, None, (&self.table, ids)));
            *empty_reads = if had_hits { 0 } else { *empty_reads + 1 };
            if *empty_reads == IDLE_READS {
                reader.log.is_listed.store(false, Relaxed);
            }
            *empty_reads < IDLE_READS
        });
    }

    /// Only for the thread's own `reader`: another's may be about to log a hit on a block that has left.
    #[inline]
    fn report(&self, state: &mut State<K, V>, reader: &Reader) {
        let (State { order, ids, .. }, log) = (state, &reader.log);
        let after = log.version.load(Relaxed);
        log.drain(|blocks| order.touch_all(blocks, Some(after), (&self.table, ids)));
        log.version.store(order.version(), Relaxed);
    }
}
