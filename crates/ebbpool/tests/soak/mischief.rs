//! Panics in users' code, and faults on the disk.

use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use ebbpool::{BlockId, BlockInfo, Claim, Departure, Evictor, Layout, Load, Policy, Terms};
use ebbpool_disk::Fault;

static ALLOWED: AtomicBool = AtomicBool::new(false);

pub(crate) fn allow(allowed: bool) {
    ALLOWED.store(allowed, Relaxed);
}

/// Something that goes wrong once in so many times.
pub(crate) struct Trap {
    period: u64,
    calls: AtomicU64,
}

impl Trap {
    pub(crate) const fn every(period: u64) -> Self {
        Self { period, calls: AtomicU64::new(0) }
    }

    pub(crate) fn springs(&self) -> bool {
        ALLOWED.load(Relaxed) && (self.calls.fetch_add(1, Relaxed) + 1).is_multiple_of(self.period)
    }

    /// Unwinds without the panic hook, which is kept for real failures.
    pub(crate) fn may_panic(&self) {
        if !std::thread::panicking() && self.springs() {
            std::panic::resume_unwind(Box::new("mischief"));
        }
    }
}

macro_rules! callbacks {
    ($($name:ident: $period:expr,)*) => {
        $(pub(crate) static $name: Trap = Trap::every($period);)*

        pub(crate) fn assert_every_callback_panicked() {
            $(assert!($name.calls.load(Relaxed) >= $period, "{} never did", stringify!($name));)*
        }
    };
}

callbacks! {
    KEY_HASH: 499,
    KEY_EQ: 499,
    KEY_CLONE: 101,
    DATASET: 499,
    WEIGH: 499,
    VALUE_DROP: 101,
    ENCODE: 53,
    DECODE: 53,
    DISK_HOOK: 101,
    LISTENER: 53,
    LOADER: 17,
    UNROLL_SOURCE: 211,
    RETAIN: 211,
    EVICTOR: 9973,
    POLICY_TERMS: 997,
    POLICY_LAYOUT: 17,
    SPILL: 31,
    OPERATOR_DROP: 17,
    RECLAIM: 211,
    BLOCKING_HOOK: 101,
    WAKER: 3,
}

pub(crate) fn disk_fault() -> Option<Fault> {
    static FAULTS: [(Trap, Fault); 4] = [
        (Trap::every(53), Fault::Fail(ErrorKind::StorageFull)),
        (Trap::every(97), Fault::Fail(ErrorKind::NotFound)),
        (Trap::every(101), Fault::FlipByte),
        (Trap::every(1999), Fault::Truncate),
    ];
    DISK_HOOK.may_panic();
    FAULTS.iter().find(|(trap, _)| trap.springs()).map(|&(_, fault)| fault)
}

/// A policy or an evictor that sometimes panics.
#[derive(Debug)]
pub(crate) struct Shaky<T>(pub(crate) T);

impl<P: Policy> Policy for Shaky<P> {
    fn layout(&self, budget: u64) -> Layout {
        POLICY_LAYOUT.may_panic();
        self.0.layout(budget)
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        POLICY_TERMS.may_panic();
        self.0.terms(load, claim)
    }
}

impl<E: Evictor> Evictor for Shaky<E> {
    fn insert(&mut self, block: BlockId, info: BlockInfo) {
        EVICTOR.may_panic();
        self.0.insert(block, info);
    }

    fn touch(&mut self, block: BlockId) {
        EVICTOR.may_panic();
        self.0.touch(block);
    }

    fn remove(&mut self, block: BlockId, why: Departure) {
        EVICTOR.may_panic();
        self.0.remove(block, why);
    }

    fn propose(&mut self, offer: &mut dyn FnMut(BlockId) -> ControlFlow<()>) {
        self.0.propose(&mut |block| {
            EVICTOR.may_panic();
            offer(block)
        });
    }

    fn defers_hits(&self) -> bool {
        self.0.defers_hits()
    }
}
