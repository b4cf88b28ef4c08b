//! Writes that have begun, but whose value is not there yet.
//!
//! Such a write may be reading data that a later call declares stale. So removing its key cancels
//! it, and so does a write to the key that began later.

use std::borrow::Borrow;

use hashbrown::HashTable;

use crate::table::KeyHash;

/// Orders the beginnings of writes and removals.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Sequence(u64);

/// Names a key that has pending writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PendingKey(KeyHash, Sequence);

/// Names a pending write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct WriteId {
    key: PendingKey,
    pub(super) began: Sequence,
}

struct Entry<K> {
    key: K,
    id: PendingKey,
    writers: usize,
    /// The writes that began before this are cancelled.
    cancelled: Sequence,
}

pub(crate) struct PendingWrites<K> {
    keys: HashTable<Entry<K>>,
    next: Sequence,
    /// The writes to any key that began before this are cancelled.
    cancelled: Sequence,
}

impl<K> Default for PendingWrites<K> {
    fn default() -> Self {
        Self { keys: HashTable::new(), next: Sequence(0), cancelled: Sequence(0) }
    }
}

impl<K> PendingWrites<K> {
    /// A point after the beginning of every write so far.
    pub(crate) fn now(&self) -> Sequence {
        self.next
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = (&K, PendingKey)> {
        self.keys.iter().map(|entry| (&entry.key, entry.id))
    }

    #[inline]
    pub(super) fn find<Q>(&self, hash: KeyHash, key: &Q) -> Option<PendingKey>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        if self.keys.is_empty() {
            return None;
        }
        self.keys.find(hash.spread(), |entry| entry.key.borrow() == key).map(|entry| entry.id)
    }

    pub(crate) fn begin(&mut self, hash: KeyHash, key: &K) -> WriteId
    where
        K: Eq + Clone,
    {
        let began = self.next;
        self.next.0 += 1;
        let new = || Entry {
            key: key.clone(),
            id: PendingKey(hash, began),
            writers: 0,
            cancelled: began,
        };
        let entry =
            self.keys.entry(hash.spread(), |entry| entry.key == *key, |entry| entry.id.0.spread());
        let entry = entry.or_insert_with(new).into_mut();
        entry.writers += 1;
        WriteId { key: entry.id, began }
    }

    /// Returns the key if that was its last write. Drop it outside the lock.
    #[must_use]
    pub(crate) fn end(&mut self, WriteId { key, .. }: WriteId) -> Option<K> {
        let mut entry = self.keys.find_entry(key.0.spread(), |entry| entry.id == key).ok()?;
        entry.get_mut().writers -= 1;
        (entry.get().writers == 0).then(|| entry.remove().0.key)
    }

    pub(super) fn is_cancelled(&self, WriteId { key, began }: WriteId) -> bool {
        let entry = self.keys.find(key.0.spread(), |entry| entry.id == key);
        began < self.cancelled || entry.is_none_or(|entry| began < entry.cancelled)
    }

    /// Cancels the writes to a key that began `before`.
    pub(crate) fn cancel(&mut self, key: PendingKey, before: Sequence) {
        if let Some(entry) = self.keys.find_mut(key.0.spread(), |entry| entry.id == key) {
            entry.cancelled = entry.cancelled.max(before);
        }
    }

    pub(super) fn cancel_all(&mut self) {
        self.cancelled = self.next;
    }
}
