//! Finding and pinning blocks in memory.

use std::borrow::Borrow;
use std::hash::Hash;

use super::{Handle, Store};
use crate::table::{Guess, KeyHash, Reader};

impl<K, V> Store<K, V> {
    /// Pins `key`'s block, and records the hit or the miss.
    #[inline]
    pub(crate) fn get<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let reader = self.table.reader();
        let Some(block) = self.look_up(reader, key, true) else {
            reader.log.count_miss();
            return None;
        };
        self.record_hit(reader, Handle::pin(&block));
        Some(block)
    }

    /// Pins `key`'s block, and records nothing.
    pub(crate) fn peek<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.look_up(self.table.reader(), key, false)
    }

    /// Whether a block has not expired. If it has not and this `is_use`, its idle time starts again.
    #[inline]
    pub(crate) fn is_valid(&self, block: &Handle<K, V>, is_use: bool) -> bool {
        !Handle::pin(block).header().expires() || self.check_lifetime(block, is_use)
    }

    #[inline(always)]
    fn look_up<Q>(&self, reader: &Reader, key: &Q, is_hit: bool) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.table.hash(key);
        let block = match self.guess(reader, hash, is_hit) {
            Guess::Pinned(block) if Handle::key(&block).borrow() == key => block,
            Guess::Absent => return None,
            other => {
                drop(other);
                self.search(reader, (hash, key), is_hit)?
            }
        };
        self.is_valid(&block, is_hit).then_some(block)
    }

    #[cold]
    fn search<Q>(
        &self,
        reader: &Reader,
        (hash, key): (KeyHash, &Q),
        is_hit: bool,
    ) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let candidates = self.table.candidates(reader, hash);
        if candidates.ids.is_empty() && candidates.is_complete {
            return None;
        }
        let mut blocks =
            candidates.ids.iter().filter_map(|&id| self.try_pin(reader, (id, hash), is_hit));
        blocks.find(|block| Handle::key(block).borrow() == key).or_else(|| {
            // A freeze may be undone, or a new value may follow, so this is not yet a miss.
            let state = self.state.lock();
            let id = self.table.find(&state.ids, hash, key)?;
            Some(
                self.try_pin(reader, (id, hash), is_hit)
                    .expect("nothing is frozen outside the lock"),
            )
        })
    }

    #[cold]
    fn check_lifetime(&self, block: &Handle<K, V>, is_use: bool) -> bool {
        let now = self.clock().now();
        self.table.with_lifetime(Handle::pin(block), |lifetime| lifetime.check(now, is_use))
            == Some(true)
    }
}
