//! The primitives of a loom build.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use atomic::Ordering::{Relaxed, SeqCst};
pub(crate) use loom::sync::Mutex;
pub use loom::sync::{MutexGuard, atomic};
pub use loom::thread::yield_now;

/// Loom's `thread_local!`, with the `const` form that it lacks.
#[macro_export]
macro_rules! thread_local {
    ($($(#[$meta:meta])* $vis:vis static $name:ident: $type:ty = $init:expr;)*) => {
        $($crate::loom_thread_local!($(#[$meta])* $vis static $name: $type = ($init));)*
    };
}

/// Loom has no futex, so this compares and sleeps under one mutex, as the kernel does.
#[derive(Debug, Default)]
pub(crate) struct Futex {
    word: atomic::AtomicU32,
    kernel: Mutex<()>,
    sleepers: loom::sync::Condvar,
}

impl Futex {
    pub(crate) fn word(&self) -> &atomic::AtomicU32 {
        &self.word
    }

    pub(crate) fn sleep_if(&self, expected: u32) {
        let kernel = self.kernel.lock().expect("nothing panics under this lock");
        if self.word.load(Relaxed) == expected {
            drop(self.sleepers.wait(kernel));
        }
    }

    pub(crate) fn wake(&self) {
        let _kernel = self.kernel.lock();
        self.sleepers.notify_one();
    }
}

/// Two `SeqCst` fences, which is what the real pair guarantees.
#[derive(Debug, Clone, Copy, Default)]
pub struct AsymmetricFence(());

impl AsymmetricFence {
    /// The same as the default.
    pub const ORDINARY: Self = Self(());

    /// The side that runs often.
    pub fn light(self) {
        atomic::fence(SeqCst);
    }

    /// The side that runs rarely.
    pub fn heavy(&mut self) {
        atomic::fence(SeqCst);
    }
}

/// An alarm's delay, and a serial number to tell equal delays apart.
type Key = (Duration, u64);

#[derive(Default)]
struct Schedule {
    alarms: BTreeMap<Key, Box<dyn FnOnce() + Send>>,
    serial: u64,
}

std::thread_local! {
    /// Loom runs all the threads of a model on one real thread, so this is shared within a model
    /// and private to it.
    static SCHEDULE: RefCell<Schedule> = RefCell::default();
}

/// A model has no clock: an alarm rings when the model calls [`ring_alarms`].
#[derive(Debug)]
#[must_use = "dropping an alarm cancels it"]
pub struct Alarm(Key);

impl Alarm {
    /// Schedules `ring`.
    pub fn set(delay: Duration, ring: impl FnOnce() + Send + 'static) -> Self {
        SCHEDULE.with_borrow_mut(|schedule| {
            schedule.serial += 1;
            schedule.alarms.insert((delay, schedule.serial), Box::new(ring));
            Self((delay, schedule.serial))
        })
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        drop(SCHEDULE.with_borrow_mut(|schedule| schedule.alarms.remove(&self.0)));
    }
}

/// Plays the timer thread: rings every alarm that is set, the shortest first.
pub fn ring_alarms() {
    let due = SCHEDULE.with_borrow_mut(|schedule| std::mem::take(&mut schedule.alarms));
    due.into_values().for_each(|ring| ring());
}
