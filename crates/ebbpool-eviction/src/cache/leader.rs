//! Taking turns at bringing a key into memory.

use std::sync::Arc;

use ebbpool_pool::{Account, Purpose};
use ebbpool_sync::{Alarm, Caller};

use crate::flight::{Entry, Ticket, Waiter};
use crate::order::Backing;
use crate::room::Room;
use crate::store::Arrival;
use crate::tier::DiskCopy;
use crate::{Cache, CacheError, Handle, InsertError, Key, StorageLevel};

pub(super) enum Turn<K, V> {
    /// The block is in memory, or another caller has just loaded it.
    Done(Handle<K, V>),
    Lead(Leader<K, V>),
}

/// The caller that is loading a key. Dropping it lets a waiter take over.
pub(super) struct Leader<K, V> {
    cache: Cache<K, V>,
    pub(super) key: K,
    pub(super) arrival: Arrival,
    /// The key's value on disk.
    copy: Option<Arc<DiskCopy<K, V>>>,
    room: Room<Arc<Account>>,
    ticket: Option<Ticket>,
}

impl<K: Key, V: Send + Sync + 'static> Cache<K, V> {
    /// Waits until `key` is in memory or it is this caller's turn to load it.
    pub(super) async fn turn(&self, key: K, caller: Caller) -> Result<Turn<K, V>, CacheError> {
        let store = &*self.store;
        let arrival = store.arrival(&key, 0, self.level)?;
        let thread = caller.thread();
        let mut awaited = None;
        loop {
            let waiter = {
                let mut state = store.state.lock();
                let traces = store.trace(&mut state, arrival.hash, &key);
                if let Some(block) = traces.block {
                    return Ok(Turn::Done(Handle::new(store, store.table.pin(&state.ids, block))));
                }
                let entry = match state.flights.find(arrival.hash, &key) {
                    Some(flight) => flight.enter(thread, &mut awaited),
                    None => Entry::Load(state.flights.start(arrival.hash, key.clone(), thread)),
                };
                drop(state);
                match entry {
                    Entry::Wait(waiter) => waiter,
                    Entry::Load(ticket) => {
                        return Ok(Turn::Lead(Leader {
                            cache: self.clone(),
                            key,
                            arrival,
                            copy: traces.copy,
                            room: Room::new(Arc::clone(&store.account), Purpose::Load),
                            ticket: Some(ticket),
                        }));
                    }
                }
            };
            if let Some(block) = self.wait(waiter, caller).await {
                return Ok(Turn::Done(block));
            }
        }
    }

    async fn wait(&self, waiter: Arc<Waiter<K, V>>, caller: Caller) -> Option<Handle<K, V>> {
        let signal = Arc::clone(&waiter.signal);
        let _deadline = Alarm::set(self.store.pool.deadline(), move || signal.notify());
        caller.wait(&waiter.signal).await;
        waiter.block.lock().take()
    }
}

impl<K: Key, V: Send + Sync + 'static> Leader<K, V> {
    /// Runs a step that may evict to disk or read from it, where it cannot stall an executor.
    pub(super) async fn step<R: Send + 'static>(
        mut self,
        caller: Caller,
        step: impl FnOnce(&mut Self) -> R + Send + 'static,
    ) -> (Self, R) {
        let pool = (caller == Caller::Async).then(|| self.cache.store.pool.clone());
        let job = move || {
            let result = step(&mut self);
            (self, result)
        };
        match pool {
            Some(pool) => pool.run_blocking(job).await,
            None => job(),
        }
    }

    pub(super) fn has_copy(&self) -> bool {
        self.copy.is_some()
    }

    /// Whether making room for `weight` bytes may block. It takes them now if they are free.
    pub(super) fn may_block_for(&mut self, weight: u64) -> bool {
        self.cache.store.account.eviction_may_block() && !self.room.grow_to_if_free(weight)
    }

    pub(super) fn reserve(&mut self, weight: u64) -> Result<(), CacheError> {
        Ok(self.room.grow_to(weight, &self.cache.store.sparing(self.arrival.dataset, None))?)
    }

    /// Brings the key back from disk, if it is there. A copy that cannot be read is removed.
    pub(super) fn read_back(&mut self) -> Result<Option<Handle<K, V>>, CacheError> {
        let Some(copy) = self.copy.take() else { return Ok(None) };
        let weight = copy.weight();
        self.reserve(weight)?;
        let store = &*self.cache.store;
        let value = store.tier()?.read_whole(&copy).inspect_err(|_| store.discard(&copy))?;
        let arrival = Arrival { weight, level: copy.level, ..self.arrival };
        Ok(Some(self.land(value, &arrival, Some(&copy), None)))
    }

    /// Stores the loader's value.
    pub(super) fn finish(&mut self, value: V, weight: u64) -> Result<Handle<K, V>, InsertError<V>> {
        if let Err(error) = self.reserve(weight) {
            return Err(InsertError::new(value, error));
        }
        let arrival = Arrival { weight, ..self.arrival };
        // If the write fails, the callers still get their value, and the next one loads again.
        let write = || {
            let part = self.cache.store.tier().ok()?.write(&value, weight).ok()?;
            Some(DiskCopy::whole(self.key.clone(), arrival.hash, arrival.level, part))
        };
        let copy = (arrival.level == StorageLevel::DiskOnly).then(write).flatten();
        Ok(self.land(value, &arrival, None, copy))
    }

    /// Ends the flight with a value that has room. The value is cached only if nobody has written
    /// or removed the key since the flight began.
    fn land(
        &mut self,
        value: V,
        arrival: &Arrival,
        source: Option<&Arc<DiskCopy<K, V>>>,
        mut copy: Option<DiskCopy<K, V>>,
    ) -> Handle<K, V> {
        let store = &*self.cache.store;
        let block = (self.key.clone(), value);
        self.room.shrink_to(arrival.weight);
        self.room.spend(arrival.weight);

        let mut state = store.state.lock();
        let flight = self.ticket.take().and_then(|ticket| state.flights.end(ticket));
        copy.take_if(|_| flight.is_some()).into_iter().for_each(|copy| state.shelf.add(copy));
        let pin = if flight.is_some() && arrival.level != StorageLevel::DiskOnly {
            // Another reader may have found the source damaged, and discarded it.
            let written = source.is_some_and(|source| state.shelf.has(source));
            let backing = if written { Backing::Written } else { arrival.backing() };
            let id = store.link(&mut state, block, arrival, backing, None);
            store.table.pin(&state.ids, id)
        } else {
            store.table.adopt(&mut state.ids, block, arrival.weight)
        };
        drop(state);

        let handle = Handle::new(store, pin);
        // No eviction has seen this block, so none would be woken when it is unpinned.
        store.account.notify_evictable();
        flight.into_iter().for_each(|flight| flight.deliver(&handle));
        handle
    }
}

impl<K, V> Drop for Leader<K, V> {
    fn drop(&mut self) {
        // First, so that the waiter who takes over finds the room free.
        self.room.shrink_to(0);
        if let Some(ticket) = self.ticket {
            let abandoned = self.cache.store.state.lock().flights.end(ticket);
            drop(abandoned);
        }
    }
}
