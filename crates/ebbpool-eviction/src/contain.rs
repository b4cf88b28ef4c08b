use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs a user's evictor, listener, codec or destructor, and returns `None` if it panics.
///
/// These run on behalf of whoever needs memory, which may be an unrelated task, and midway through
/// moving bytes. The panic hook has reported the panic, so it goes no further.
#[inline]
pub(crate) fn contain<R>(foreign: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(foreign)).ok()
}
