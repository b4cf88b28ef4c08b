//! The waiters, in order of arrival, and the bytes earmarked for them.
//!
//! Earmarked bytes stay in `free`. They are safe there because nobody takes from `free` without
//! the arbiter while anybody waits.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use ebbpool_policy::Offer;
use ebbpool_sync::Signal;
use ebbpool_sync::atomic::AtomicBool;

use crate::request::{Style, Want};
use crate::task::TaskState;

/// A place in the queue. Older places are lower.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

/// Why a waiter was taken out of the queue by somebody else.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dismissal {
    Expired,
    Cancelled,
    Deadlocked,
}

/// How the rest of the pool reaches one waiting request.
pub(crate) struct Bell {
    pub(crate) ticket: Ticket,
    pub(crate) signal: Signal,
    /// Set and read under the arbiter.
    pub(crate) dismissal: OnceLock<Dismissal>,
    /// Set when busy consumers have had their time to spill, or the deadline leaves them none.
    pub(crate) impatient: AtomicBool,
}

/// What a request would do if it looked at the pool now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outlook {
    /// Take the bytes, perhaps after evicting.
    Ready,
    /// Nothing, until this many bytes are released.
    Short(u64),
    /// Nothing, until its own task holds this many fewer.
    OverCap(u64),
}

/// What a waiter saw when it went to sleep.
#[derive(Clone, Copy)]
pub(crate) struct Sleep {
    pub(crate) outlook: Outlook,
    /// Whether only a release or an unpin can help it: no spill is pending.
    pub(crate) stuck: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Relay {
    Heard,
    /// The waiter has begun an eviction since, so what that finds is newer than the news.
    Tried,
}

pub(super) struct Waiter {
    pub(super) bell: Arc<Bell>,
    /// Not in the bell, which its ringer may still hold when the task is due to end.
    pub(super) task: Arc<TaskState>,
    pub(super) want: Want,
    /// The most that is earmarked for it.
    target: u64,
    pub(super) earmark: u64,
    /// The earmark that it fell asleep with, if that was too little to use.
    pub(super) stranded: u64,
    /// `None` from when it is roused until it next sleeps.
    pub(super) sleep: Option<Sleep>,
    /// News of an evictable block, which it has to pass on to the next `evicting` waiter.
    pub(super) relay: Option<Relay>,
    /// Whether it may ignore others' earmarks until it next sleeps, to break a deadlock.
    pub(super) jumps: bool,
}

impl Waiter {
    /// What it could have if `others` were the bytes earmarked for everybody else.
    pub(super) fn outlook(&self, others: u64) -> Outlook {
        self.want.outlook(&self.offer(others))
    }

    /// Whether it would be served if every block could be evicted, and only then.
    pub(super) fn hangs_on_pins(&self) -> bool {
        let offer = self.offer(0);
        self.want.outlook(&offer) != Outlook::Ready
            && self.want.without_pins().outlook(&offer) == Outlook::Ready
    }

    fn offer(&self, others: u64) -> Offer {
        self.want.offer(&self.task, self.task.pool.exact_view(&self.task), others, 0).0
    }
}

/// The waiters of one running task.
#[derive(Default)]
struct Party {
    tickets: BTreeSet<Ticket>,
    /// What the task was charged when one of them last went to sleep.
    charge: u64,
}

#[derive(Default)]
pub(crate) struct Queue {
    pub(super) waiters: BTreeMap<Ticket, Waiter>,
    next: Ticket,
    /// The sum of the earmarks.
    pub(super) earmarked: u64,
    /// The sum of the stranded ones.
    pub(super) stranded: u64,

