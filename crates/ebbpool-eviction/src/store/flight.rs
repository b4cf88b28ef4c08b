//! Loads in progress, and who waits for them.

use std::borrow::Borrow;
use std::sync::{Arc, Weak};

use ebbpool_sync::{Mutex, Signal, ThreadId};
use hashbrown::HashTable;

use super::Handle;
use crate::table::KeyHash;

/// Names a flight.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FlightId {
    hash: KeyHash,
    serial: u64,
}

/// A caller that waits for another's load.
pub(crate) struct Waiter<K, V> {
    /// All that the timer holds, so that it never keeps a block pinned or drops a value.
    pub(crate) signal: Arc<Signal>,
    /// The loaded block, pinned so that it cannot be evicted before the waiter wakes.
    pub(crate) block: Mutex<Option<Handle<K, V>>>,
}

/// The load of one key. Dropping it wakes its waiters, so it is dropped with no lock held.
pub(crate) struct Flight<K, V> {
    pub(crate) key: K,
    pub(crate) flight_id: FlightId,
    /// The thread of the latest loader, if that blocks. It must not wait for itself.
    thread: Option<ThreadId>,
    /// How many callers have joined in because it was slow.
    takeovers: u64,
    waiters: Vec<Weak<Waiter<K, V>>>,
}

/// What a caller does about a key that is not in memory.
pub(crate) enum Entry<K, V> {
    Wait(Arc<Waiter<K, V>>),
    Load(FlightId),
}

/// A flight, and its latest loader.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Awaited(FlightId, u64);

impl<K, V> Flight<K, V> {
    /// A caller waits, unless it has waited for this very loader before: only the deadline ends such a
    /// wait. It then loads beside the slow loader, and whichever finishes first ends the flight.
    pub(crate) fn enter(
        &mut self,
        thread: Option<ThreadId>,
        awaited: &mut Option<Awaited>,
    ) -> Entry<K, V> {
        let now = Awaited(self.flight_id, self.takeovers);
        if awaited.replace(now) == Some(now) || (thread.is_some() && thread == self.thread) {
            (self.thread, self.takeovers) = (thread, self.takeovers + 1);
            Entry::Load(self.flight_id)
        } else {
            Entry::Wait(self.add_waiter())
        }
    }

    fn add_waiter(&mut self) -> Arc<Waiter<K, V>> {
        if self.waiters.len() == self.waiters.capacity() {
            // Cancelled waiters must not pile up behind a loader that has stalled.
            self.waiters.retain(|waiter| waiter.strong_count() > 0);
        }
        let waiter = Arc::new(Waiter { signal: Arc::default(), block: Mutex::new(None) });
        self.waiters.push(Arc::downgrade(&waiter));
        waiter
    }

    /// Gives every waiter the block, and wakes them.
    pub(crate) fn deliver(self, block: &Handle<K, V>) {
        for waiter in self.waiters.iter().filter_map(Weak::upgrade) {
            *waiter.block.lock() = Some(block.clone());
        }
    }
}

impl<K, V> Drop for Flight<K, V> {
    fn drop(&mut self) {
        self.waiters.iter().filter_map(Weak::upgrade).for_each(|waiter| waiter.signal.notify());
    }
}

/// The loads whose result may still be cached. Writing or removing a key ends its flight, so a
/// slow load cannot bring back an older value.
pub(crate) struct Flights<K, V> {
    flights: HashTable<Flight<K, V>>,
    last_serial: u64,
}

impl<K, V> Default for Flights<K, V> {
    fn default() -> Self {
        Self { flights: HashTable::new(), last_serial: 0 }
    }
}

impl<K, V> Flights<K, V> {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Flight<K, V>> {
        self.flights.iter()
    }

    pub(crate) fn find<Q>(&mut self, hash: KeyHash, key: &Q) -> Option<&mut Flight<K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.flights.find_mut(hash.spread(), |flight| flight.key.borrow() == key)
    }

    /// Starts the flight of a key that has none.
    pub(crate) fn start(&mut self, hash: KeyHash, key: K, thread: Option<ThreadId>) -> FlightId {
        self.last_serial += 1;
        let flight_id = FlightId { hash, serial: self.last_serial };
        let flight = Flight { key, flight_id, thread, takeovers: 0, waiters: Vec::new() };
        self.flights.insert_unique(hash.spread(), flight, |flight| flight.flight_id.hash.spread());
        flight_id
    }

    /// `None` if the flight has ended already.
    pub(crate) fn end(&mut self, flight_id: FlightId) -> Option<Flight<K, V>> {
        let entry = self
            .flights
            .find_entry(flight_id.hash.spread(), |flight| flight.flight_id == flight_id);
        Some(entry.ok()?.remove().0)
    }

    pub(crate) fn end_all(&mut self) -> HashTable<Flight<K, V>> {
        std::mem::take(&mut self.flights)
    }
}
