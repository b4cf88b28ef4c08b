//! Finding and pinning blocks in memory.
//!
//! A hit carries a bare pin, and makes its handle last. A handle has a destructor, so across a call
//! it would be kept on the stack, and copying it from there costs as much as the rest of the hit.

#![expect(unsafe_code, reason = "a hit keeps its pin in registers")]

use std::borrow::Borrow;
use std::hash::Hash;

use super::{Handle, Store};
use crate::BlockId;
use crate::table::{Guess, KeyHash, Pin, Reader};

impl<K, V> Store<K, V> {
    /// Pins `key`'s block, and records the hit or the miss.
    #[inline]
    pub(crate) fn get<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.look_up(key, true)
    }

    /// Pins `key`'s block, and records nothing.
    pub(crate) fn peek<Q>(&self, key: &Q) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.look_up(key, false)
    }

    /// Whether a block has not expired. If it has not and this `is_use`, its idle time starts again.
    pub(crate) fn is_valid(&self, block: &Handle<K, V>, is_use: bool) -> bool {
        let pin = Handle::pin(block);
        !pin.header().expires() || self.check_lifetime(pin.id(), is_use)
    }

    /// The common case returns by itself, and passes its pin to no other function. Either would
    /// make the compiler keep the pin in memory.
    #[inline(always)]
    fn look_up<Q>(&self, key: &Q, is_use: bool) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (reader, hash): (&Reader, _) = (self.table.reader(), self.table.hash(key));
        match self.table.guess(reader, hash, is_use) {
            Guess::Absent => return self.miss(reader, is_use),
            Guess::Unsure => {}
            Guess::Pinned(pin, expires) => {
                let id = pin.id();
                let is_wanted =
                    |own: &K| own.borrow() == key && (!expires || self.check_lifetime(id, is_use));
                if let Some(pin) = self.keep_if(pin, is_wanted) {
                    return Some(self.hit(reader, pin, is_use));
                }
            }
        }
        self.search(reader, (hash, key), is_use)
    }

    #[cold]
    fn search<Q>(
        &self,
        reader: &Reader,
        (hash, key): (KeyHash, &Q),
        is_use: bool,
    ) -> Option<Handle<K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let candidates = self.table.candidates(reader, hash);
        if candidates.ids.is_empty() && candidates.is_complete {
            return self.miss(reader, is_use);
        }
        let try_pin = |id| self.table.try_pin(reader, (id, hash), is_use);
        let found = candidates
            .ids
            .iter()
            .find_map(|&id| self.keep_if(try_pin(id)?, |own| own.borrow() == key));
        let found = found.or_else(|| {
            // A freeze may be undone, or a new value may follow, so this is not yet a miss.
            let state = self.state.lock();
            let id = self.table.find(&state.ids, hash, key)?;
            Some(try_pin(id).expect("nothing is frozen outside the lock"))
        });
        match found.map(|pin| self.handle(pin)).filter(|block| self.is_valid(block, is_use)) {
            Some(block) => Some(self.hit(reader, Handle::into_pin(block), is_use)),
            None => self.miss(reader, is_use),
        }
    }

    #[inline(always)]
    fn hit(&self, reader: &Reader, pin: Pin<K, V>, is_use: bool) -> Handle<K, V> {
        if is_use && reader.log.log_hit(pin.id()) {
            self.offer_hits(pin.header());
        }
        self.handle(pin)
    }

    #[inline(always)]
    fn miss(&self, reader: &Reader, is_use: bool) -> Option<Handle<K, V>> {
        if is_use {
            reader.log.count_miss();
        }
        None
    }

    /// Unpins the block unless `test` accepts its key.
    #[inline(always)]
    fn keep_if(&self, pin: Pin<K, V>, test: impl FnOnce(&K) -> bool) -> Option<Pin<K, V>> {
        // A handle, in case the test panics.
        let block = self.handle(pin);
        test(Handle::key(&block)).then(|| Handle::into_pin(block))
    }

    /// The block is pinned, and expires.
    #[cold]
    fn check_lifetime(&self, block: BlockId, is_use: bool) -> bool {
        let now = self.clock().now();
        self.table.with_lifetime(block, |lifetime| lifetime.check(now, is_use))
    }

    #[inline(always)]
    fn handle(&self, pin: Pin<K, V>) -> Handle<K, V> {
        // SAFETY: this is private to the module, all of whose pins are from `self.table`.
        unsafe { Handle::new(self, pin) }
    }
}
