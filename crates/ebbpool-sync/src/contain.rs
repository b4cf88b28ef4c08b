use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs a user's code, and returns `None` if it panics.
///
/// Policies, evictors, listeners, codecs, destructors and wakers run on behalf of whoever needs
/// memory, which may be an unrelated task or a `Drop`, and midway through moving bytes. The panic
/// hook has reported the panic, so it goes no further.
#[inline]
pub fn contain<R>(foreign: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(foreign)).ok()
}
