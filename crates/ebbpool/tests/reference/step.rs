//! The calls, their answers, and how scripts of them are drawn.

use ebbpool::{Removal, StorageLevel};
use proptest::prelude::*;
use proptest::sample::select;

pub(crate) const TASKS: usize = 4;
/// Each task has this many plain reservations, followed by as many spillable operators.
pub(crate) const PLAIN: usize = 2;
pub(crate) const OPERATORS: usize = 2 * PLAIN;
/// The first has no disk, and the second has one.
pub(crate) const CACHES: usize = 2;
pub(crate) const KEYS: u8 = 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rules {
    Unified,
    Elastic,
    Static,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    Lru,
    Clock,
    Lirs,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Setup {
    pub(crate) rules: Rules,
    pub(crate) order: Order,
    pub(crate) budget: u64,
    pub(crate) storage_fraction: f64,
}

/// A call that may wait gives up at once, since nothing could be released meanwhile.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    TryGrow,
    Grow {
        blocking: bool,
    },
    Acquire {
        blocking: bool,
    },
    TryAcquire,
    ForceGrow,
    TryShrink,
    Free,
    /// Splits bytes off a plain reservation and merges them into the task's other one.
    Move,
    /// Merges a plain reservation into a new one, which has had no lease taken from it.
    Renew,
    SetSpillable(bool),
    Cancel,
    /// Ends the task and starts another, whose limit is the step's bytes if `limited`.
    Restart {
        weight: u16,
        limited: bool,
    },
    /// Ends the task and admits another.
    Admit,
    Resize,
    Usage,

    Insert(StorageLevel),
    InsertMeasured,
    InsertIfAbsent,
    Get {
        pin: bool,
    },
    Peek,
    Fetch,
    Load {
        succeeds: bool,
        blocking: bool,
    },
    Unpin,
    Remove,
    TryRemove,
    RemoveDataset,
    Clear,
    /// Grows the cache's one unroll reservation, which is made for the step's key if there is none.
    Unroll,
    Commit,
    Abandon,
}

/// What a call is about. Each call reads the fields that it needs.
#[derive(Debug, Clone, Copy)]
pub(crate) struct At {
    pub(crate) task: usize,
    pub(crate) operator: usize,
    pub(crate) cache: usize,
    pub(crate) key: u8,
}