    // Indexes, so that no common event has to visit every waiter.
    /// Those whose earmark is below its target.
    pub(super) hungry: BTreeSet<Ticket>,
    /// Those asleep with a full earmark or over their cap, which any change may serve, and those
    /// whose sibling has just done something that may end their wait.
    pub(super) watching: BTreeSet<Ticket>,
    /// Those who may make others spill, from when they sleep short of bytes until a dispatch finds
    /// that they no longer are. The oldest hunts for all.
    pub(super) hunters: BTreeSet<Ticket>,
    /// Those who are evicting, or whose last eviction failed.
    pub(super) evicting: BTreeSet<Ticket>,
    /// Tasks waiting to start. Nothing is earmarked for them.
    pub(super) admissions: BTreeSet<Ticket>,
    /// All the others, by the id of their task.
    parties: BTreeMap<u64, Party>,
    /// The sum of the parties' charges.
    pub(super) charged: u128,
    /// How many sleepers are stuck.
    pub(super) stuck: usize,

    /// For each unit of weight, no less than any sleeping `grow` would hold once granted.
    pub(super) cap_mark: u64,
    /// For each unit of weight, more than any sleeping `acquire` holds; 0 if there is none.
    pub(super) floor_mark: u64,
    /// The first hunter and the active weight at the last dispatch.
    pub(super) last_seen: (Option<Ticket>, u64),
}

impl Queue {
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub(super) fn tickets_of(&self, task: &TaskState) -> Vec<Ticket> {
        self.parties.get(&task.id).into_iter().flat_map(|party| &party.tickets).copied().collect()
    }

    /// Records what the task of a waiter is charged now.
    pub(super) fn note_charge(&mut self, ticket: Ticket) {
        if let Some(Waiter { task, .. }) = self.waiters.get(&ticket)
            && let Some(party) = self.parties.get_mut(&task.id)
        {
            self.charged -= u128::from(party.charge);
            party.charge = task.charge(task.holding.load());
            self.charged += u128::from(party.charge);
        }
    }

    /// What the waiting tasks are charged now.
    pub(super) fn recount(&mut self) -> u128 {
        let eldest = self.parties.values().filter_map(|party| party.tickets.first().copied());
        eldest.collect::<Vec<_>>().into_iter().for_each(|ticket| self.note_charge(ticket));
        self.charged
    }

    /// The youngest waiter whose task was charged anything.
    pub(super) fn youngest_holder(&self) -> Option<Ticket> {
        let holders = self.parties.values().filter(|party| party.charge > 0);
        holders.filter_map(|party| party.tickets.last().copied()).max()
    }

    pub(super) fn push(&mut self, task: Arc<TaskState>, want: Want) -> Arc<Bell> {
        let ticket = self.next;
        self.next.0 += 1;
        let bell = Arc::new(Bell {
            ticket,
            signal: Signal::default(),
            dismissal: OnceLock::new(),
            impatient: AtomicBool::new(false),
        });
        match want.style {
            Style::Admit => self.admissions.insert(ticket),
            _ => self.parties.entry(task.id).or_default().tickets.insert(ticket),
        };
        let waiter = Waiter {
            bell: bell.clone(),
            task,
            want,
            target: 0,
            earmark: 0,
            stranded: 0,
            sleep: None,
            relay: None,
            jumps: false,
        };
        self.waiters.insert(ticket, waiter);
        bell
    }

    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        self.set_sleep(ticket, None);
        let waiter = self.waiters.remove(&ticket)?;
        self.earmarked -= waiter.earmark;
        for index in [&mut self.hungry, &mut self.hunters, &mut self.evicting, &mut self.admissions]
        {
            index.remove(&ticket);
        }
        if let Entry::Occupied(mut party) = self.parties.entry(waiter.task.id) {
            party.get_mut().tickets.remove(&ticket);
            match party.get().tickets.first() {
                // A grant may have taken the task to its floor or its cap. If that ends the wait
                // of this sibling, the next gets a look in turn.
                Some(&sibling) => _ = self.watching.insert(sibling),
                None => self.charged -= u128::from(party.remove().charge),
            }
        }
        Some(waiter)
    }

