//! Writes that have begun, but whose value is not there yet.
//!
//! Such a write may be reading data that a later call declares stale. So removing its key cancels
//! it, and so does a write to the key that began later. A cancelled write still succeeds, so the
//! value that it would have replaced must not outlast it.

use std::borrow::Borrow;

use hashbrown::HashTable;

use crate::table::KeyHash;

/// Orders the beginnings of writes and removals.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Sequence(u64);

/// Names a key that has pending writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct PendingKey(KeyHash, Sequence);

/// Names a pending write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct WriteId {
    key: PendingKey,
    began: Sequence,
}

/// The writes to one key that began before some point.
#[derive(Debug, Clone, Copy)]
pub(crate) struct EarlierWrites {
    key: PendingKey,
    before: Sequence,
}

impl WriteId {
    /// The writes to the same key that began before this one.
    pub(super) fn earlier(self) -> EarlierWrites {
        EarlierWrites { key: self.key, before: self.began }
    }
}

/// What has become of a pending write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Valid,
    /// Its key has been removed or written since, so any value that the key has is newer.
    Superseded,
    /// `retain` or `clear` has cancelled it, and any value that its key has is older.
    Rejected,
}

struct Entry<K> {
    key: K,
    id: PendingKey,
    writers: usize,
    /// The writes that began before these points are superseded, and rejected.
    superseded: Sequence,
    rejected: Sequence,
}

pub(crate) struct PendingWrites<K> {
    keys: HashTable<Entry<K>>,
    next: Sequence,
    /// The writes to any key that began before this are rejected.
    rejected: Sequence,
}

impl<K> Default for PendingWrites<K> {
    fn default() -> Self {
        Self { keys: HashTable::new(), next: Sequence(0), rejected: Sequence(0) }
    }
}

impl<K> PendingWrites<K> {
    /// Each key, and its writes so far.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&K, EarlierWrites)> {
        self.keys
            .iter()
            .map(|entry| (&entry.key, EarlierWrites { key: entry.id, before: self.next }))
    }

    /// The writes to `key` so far.
    #[inline]
    pub(super) fn find<Q>(&self, hash: KeyHash, key: &Q) -> Option<EarlierWrites>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        if self.keys.is_empty() {
            return None;
        }
        let entry = self.keys.find(hash.spread(), |entry| entry.key.borrow() == key)?;
        Some(EarlierWrites { key: entry.id, before: self.next })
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
            superseded: began,
            rejected: began,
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

    pub(super) fn status(&self, WriteId { key, began }: WriteId) -> Status {
        match self.keys.find(key.0.spread(), |entry| entry.id == key) {
            Some(entry) if began >= entry.superseded => {
                if began < entry.rejected.max(self.rejected) {
                    Status::Rejected
                } else {
                    Status::Valid
                }
            }
            _ => Status::Superseded,
        }
    }

    /// Cancels `writes`, in the step that removes or replaces their key's value.
    pub(crate) fn supersede(&mut self, writes: EarlierWrites) {
        if let Some(entry) = self.entry(writes.key) {
            entry.superseded = entry.superseded.max(writes.before);
        }
    }

    /// Cancels `writes`, although their key may keep its value.
    pub(super) fn reject(&mut self, writes: EarlierWrites) {
        if let Some(entry) = self.entry(writes.key) {
            entry.rejected = entry.rejected.max(writes.before);
        }
    }

    pub(super) fn reject_all(&mut self) {
        self.rejected = self.next;
    }

    fn entry(&mut self, key: PendingKey) -> Option<&mut Entry<K>> {
        self.keys.find_mut(key.0.spread(), |entry| entry.id == key)
    }
}
