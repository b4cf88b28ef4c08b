//! Choosing the one caller that brings a key into memory, and what it does.

use std::sync::Arc;

use ebbpool_pool::{Account, Purpose};
use ebbpool_sync::{Alarm, Caller};

use crate::charge::Charge;
use crate::order::Backing;
use crate::store::{
    Attempts, Copies, EarlierWrites, Entry, FlightId, Manner, Metadata, Outcome, Terms, Waiter,
    drop_copies,
};
use crate::tier::{DiskCopy, PinnedCopy};
use crate::{Cache, CacheError, Expiry, Handle, InsertError, Key, StorageLevel};

pub(super) enum Role<K, V> {
    /// The block is in memory, or another caller has just loaded it.
    Done(Handle<K, V>),
    Lead(Leader<K, V>),
}

/// The caller that is loading a key. Dropping it lets a waiter take over.
pub(super) struct Leader<K, V> {
    cache: Cache<K, V>,
    pub(super) key: K,
    pub(super) metadata: Metadata,
    /// The key's value on disk.
    copy: Option<Arc<DiskCopy<K, V>>>,
    /// The unrolls and reservations of the key that began before this load.
    earlier_writes: Option<EarlierWrites>,
    /// How many calls of `retain` had ended by then.
    past_retains: u64,
    charge: Charge<Arc<Account>>,
    flight_id: Option<FlightId>,
    /// Whether it has been refused room.
    is_refused: bool,
    /// Whether the block that it has stored should be written to disk at once.
    pub(super) writes_ahead: bool,
}