    /// Sets the most that is earmarked for a waiter, and releases anything above it.
    pub(super) fn set_target(&mut self, ticket: Ticket, target: u64) {
        let Some(waiter) = self.waiters.get_mut(&ticket) else { return };
        let excess = waiter.earmark.saturating_sub(target);
        waiter.target = target;
        waiter.earmark -= excess;
        self.earmarked -= excess;
        if waiter.earmark < target {
            self.hungry.insert(ticket);
        } else {
            self.hungry.remove(&ticket);
        }
    }

    /// Earmarks up to `bytes` for one waiter, and returns how many.
    pub(super) fn earmark(&mut self, ticket: Ticket, bytes: u64) -> u64 {
        let Some(waiter) = self.waiters.get_mut(&ticket) else { return 0 };
        let bytes = bytes.min(waiter.target - waiter.earmark);
        waiter.earmark += bytes;
        self.earmarked += bytes;
        if waiter.earmark == waiter.target && self.hungry.remove(&ticket) && waiter.sleep.is_some()
        {
            self.watching.insert(ticket);
        }
        bytes
    }

    /// Earmarks what nobody has a claim to for the oldest waiters.
    pub(super) fn distribute(&mut self, free: u64) {
        if self.earmarked > free {
            // Debt or scratch memory has eaten into the earmarks. The oldest keep theirs.
            self.clear_earmarks();
        }
        while self.earmarked < free
            && let Some(&oldest) = self.hungry.first()
        {
            let waiter = self.waiters.get_mut(&oldest).expect("a hungry ticket is in the queue");
            if waiter.want.style == Style::Acquire {
                // Its target is its cap, which rises as tasks end.
                waiter.target =
                    waiter.target.max(waiter.want.target(&waiter.task, &waiter.offer(0)));
            }
            self.earmark(oldest, free - self.earmarked);
        }
    }

    pub(super) fn clear_earmarks(&mut self) {
        for (&ticket, waiter) in &mut self.waiters {
            waiter.stranded = 0;
            if std::mem::take(&mut waiter.earmark) > 0 {
                self.hungry.insert(ticket);
            }
        }
        (self.earmarked, self.stranded) = (0, 0);
    }

    /// Frees the stranded earmarks, for [`distribute`](Self::distribute) to hand out again.
    pub(super) fn clear_stranded(&mut self) {
        for (&ticket, waiter) in self.waiters.iter_mut().filter(|(_, waiter)| waiter.stranded > 0) {
            waiter.earmark -= std::mem::take(&mut waiter.stranded);
            self.hungry.insert(ticket);
        }
        self.earmarked -= std::mem::take(&mut self.stranded);
    }

    pub(super) fn set_sleep(&mut self, ticket: Ticket, sleep: Option<Sleep>) {
        let Some(waiter) = self.waiters.get_mut(&ticket) else { return };
        let stranded =
            if sleep.is_some() && waiter.earmark < waiter.target { waiter.earmark } else { 0 };
        self.stranded =
            self.stranded - std::mem::replace(&mut waiter.stranded, stranded) + stranded;
        if let Some(Sleep { stuck: true, .. }) = std::mem::replace(&mut waiter.sleep, sleep) {
            self.stuck -= 1;
        }
        self.watching.remove(&ticket);
        let Some(Sleep { outlook, stuck }) = sleep else { return };
        if waiter.want.style == Style::Admit {
            return;
        }
        self.stuck += usize::from(stuck);
        if waiter.want.style == Style::Grow && matches!(outlook, Outlook::Short(_)) {
            self.hunters.insert(ticket);
        } else {
            self.hunters.remove(&ticket);
        }
        let task = &waiter.task;
        let charge = task.charge(task.holding.load());
        if waiter.earmark == waiter.target || matches!(outlook, Outlook::OverCap(_)) {
            self.watching.insert(ticket);
        } else if waiter.want.style == Style::Acquire {
            self.floor_mark = self.floor_mark.max(task.per_weight(charge + waiter.earmark) + 1);
        } else {
            let granted = charge.saturating_add(waiter.want.claim.bytes);
            self.cap_mark = self.cap_mark.max(task.per_weight(granted));
        }
    }
}
