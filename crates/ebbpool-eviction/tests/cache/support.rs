use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};

use ebbpool_disk::Disk;
use ebbpool_eviction::{Cache, Codec, Departure, Key, Lru, Notice};
use ebbpool_policy::Unified;
use ebbpool_pool::{BoxError, Pool, Reservation};

pub(crate) type Bytes = Cache<u32, Vec<u8>>;

/// A pool that protects no storage, and that must be whole again when the test ends.
///
/// Declare it first, so that everything else is dropped before it.
pub(crate) struct Budget(pub(crate) Pool);

impl Budget {
    pub(crate) fn new(bytes: u64) -> Self {
        Self(Pool::builder(bytes).policy(Unified::new(0.0).unwrap()).build().unwrap())
    }

    pub(crate) fn lru<K: Key, V: Send + Sync + 'static>(&self) -> Cache<K, V> {
        Cache::new(self, Lru::default())
    }

    pub(crate) fn storage(&self) -> u64 {
        self.usage().storage
    }

    /// An empty reservation in a task of its own.
    pub(crate) fn work(&self) -> Reservation {
        self.task("task").reservation("work")
    }

    /// Takes `bytes` for execution and gives them straight back.
    pub(crate) fn squeeze(&self, bytes: u64) {
        self.work().grow(bytes).unwrap();
    }
}

impl std::ops::Deref for Budget {
    type Target = Pool;

    fn deref(&self) -> &Pool {
        &self.0
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let usage = self.usage();
            assert_eq!((usage.execution, usage.storage, usage.unroll), (0, 0, 0));
            self.work().try_grow(usage.budget).expect("the whole budget can be reserved");
        }
    }
}

pub(crate) fn disk() -> Disk {
    Disk::new(std::env::temp_dir()).unwrap()
}

/// Stores `weight` copies of the key's low byte under each key.
pub(crate) fn fill(cache: &Bytes, keys: impl IntoIterator<Item = u32>, weight: u64) {
    for key in keys {
        cache.insert_weighted(key, vec![key as u8; weight as usize], weight).unwrap();
    }
}

/// Those of `keys` that are in memory.
pub(crate) fn resident(cache: &Bytes, keys: impl IntoIterator<Item = u32>) -> Vec<u32> {
    keys.into_iter().filter(|key| cache.peek(key).is_some()).collect()
}

/// What a listener has heard.
#[derive(Clone, Default)]
pub(crate) struct Heard(Arc<Mutex<Vec<(u32, Departure)>>>);

impl Heard {
    pub(crate) fn listener<V>(&self) -> impl Fn(Notice<'_, u32, V>) + use<V> {
        let heard = self.clone();
        move |notice| heard.0.lock().unwrap().push((*notice.key, notice.why))
    }

    pub(crate) fn take(&self) -> Vec<(u32, Departure)> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub(crate) fn take_keys(&self) -> Vec<u32> {
        self.take().into_iter().map(|(key, _)| key).collect()
    }
}

/// A place where a test can hold another thread.
#[derive(Clone)]
pub(crate) struct Gate(Arc<(AtomicBool, Barrier)>);

impl Gate {
    pub(crate) fn new() -> Self {
        Self(Arc::new((AtomicBool::new(false), Barrier::new(2))))
    }

    pub(crate) fn pass(&self) {
        if self.0.0.swap(false, SeqCst) {
            self.meet();
            self.meet();
        }
    }

    /// Holds the next thread that passes, from the first [`meet`](Self::meet) to the second.
    pub(crate) fn close(&self) {
        self.0.0.store(true, SeqCst);
    }

    pub(crate) fn meet(&self) {
        self.0.1.wait();
    }

    /// Runs `slow` on another thread, and `meanwhile` while `slow` is held at the gate.
    pub(crate) fn hold<R: Send>(
        &self,
        slow: impl FnOnce() -> R + Send,
        meanwhile: impl FnOnce(),
    ) -> R {
        self.close();
        std::thread::scope(|scope| {
            let slow = scope.spawn(slow);
            self.meet();
            let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
            self.meet();
            checked.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            slow.join().unwrap()
        })
    }
}

/// A codec for bytes that calls a function before it encodes or decodes.
pub(crate) struct Calling<F>(pub(crate) F);

impl<F: Fn() + Send + Sync + 'static> Codec<Vec<u8>> for Calling<F> {
    fn encode<'a>(&self, value: &'a Vec<u8>) -> Result<Cow<'a, [u8]>, BoxError> {
        (self.0)();
        Ok(value.into())
    }

    fn decode(&self, bytes: Vec<u8>) -> Result<Vec<u8>, BoxError> {
        (self.0)();
        Ok(bytes)
    }
}

/// A value that calls a function when it is dropped.
pub(crate) struct OnDrop(Box<dyn Fn() + Send + Sync>);

impl OnDrop {
    pub(crate) fn new(action: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Box::new(action))
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        (self.0)();
    }
}
