//! A value for each thread, which also tells a model's threads apart.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbpool_sync::IS_MODEL;
use thread_local::ThreadLocal;

/// Loom runs up to this many threads on one real thread, which is all that `ThreadLocal` sees.
const MODEL_THREADS: usize = if IS_MODEL { 5 } else { 0 };

/// Never reused, unlike an address, so that a model takes the same steps each time it is replayed.
fn model_thread() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    ebbpool_sync::thread_local! {
        static SERIAL: u64 = THREADS.fetch_add(1, Relaxed);
    }
    SERIAL.with(|serial| *serial)
}

pub(crate) struct PerThread<T: Send> {
    real: ThreadLocal<T>,
    modelled: [OnceLock<(u64, T)>; MODEL_THREADS],
}

impl<T: Send> PerThread<T> {
    pub(crate) fn new() -> Self {
        Self { real: ThreadLocal::new(), modelled: [const { OnceLock::new() }; _] }
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        if !IS_MODEL {
            return self.real.get();
        }
        let mut values = self.modelled.iter().filter_map(OnceLock::get);
        values.find(|(thread, _)| *thread == model_thread()).map(|(_, value)| value)
    }

    /// Gives a value to this thread, which has none.
    pub(crate) fn set(&self, value: T) -> &T {
        match self.modelled.iter().find(|place| place.get().is_none()) {
            Some(place) => &place.get_or_init(|| (model_thread(), value)).1,
            None => self.real.get_or(|| value),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T>
    where
        T: Sync,
    {
        self.modelled.iter().filter_map(|place| Some(&place.get()?.1)).chain(&self.real)
    }
}
