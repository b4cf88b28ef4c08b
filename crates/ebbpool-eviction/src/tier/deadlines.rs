//! The copies that expire, soonest first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::copy::DiskCopy;
use crate::expiry::{NEVER, Time};

/// What a copy takes in the queue, whose nodes may be half empty.
pub(super) const QUEUE_BYTES: usize = 56;

/// A use extends a deadline without the lock, so a copy may be due here and yet be valid.
pub(crate) struct CopyDeadlines<K, V> {
    /// By time and address.
    queue: BTreeMap<(Time, usize), Arc<DiskCopy<K, V>>>,
}

impl<K, V> Default for CopyDeadlines<K, V> {
    fn default() -> Self {
        Self { queue: BTreeMap::new() }
    }
}

impl<K, V> CopyDeadlines<K, V> {
    pub(crate) fn next_time(&self) -> Time {
        self.queue.first_key_value().map_or(NEVER, |(&(time, _), _)| time)
    }

    pub(crate) fn first_due(&self, now: Time) -> Option<Arc<DiskCopy<K, V>>> {
        self.queue.values().next().filter(|_| self.next_time() <= now).cloned()
    }

    /// Adds a copy that expires, or moves it.
    pub(crate) fn set(&mut self, copy: &Arc<DiskCopy<K, V>>, deadline: Time) {
        self.remove(copy);
        if let Some(expiry) = &copy.expiry {
            expiry.queued_at.store(deadline, Relaxed);
            self.queue.insert((deadline, Arc::as_ptr(copy).addr()), Arc::clone(copy));
        }
    }

    pub(super) fn remove(&mut self, copy: &Arc<DiskCopy<K, V>>) {
        if let Some(expiry) = &copy.expiry {
            self.queue.remove(&(expiry.queued_at.load(Relaxed), Arc::as_ptr(copy).addr()));
        }
    }
}
