//! Checks that an [`Evictor`] keeps its side of the contract.
//!
//! ```
//! use ebbpool_eviction::{Lru, conformance};
//!
//! conformance::check(Lru::default);
//! ```

mod checker;
mod workload;

use self::checker::{Checker, Violation};
use crate::Evictor;

/// Drives evictors from `new` through seeded sequences of every call that a cache may make.
///
/// The sequences reuse ids, share hashes, have weights from 0 to nearly `u64::MAX`, pass over
/// victims as if they were pinned, and grow and empty the cache. They say nothing of hit ratios.
///
/// # Panics
///
/// With the broken rule and the calls that led to it, if the evictor:
///
/// - offers a block that it does not track, or one block twice in a call;
/// - leaves out a tracked block although it was not told to stop;
/// - goes on offering after it was told to stop;
/// - panics.
#[track_caller]
pub fn check<E: Evictor>(mut new: impl FnMut() -> E) {
    // Short sequences come first, because their failures are the easiest to read.
    for (seed, steps) in (0..).zip([4, 16, 64, 256, 1024].into_iter().flat_map(|steps| [steps; 24]))
    {
        let mut checker = Checker::new(new());
        if let Err(violation) = workload::run(&mut checker, seed, steps) {
            let (violation, calls) = shorten(&mut new, violation, checker.into_calls());
            let calls: String = calls.iter().map(|call| format!("    {call}\n")).collect();
            let name = std::any::type_name::<E>();
            panic!("{name} {violation}.\nThe calls, from a new evictor:\n{calls}");
        }
    }
}

/// Leaves out as many of the calls as it can while the same rule is still broken.
fn shorten<E: Evictor>(
    new: &mut impl FnMut() -> E,
    mut violation: Violation,
    mut calls: Vec<checker::Call>,
) -> (Violation, Vec<checker::Call>) {
    // Every attempt would print another panic message.
    let mut span = if matches!(violation, Violation::Panicked(_)) { 0 } else { calls.len() / 2 };
    while span > 0 {
        let before = calls.len();
        let mut start = 0;
        while start + span <= calls.len() {
            let mut checker = Checker::new(new());
            match checker.replay(calls[..start].iter().chain(&calls[start + span..])) {
                Err(again) if again.is_like(&violation) => {
                    (violation, calls) = (again, checker.into_calls());
                }
                _ => start += span,
            }
        }
        if calls.len() == before {
            span /= 2;
        }
    }
    (violation, calls)
}

#[cfg(test)]
mod tests;
