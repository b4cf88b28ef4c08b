use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{compiler_fence, fence};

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
    pub fn heavy(self) {
        fence(SeqCst);
        if self.expedited {
            membarrier::issue();
        }
    }
}

#[cfg(all(target_os = "linux", not(miri)))]
mod membarrier {
    use rustix::thread::{MembarrierCommand, membarrier};

    pub(super) fn register() -> bool {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    }

    pub(super) fn issue() {
        // Once registered, the call fails only if a sandbox has since forbidden it. Going on
        // without the fence could grant the same bytes twice.
        membarrier(MembarrierCommand::PrivateExpedited)
            .expect("membarrier was forbidden after start-up; allow it in the seccomp filter");
    }
}

#[cfg(not(all(target_os = "linux", not(miri))))]
mod membarrier {
    pub(super) fn register() -> bool {
        false
    }

    pub(super) fn issue() {}
}