impl<K: Key, V: Send + Sync + 'static> Cache<K, V> {
    /// Waits until `key` is in memory or it is this caller's turn to load it.
    pub(super) async fn join_flight(
        &self,
        key: K,
        caller: Caller,
    ) -> Result<Role<K, V>, CacheError> {
        let store = &*self.store;
        store.check_level(self.terms.level)?;
        // The lifetime starts once there is a value.
        let metadata = store.metadata(&key, 0, Terms { expiry: Expiry::NEVER, ..self.terms });
        let thread = caller.thread();
        let mut attempts = Attempts::default();
        loop {
            let waiter = {
                let (mut state, location) = store.lock_key(metadata.hash, &key, Manner::Plain);
                if let Some(block) = location.block {
                    return Ok(Role::Done(store.pin(&state, block)));
                }
                let entry = match state.flights.find(metadata.hash, &key) {
                    Some(flight) => flight.enter(thread, &mut attempts),
                    None => Entry::Load(state.flights.start(metadata.hash, key.clone(), thread)),
                };
                let past_retains = state.past_retains;
                drop(state);
                match entry {
                    Entry::Wait(waiter) => waiter,
                    Entry::Load(flight_id) => {
                        return Ok(Role::Lead(Leader {
                            cache: self.clone(),
                            key,
                            metadata,
                            copy: location.copy,
                            earlier_writes: location.pending,
                            past_retains,
                            charge: Charge::new(Arc::clone(&store.account), Purpose::Load),
                            flight_id: Some(flight_id),
                            is_refused: false,
                            writes_ahead: false,
                        }));
                    }
                }
            };
            if let Some(block) = attempts.note(self.wait(waiter, caller).await) {
                return Ok(Role::Done(block));
            }
        }
    }

    async fn wait(&self, waiter: Arc<Waiter<K, V>>, caller: Caller) -> Option<Outcome<K, V>> {
        let signal = Arc::clone(&waiter.signal);
        let _deadline = Alarm::set(self.store.pool.deadline(), move || signal.notify());
        caller.wait(&waiter.signal).await;
        waiter.outcome.lock().take()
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
        self.cache.store.account.eviction_may_block() && !self.charge.grow_to_if_free(weight)
    }

    pub(super) fn reserve(&mut self, weight: u64) -> Result<(), CacheError> {
        let reserved =
            self.charge.grow_to(weight, &self.cache.store.excluding(self.metadata.dataset, None));
        self.is_refused = reserved.is_err();
        Ok(reserved?)
    }

    pub(super) fn pay_footprint(&self) {
        self.cache.store.pay_footprint(&self.key);
    }

    /// Brings the key back from disk, if it is there. A copy that cannot be read is removed.
    pub(super) fn read_back(&mut self) -> Result<Option<Handle<K, V>>, CacheError> {
        let Some(copy) = self.copy.take().and_then(PinnedCopy::new) else { return Ok(None) };
        self.reserve(copy.weight)?;
        let store = &*self.cache.store;
        store.note_disk_use();
        let value = match store.tier()?.read_whole(&copy) {
            Err(CacheError::Evicted) => return Ok(None),
            outcome => outcome.inspect_err(|_| store.discard(&copy))?,
        };
        if !store.use_copy(&copy) {
            // Or else the loader's value would share its key with this copy.
            store.discard(&copy);
            return Ok(None);
        }
        let lifetime = copy.lifetime().map(|lifetime| lifetime.get());
        let metadata =
            Metadata { weight: copy.weight, level: copy.level, lifetime, ..self.metadata };
        Ok(Some(self.publish(value, &metadata, Some(&copy), None)))
    }

    /// Gives a copy to the block that was just stored, which [`Self::writes_ahead`] asks for.
    pub(super) fn write_ahead(&self, block: &Handle<K, V>) {
        self.cache.store.write_ahead(block);
    }

    /// Stores the loader's value.
    pub(super) fn finish(&mut self, value: V, weight: u64) -> Result<Handle<K, V>, InsertError<V>> {
        if let Err(error) = self.reserve(weight) {
            return Err(InsertError::new(value, error));
        }
        let lifetime = self.cache.terms.expiry.start(self.cache.store.clock());
        let metadata = Metadata { weight, lifetime, ..self.metadata };
        // If the write fails, the callers still get their value, and the next one loads again.
        let write = || {
            let key = (self.key.clone(), metadata.hash);
            self.cache
                .store
                .tier()
                .ok()?
                .write(key, &value, (weight, metadata.level, lifetime))
                .ok()
        };
        let copy = (metadata.level == StorageLevel::DiskOnly).then(write).flatten();
        Ok(self.publish(value, &metadata, None, copy))
    }

    /// Ends the flight with a value that has room. The value is cached only if nobody has written
    /// or removed the key since the flight began.
    fn publish(
        &mut self,
        value: V,
        metadata: &Metadata,
        source: Option<&Arc<DiskCopy<K, V>>>,
        mut copy: Option<Arc<DiskCopy<K, V>>>,
    ) -> Handle<K, V> {
        let store = &*self.cache.store;
        let block = (self.key.clone(), value);
        let (mut funds, mut gone) =
            (copy.as_ref().map(|copy| store.charge_for(copy)), Copies::new());
        self.charge.shrink_to(metadata.weight);
        self.charge.spend(metadata.weight);

        let mut state = store.state.lock();
        let flight = self.flight_id.take().and_then(|flight_id| state.flights.end(flight_id));
        // A spill may have evicted the source, a reader found it damaged, or `retain` removed it.
        let is_source_gone = source.is_some_and(|source| !state.disk_index.has(source));
        let overlaps_retain = state.retains > 0 || state.past_retains != self.past_retains;
        let is_current = flight.is_some() && !(is_source_gone && overlaps_retain);
        if let Some(writes) = self.earlier_writes.filter(|_| is_current && source.is_none()) {
            state.pending.supersede(writes);
        }
        if let (Some(copy), Some(funds)) = (copy.take_if(|_| is_current), &mut funds) {
            store.add_copy(&mut state, copy, None, &mut gone);
            funds.spend(store.settle_index(&mut state, funds.bytes(), &mut gone));
        }
        let stays_on_disk =
            metadata.level == StorageLevel::DiskOnly || (source.is_some() && state.retains > 0);
        let handle = if is_current && !stays_on_disk {
            let source = source.filter(|_| !is_source_gone);
            source.inspect(|source| state.mark_redundant(source));
            let backing = if source.is_some() { Backing::Written } else { metadata.backing() };
            let id = store.link(&mut state, block, metadata, backing, None);
            self.writes_ahead = state.takes_write_ahead(id, metadata.weight);
            store.pin(&state, id)
        } else {
            store.add_orphan(&mut state, block, metadata.weight)
        };
        drop(state);
        drop_copies(gone);

        // No eviction has seen this block, so none would be woken when it is unpinned.
        store.account.notify_evictable();
        if let Some(mut flight) = flight.filter(|_| is_current) {
            flight.waiters.wake(|| Outcome::Loaded(handle.clone()));
        }
        handle
    }
}

impl<K, V> Drop for Leader<K, V> {
    fn drop(&mut self) {
        // First, so that the waiter who takes over finds the room free.
        self.charge.shrink_to(0);
        if let Some(flight_id) = self.flight_id {
            let left = self.cache.store.state.lock().flights.leave(flight_id);
            if let Some((mut waiters, _flight)) = left {
                waiters.wake(|| if self.is_refused { Outcome::NoRoom } else { Outcome::Failed });
            }
        }
    }
}
