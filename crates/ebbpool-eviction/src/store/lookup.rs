//! Finding and pinning blocks in memory.
//!
//! A hit carries a bare pin, and makes its handle last. A handle has a destructor, so across a call
//! it would be kept on the stack, and copying it from there costs as much as the rest of the hit.

#![expect(unsafe_code, reason = "see above")]

use std::borrow::Borrow;
use std::hash::Hash;

use super::{Handle, Store};
use crate::table::{Guess, KeyHash, Pin, Reader};

impl<K, V> Store<K, V> {
    /// Pins `key`'s block, and records the hit or the miss.
    #[inline]
    pub(crate) fn get<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let reader: &Reader = self.table.reader();
        let Some(pin) = self.look_up(reader, key, true) else {
            reader.log.count_miss();
            return None;
        };
        if reader.log.log_hit(pin.id()) {
            self.offer_hits(pin.header());
        }
        Some(self.handle(pin))
    }

    /// Pins `key`'s block, and records nothing.
    pub(crate) fn peek<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        Some(self.handle(self.look_up(self.table.reader(), key, false)?))
    }

    /// Whether a block has not expired. If it has not and this `is_use`, its idle time starts again.
    pub(crate) fn is_valid(&self, block: &Handle<K, V>, is_use: bool) -> bool {
        let pin = Handle::pin(block);
        let now = pin.header().expires().then(|| self.clock().now());
        now.is_none_or(|now| {
            self.table.with_lifetime(pin, |it| it.check(now, is_use)) == Some(true)
        })
    }

    #[inline(always)]
    fn look_up<Q>(&self, reader: &Reader, key: &Q, is_hit: bool) -> Option<Pin<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.table.hash(key);
        match self.table.guess(reader, hash, is_hit) {
            Guess::Absent => return None,
            Guess::Unsure => {}
            Guess::Pinned(pin, expires) => match self.if_key(pin, key) {
                Some(pin) if expires => return self.if_valid(pin, is_hit),
                Some(pin) => return Some(pin),
                None => {}
            },
        }
        self.search(reader, (hash, key), is_hit)
    }

    #[cold]
    fn search<Q>(
        &self,
        reader: &Reader,
        (hash, key): (KeyHash, &Q),
        is_hit: bool,
    ) -> Option<Pin<K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let candidates = self.table.candidates(reader, hash);
        if candidates.ids.is_empty() && candidates.is_complete {
            return None;
        }
        let try_pin = |id| self.table.try_pin(reader, (id, hash), is_hit);
        let found = candidates.ids.iter().find_map(|&id| self.if_key(try_pin(id)?, key));
        let pin = found.or_else(|| {
            // A freeze may be undone, or a new value may follow, so this is not yet a miss.
            let state = self.state.lock();
            let id = self.table.find(&state.ids, hash, key)?;
            Some(try_pin(id).expect("nothing is frozen outside the lock"))
        })?;
        self.if_valid(pin, is_hit)
    }

    #[inline(always)]
    fn if_key<Q>(&self, pin: Pin<K, V>, key: &Q) -> Option<Pin<K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        // A handle, in case `Eq` panics.
        let block = self.handle(pin);
        (Handle::key(&block).borrow() == key).then(|| Handle::into_pin(block))
    }

    #[cold]
    fn if_valid(&self, pin: Pin<K, V>, is_use: bool) -> Option<Pin<K, V>> {
        let block = self.handle(pin);
        self.is_valid(&block, is_use).then(|| Handle::into_pin(block))
    }

    #[inline(always)]
    fn handle(&self, pin: Pin<K, V>) -> Handle<K, V> {
        // SAFETY: this is private to the module, all of whose pins are from `self.table`.
        unsafe { Handle::new(self, pin) }
    }
}
