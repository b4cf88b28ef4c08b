//! What one task holds, and whether it counts as active. Everything here is lock-free.
//!
//! A grant takes from the ledger and then adds to the task; a release goes the other way round.
//! In between, the bytes belong to nobody and count as used, so the budget is never exceeded.
//!
//! A task's word and the pool's total weight cannot change in one step. So the thread that turns a
//! task active or idle also sets `RECOUNTING`, and alone adjusts the total until it has cleared that
//! flag, however often siblings turn the task meanwhile. A task is never counted twice, and no
//! thread waits to change the word.

use ebbpool_policy::Load;
use ebbpool_sync::atomic::AtomicU64;
use ebbpool_sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::ledger::{Free, Ledger, MAX_BUDGET, Side, Take};
use crate::need::TaskFigures;

/// A reason, other than bytes, for a task to count as active.
#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// One of its requests is in the queue.
    Waiting = 1,
    /// An `acquire` granted it nothing. Cleared by a grant, or by a shrink that leaves it empty.
    Registered = 2,
    /// It is charged for at least its guarantee, from admission until it ends.
    Admitted = 4,
}

/// The pool's total weight may not match this word yet.
const RECOUNTING: u64 = 8;
/// Below this are the flags. From here up are the bytes held, lease credit included.
const SHIFT: u32 = 4;

/// What a grant adds to a task.
#[derive(Clone, Copy)]
pub(crate) enum Grant {
    /// These bytes, unless the task would then hold more than `cap`.
    Bytes {
        bytes: u64,
        cap: u64,
    },
    Flag(Flag),
}

/// The outcome of a grant or a release, which the caller has to follow up.
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct Change {
    /// What the task holds now.
    pub(crate) held: u64,
    /// The bytes that it took from the pool, or gave back.
    pub(crate) moved: u64,
    /// The ledger's alerts, read after the change.
    pub(crate) alerts: Free,
    /// Whether this call raised the total weight, which lowers every cap. A release does so when
    /// a sibling makes the task active again and leaves the counting to it.
    pub(crate) weight_rose: bool,
}

/// The pool's figures and a task's, read together.
pub(crate) struct View {
    pub(crate) load: Load,
    pub(crate) free: Free,
    pub(crate) task: TaskFigures,
    /// If not, a sibling was recounting, and the task's caps may look lower than they are.
    pub(crate) is_exact: bool,
}

pub(crate) struct TaskCounter {
    /// The task's threads race on this word, so that two cannot pass a cap together.
    word: AtomicU64,
    /// How often its weight has been added to the total or taken off.
    recounts: AtomicU64,
    id: u64,
    weight: u64,
    limit: u64,
    guarantee: u64,
}