/// Sizes follow the state, so that scripts keep landing on the rules' boundaries.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Size {
    Exactly(u64),
    /// In 1,024ths of the first budget.
    Part(u64),
    Near(Boundary, i64),
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Boundary {
    Free,
    Cap,
    Unprotected,
    Held,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Step {
    pub(crate) call: Call,
    pub(crate) at: At,
    pub(crate) size: Size,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Done,
    Granted(u64),
    Stored(bool),
    /// The number of the call that wrote the value.
    Found(Option<u64>),
    Removal(Removal),
    Usage(Figures),
    /// At once.
    Refused,
    /// It would have had to wait.
    Waited,
    Cancelled,
    Invalid,
    LoaderFailed,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Figures {
    pub(crate) budget: u64,
    pub(crate) execution: u64,
    pub(crate) storage: u64,
    pub(crate) unroll: u64,
    pub(crate) free: u64,
    pub(crate) debt: u64,
    pub(crate) storage_ceiling: u64,
    pub(crate) tasks: [u64; TASKS],
}

/// What can be read without disturbing the pool.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Holdings {
    pub(crate) operators: [[u64; OPERATORS]; TASKS],
    /// Blocks in memory, blocks on disk, and bytes charged.
    pub(crate) caches: [[u64; 3]; CACHES],
}

/// What a call did to others. The rules leave some of these choices open, so the model is told of
/// them, and judges whether they were allowed.
#[derive(Debug, Default)]
pub(crate) struct Events {
    /// Cache and key, in order.
    pub(crate) evicted: Vec<(usize, u8)>,
    /// Task and operator, in order.
    pub(crate) spilled: Vec<(usize, usize)>,
}

/// Half of the keys are in two datasets.
pub(crate) fn dataset_of(key: u8) -> Option<u64> {
    (key % 4 < 2).then_some(u64::from(key % 4))
}

/// What a spill leaves an operator with. The first of a task's two frees everything. The second
/// frees half, until it is too small to free any.
pub(crate) fn left_by_spill(operator: usize, size: u64, first_budget: u64) -> u64 {
    match operator {
        PLAIN => 0,
        _ if size > first_budget / 16 => size / 2,
        _ => size,
    }
}

fn call() -> impl Strategy<Value = Call> {
    use Call::*;
    use StorageLevel::*;
    let weighted = [
        (24, TryGrow),
        (12, Grow { blocking: true }),
        (6, Grow { blocking: false }),
        (5, Acquire { blocking: true }),
        (3, Acquire { blocking: false }),
        (6, TryAcquire),
        (2, ForceGrow),
        (14, TryShrink),
        (10, Free),
        (3, Move),
        (2, SetSpillable(true)),
        (1, SetSpillable(false)),
        (1, Cancel),
        (2, Restart { weight: 1, limited: false }),
        (1, Restart { weight: 3, limited: false }),
        (1, Restart { weight: 1, limited: true }),
        (2, Admit),
        (2, Resize),
        (3, Usage),
        (24, Insert(MemoryOnly)),
        (10, Insert(MemoryAndDisk)),
        (2, Insert(DiskOnly)),
        (2, InsertMeasured),
        (3, InsertIfAbsent),
        (8, Get { pin: false }),
        (8, Get { pin: true }),
        (2, Peek),
        (6, Fetch),
        (2, Load { succeeds: true, blocking: true }),
        (2, Load { succeeds: true, blocking: false }),
        (1, Load { succeeds: false, blocking: true }),
        (3, Unpin),
        (2, Remove),
        (2, TryRemove),
        (1, RemoveDataset),
        (1, Clear),
        (4, Unroll),
        (2, Commit),
        (1, Abandon),
    ];
    select(weighted.into_iter().flat_map(|(weight, call)| vec![call; weight]).collect::<Vec<_>>())
}

fn size() -> impl Strategy<Value = Size> {
    let boundary = select(&[Boundary::Free, Boundary::Cap, Boundary::Unprotected, Boundary::Held]);
    prop_oneof![
        12 => (1..4_u64).prop_map(Size::Exactly),
        24 => (1..64_u64).prop_map(Size::Part),
        8 => (1..512_u64).prop_map(Size::Part),
        12 => (boundary, -1..=1_i64).prop_map(|(boundary, off)| Size::Near(boundary, off)),
        1 => select(&[0, u64::MAX]).prop_map(Size::Exactly),
    ]
}

pub(crate) fn script(rules: Rules, order: Order) -> impl Strategy<Value = (Setup, Vec<Step>)> {
    let setup = (select(&[1 << 20, 1000, 30, 1 << 46]), select(&[0.5, 0.0, 0.3])).prop_map(
        move |(budget, storage_fraction)| Setup { rules, order, budget, storage_fraction },
    );
    let at = (0..TASKS, 0..OPERATORS, 0..CACHES, 0..KEYS)
        .prop_map(|(task, operator, cache, key)| At { task, operator, cache, key });
    let run = (call(), at.clone(), size(), select(&[1, 1, 1, 2, 4]))
        .prop_map(|(call, at, size, count)| vec![Step { call, at, size }; count]);
    // A new reservation gets a lease with its second grow, and keeps it for the calls that follow.
    let leasing = (at, 1..8_u64).prop_map(|(at, part)| {
        let (at, size) = (At { operator: at.operator % PLAIN, ..at }, Size::Part(part));
        [Call::Renew, Call::TryGrow, Call::TryGrow, Call::TryGrow]
            .map(|call| Step { call, at, size })
            .to_vec()
    });
    let runs = prop::collection::vec(prop_oneof![7 => run, 1 => leasing], 1..200);
    (setup, runs.prop_map(|runs| runs.concat()))
}
