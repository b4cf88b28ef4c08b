//! Finding and pinning blocks in memory.

use std::borrow::Borrow;
use std::hash::Hash;

use ebbpool_sync::CachePadded;

use super::{Handle, State, Store};
use crate::BlockId;
use crate::hits::HitLog;
use crate::table::{KeyHash, Probe, RecordId, Unsettled};

impl<K, V> Store<K, V> {
    /// Pins `key`'s block, and records the hit or the miss.
    #[inline]
    pub(crate) fn get<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let log = self.logs.get().unwrap_or_else(|| self.first_log());
        let Some(block) = self.look_up(key, Some(log.record)) else {
            log.count_miss();
            return None;
        };
        if let Some(batch) = log.log_hit(Handle::id(&block)) {
            self.end_batch(log, batch, Handle::id(&block));
        }
        Some(block)
    }

    /// Pins `key`'s block, and records nothing.
    pub(crate) fn peek<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.look_up(key, None)
    }

    #[inline(always)]
    fn look_up<Q>(&self, key: &Q, reader: Option<RecordId>) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.table.hash(key);
        Some(match self.table.probe(hash) {
            Probe::Likely(id) if let Some(block) = self.pin_if_key(id, hash, key, reader) => block,
            Probe::Absent => return None,
            _ => self.search(hash, key, reader)?,
        })
    }

    /// Pins the block `id` if it is `key`'s.
    #[inline(always)]
    fn pin_if_key<Q>(
        &self,
        id: BlockId,
        hash: KeyHash,
        key: &Q,
        reader: Option<RecordId>,
    ) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.try_pin(id, hash, reader).filter(|block| Handle::key(block).borrow() == key)
    }

    #[cold]
    fn search<Q>(&self, hash: KeyHash, key: &Q, reader: Option<RecordId>) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.table.search(hash, |id| self.pin_if_key(id, hash, key, reader)).unwrap_or_else(
            |Unsettled| {
                // A freeze may be undone, or a new value may follow, so this is not yet a miss.
                let state = self.state.lock();
                let id = self.table.find(&state.ids, hash, key)?;
                Some(self.try_pin(id, hash, reader).expect("nothing is frozen outside the lock"))
            },
        )
    }

    #[cold]
    fn first_log(&self) -> &CachePadded<HitLog> {
        self.logs.set(HitLog::new(self.table.hazards.register()).into())
    }

    /// Shares a sample of the blocks that are hit, and tells the evictor of a thread's hits unless
    /// that would mean waiting.
    #[cold]
    fn end_batch(&self, log: &HitLog, batch: u64, last: BlockId) {
        if self.table.hazards.is_worth_sharing(batch) {
            self.table.header(last).share();
        }
        if !self.defers_hits
            && let Some(mut state) = self.state.try_lock()
        {
            self.report(&mut state, log);
        }
    }

    /// Tells the evictor of this thread's hits, which came before the change that it is making.
    pub(super) fn report_own_hits(&self, state: &mut State<K, V>) {
        if !self.defers_hits {
            self.logs.get().inspect(|log| self.report(state, log));
        }
    }

    pub(super) fn report_all_hits(&self, state: &mut State<K, V>) {
        if !self.defers_hits {
            // Left to end by itself, the iterator would look for threads that there never were.
            let logs = self.logs.iter().take(self.table.hazards.readers());
            logs.for_each(|log| self.report(state, log));
        }
    }

    fn report(&self, state: &mut State<K, V>, log: &HitLog) {
        log.drain(|block| state.order.touch(block, &self.table));
    }
}
