use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{compiler_fence, fence};
use std::time::Duration;

/// A core's store buffer drains within microseconds, and at every interrupt. This is two ticks of
/// the slowest scheduler clock.
const DRAIN: Duration = Duration::from_millis(20);

/// A pair of fences that order like two `SeqCst` fences, with the cost moved to one side.
///
/// On Linux the light side is free and the heavy side is `membarrier`, which makes every running
/// thread of the process execute a full fence. Elsewhere, and where a sandbox forbids the call,
/// both sides are ordinary fences.
#[derive(Debug, Clone, Copy)]
pub struct AsymmetricFence {
    expedited: bool,
}

impl Default for AsymmetricFence {
    fn default() -> Self {
        static EXPEDITED: LazyLock<bool> = LazyLock::new(membarrier::register);
        Self { expedited: *EXPEDITED }
    }
}

impl AsymmetricFence {
    /// Two ordinary fences.
    pub const ORDINARY: Self = Self { expedited: false };

    /// The side that runs often. It pairs only with [`heavy`](Self::heavy).
    #[inline]
    pub fn light(self) {
        if self.expedited {
            compiler_fence(SeqCst);
        } else {
            std::hint::cold_path();
            fence(SeqCst);
        }
    }

    /// The side that runs rarely: up to a few microseconds.
    ///
    /// The system may refuse `membarrier` although it once allowed it, as after a sandbox is
    /// entered. This call then waits for other threads' stores to land instead, and turns `self`
    /// into a pair of ordinary fences. Earlier copies of it must not be used after that.
    pub fn heavy(&mut self) {
        fence(SeqCst);
        // A forked child may have to register again.
        let issue = || membarrier::issue() || (membarrier::register() && membarrier::issue());
        if self.expedited && !issue() {
            *self = Self::ORDINARY;
            std::thread::sleep(DRAIN);
            fence(SeqCst);
        }
    }
}

#[cfg(all(target_os = "linux", not(miri)))]
mod membarrier {
    use rustix::thread::{MembarrierCommand, membarrier};

    pub(super) fn register() -> bool {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    }

    pub(super) fn issue() -> bool {
        membarrier(MembarrierCommand::PrivateExpedited).is_ok()
    }
}

#[cfg(not(all(target_os = "linux", not(miri))))]
mod membarrier {
    pub(super) fn register() -> bool {
        false
    }

    pub(super) fn issue() -> bool {
        false
    }
}
