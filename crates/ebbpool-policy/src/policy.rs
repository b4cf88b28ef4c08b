use std::fmt::Debug;
use std::sync::Arc;

use crate::Layout;

/// The rules by which a pool shares its budget.
///
/// A policy decides who may have memory; the pool makes sure that the memory exists. No answer
/// can take the pool over its budget.
///
/// Both methods run on any thread, often under the pool's lock, so they must be quick, depend on
/// their arguments alone, and never call into the pool. A call to [`terms`](Self::terms) that
/// panics grants nothing.
pub trait Policy: Debug + Send + Sync + 'static {
    /// Divides `budget`. Called when a pool is built or resized.
    ///
    /// The regions must fit in `budget`, and [`Layout::shared`] must be the same for every budget.
    fn layout(&self, budget: u64) -> Layout;

    /// Sets the terms of one request for execution memory.
    ///
    /// The pool lets tasks grow in advance of asking, as long as the least favoured claim would
    /// be allowed. So terms must not improve when `load` rises or when a claim is larger, is
    /// spillable, is not reclaimable or has a larger reservation, and `cap` and `share` must grow
    /// at least in step with weight.
    fn terms(&self, load: &Load, claim: &Claim) -> Terms;
}

impl<P: Policy + ?Sized> Policy for Arc<P> {
    fn layout(&self, budget: u64) -> Layout {
        P::layout(self, budget)
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        P::terms(self, load, claim)
    }
}

/// The state of a pool when a request arrives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Load {
    /// What [`Policy::layout`] made of the current budget.
    pub layout: Layout,
    /// Bytes that tasks hold.
    pub execution: u64,
    /// Bytes that caches hold, unrolling included.
    pub storage: u64,
    /// The total weight of the active tasks, the caller included. With default weights this is
    /// Spark's `N`.
    pub weight: u64,
}

impl Load {
    /// The part of `bytes` that falls to the claim's task: `bytes / N` with default weights.
    #[inline]
    pub fn portion(&self, bytes: u64, claim: &Claim) -> u64 {
        if claim.weight >= self.weight {
            bytes
        } else if let Some(product) = bytes.checked_mul(claim.weight) {
            product / self.weight
        } else {
            (u128::from(bytes) * u128::from(claim.weight) / u128::from(self.weight)) as u64
        }
    }
}

/// A request for execution memory, as a policy sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// The bytes asked for.
    pub bytes: u64,
    /// The size of the reservation that is to grow.
    pub reserved: u64,
    /// The weight of its task.
    pub weight: u64,
    /// Whether the reservation can give memory back by spilling.
    pub spillable: bool,
    /// Whether the pool can also make it spill at any time, without waiting for its owner to ask
    /// for more.
    pub reclaimable: bool,
    /// Whether the pool has tried the ordinary terms and has nothing left to spill.
    pub last_resort: bool,
}

impl Claim {
    /// A first claim for `bytes` by an empty reservation that cannot spill, at weight 1.
    pub fn new(bytes: u64) -> Self {
        Self {
            bytes,
            reserved: 0,
            weight: 1,
            spillable: false,
            reclaimable: false,
            last_resort: false,
        }
    }
}

/// A policy's answer to a [`Claim`], in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    /// The most that the task may hold.
    pub cap: u64,
    /// `acquire` waits rather than leave the task with less than this.
    pub floor: u64,
    /// A task that holds more than this may be asked to spill for others.
    pub share: u64,
    /// The most that all tasks together may hold once the claim is granted.
    pub execution_limit: u64,
    /// The claim may evict storage down to this much.
    pub protected: u64,
}

impl Terms {
    /// Spark's terms: each of `N` tasks may have `1/N` of what execution could obtain, and waits
    /// for `1/2N` of what storage leaves now.
    #[inline]
    pub fn fair(load: &Load, claim: &Claim) -> Self {
        let Layout { shared, execution, protected, .. } = load.layout;
        let storage = if shared { load.storage } else { 0 };
        let cap = load.portion(execution.saturating_sub(storage.min(protected)), claim);
        let floor = load.portion(execution.saturating_sub(storage), claim) / 2;
        Self { cap, floor, share: cap, execution_limit: execution, protected }
    }
}