impl TaskCounter {
    /// The guarantee takes effect with [`Flag::Admitted`].
    #[inline]
    pub(crate) fn new(id: u64, weight: u64, limit: u64, guarantee: u64) -> Self {
        Self { word: AtomicU64::new(0), recounts: AtomicU64::new(0), id, weight, limit, guarantee }
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    #[inline]
    pub(crate) fn weight(&self) -> u64 {
        self.weight
    }

    #[inline]
    pub(crate) fn figures(&self) -> TaskFigures {
        self.figures_of(self.word.load(Acquire))
    }

    /// [`figures`](Self::figures), also ordered against every change to the task.
    pub(crate) fn synchronize(&self) -> TaskFigures {
        self.figures_of(self.word.fetch_add(0, AcqRel))
    }

    #[inline]
    pub(crate) fn has(&self, flag: Flag) -> bool {
        self.word.load(Acquire) & flag as u64 != 0
    }

    #[inline]
    pub(crate) fn view(&self, ledger: &Ledger) -> View {
        // As in a sequence lock: a recount that overlaps these loads shows in one of them.
        let recounts = self.recounts.load(Acquire);
        let word = self.word.load(Acquire);
        let (load, free) = ledger.load();
        let is_exact = (word | self.word.load(Acquire)) & RECOUNTING == 0
            && self.recounts.load(Relaxed) == recounts;
        let task = TaskFigures { is_counted: is_exact && is_active(word), ..self.figures_of(word) };
        View { load, free, task, is_exact }
    }

    /// Pays for `grant` out of `in_hand` and then out of free memory. `in_hand` are bytes that are
    /// neither free nor granted. The caller has to free what is left there, also after `None`.
    #[inline]
    pub(crate) fn grant(
        &self,
        ledger: &Ledger,
        grant: Grant,
        take: Take,
        in_hand: &mut u64,
    ) -> Option<Change> {
        let mut old = self.word.load(Acquire);
        loop {
            let new = match grant {
                Grant::Flag(flag) => old | flag as u64,
                Grant::Bytes { bytes, cap } => {
                    let room = cap.min(MAX_BUDGET).saturating_sub(old >> SHIFT);
                    (bytes <= room)
                        .then(|| (old & !(Flag::Registered as u64)) + (bytes << SHIFT))?
                }
            };
            let price = self.figures_of(new).charge() - self.figures_of(old).charge();
            if price > *in_hand {
                ledger.take(Side::Execution, price - *in_hand, take).then_some(())?;
                *in_hand = price;
            }
            match self.replace(ledger, old, new) {
                Ok(weight_rose) => {
                    *in_hand -= price;
                    // If every cap has just fallen, a lease that is opening or a request that is
                    // about to sleep sees our weight, or else we see its alert.
                    let alerts = if weight_rose {
                        ledger.synchronize()
                    } else {
                        ledger.free(Side::Execution)
                    };
                    return Some(Change { held: new >> SHIFT, moved: price, alerts, weight_rose });
                }
                Err(current) => old = current,
            }
        }
    }

    #[inline]
    pub(crate) fn release(&self, ledger: &Ledger, bytes: u64) -> Change {
        self.reduce(ledger, |word| match word - (bytes << SHIFT) {
            empty if empty >> SHIFT == 0 => empty & !(Flag::Registered as u64),
            word => word,
        })
    }

    pub(crate) fn clear(&self, ledger: &Ledger, flag: Flag) -> Change {
        self.reduce(ledger, |word| word & !(flag as u64))
    }

    /// Changes the word, and frees what the task is no longer charged for.
    #[inline]
    fn reduce(&self, ledger: &Ledger, change: impl Fn(u64) -> u64) -> Change {
        let mut old = self.word.load(Acquire);
        let weight_rose = loop {
            match self.replace(ledger, old, change(old)) {
                Ok(weight_rose) => break weight_rose,
                Err(current) => old = current,
            }
        };
        let new = self.figures_of(change(old));
        let moved = self.figures_of(old).charge() - new.charge();
        // Last, so that a request that joins the queue after this sees the rest, or we see it.
        Change { held: new.held, moved, alerts: ledger.give(Side::Execution, moved), weight_rose }
    }

    /// Swaps the word, or returns what it really is. `true` means that the total weight rose.
    #[inline]
    fn replace(&self, ledger: &Ledger, old: u64, new: u64) -> Result<bool, u64> {
        // `AcqRel`, so that a thread that grows after a sibling opened a lease sees that lease.
        let swap = |old, new| self.word.compare_exchange(old, new, AcqRel, Acquire);
        if is_active(old) == is_active(new) || old & RECOUNTING != 0 {
            return swap(old, new).map(|_| false);
        }
        let mut word = new | RECOUNTING;
        swap(old, word)?;

        let (mut counted, mut rose) = (is_active(old), false);
        loop {
            if counted != is_active(word) {
                counted = !counted;
                rose |= counted;
                // Both of these release, so a view that sees either also sees the flag.
                ledger.count_weight(self.weight, counted);
                self.recounts.store(self.recounts.load(Relaxed) + 1, Release);
            }
            match swap(word, word & !RECOUNTING) {
                Ok(_) => return Ok(rose),
                Err(current) => word = current,
            }
        }
    }

    #[inline]
    fn figures_of(&self, word: u64) -> TaskFigures {
        let Self { id, weight, limit, .. } = *self;
        let guarantee = if word & Flag::Admitted as u64 != 0 { self.guarantee } else { 0 };
        TaskFigures {
            id,
            weight,
            is_counted: is_active(word),
            limit,
            guarantee,
            held: word >> SHIFT,
        }
    }
}

#[inline]
fn is_active(word: u64) -> bool {
    word & !RECOUNTING != 0
}
