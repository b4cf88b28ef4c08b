//! Keeps a listener that calls back into the cache from overflowing the stack.

use std::cell::Cell;

/// How deep evictions may nest. A listener that inserts into a full cache causes an eviction that
/// calls it again; at this depth its insert is refused, rather than the stack overflowing.
const DEEPEST: u32 = 4;

ebbpool_sync::thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

pub(super) struct Nested;

impl Nested {
    #[inline(always)]
    pub(super) fn enter() -> Option<Self> {
        DEPTH.with(|depth| {
            (depth.get() < DEEPEST).then(|| {
                depth.update(|depth| depth + 1);
                Self
            })
        })
    }
}

impl Drop for Nested {
    #[inline]
    fn drop(&mut self) {
        DEPTH.with(|depth| depth.update(|depth| depth - 1));
    }
}
