//! A pool on one thread, with plain numbers for the ledger and the tasks, around the real queue.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use ebbpool_policy::{Layout, Load, Policy};

use super::oracle;
use crate::need::{Call, PoolFigures, TaskFigures, Want};
use crate::rules::Rules;
use crate::wait_queue::{Awaited, Member, Sleep, State, Ticket, WaitQueue};

pub(super) const BUDGET: u64 = 1000;

type Task = Rc<Cell<TaskFigures>>;

impl Member for Task {
    fn task(&self) -> TaskFigures {
        self.get()
    }

    fn is_impatient(&self) -> bool {
        false
    }

    fn awaited(&self, _: bool) -> Vec<Awaited> {
        Vec::new()
    }
}

#[derive(Debug)]
pub(super) struct Request {
    pub(super) ticket: Ticket,
    pub(super) task: usize,
    pub(super) want: Want,
    /// A future that is kept but not polled stays woken.
    pub(super) is_polled: bool,
    pub(super) is_woken: bool,
}

pub(super) struct World {
    seed: u64,
    pub(super) rules: Rc<Rules>,
    pub(super) layout: Layout,
    pub(super) tasks: Vec<Task>,
    /// Oldest first.
    pub(super) requests: Vec<Request>,
    pub(super) storage: u64,
    pub(super) pinned: u64,
    pub(super) queue: WaitQueue<Task>,
    /// The oldest request that is short, and the least that each task has had since it was.
    pub(super) low_water: (Option<Ticket>, Vec<u64>),
    pub(super) sleeps: u64,
    pub(super) deadlocks: u64,
}

impl World {
    pub(super) fn new(seed: u64, policy: impl Policy, tasks: usize) -> Self {
        let (layout, rules) = (policy.layout(BUDGET), Rc::new(Rules::new(Box::new(policy))));
        let (requests, storage, pinned, low_water, sleeps, deadlocks) = Default::default();
        let queue = WaitQueue::new();
        let mut world = Self {
            seed,
            rules,
            layout,
            tasks: Vec::new(),
            requests,
            storage,
            pinned,
            queue,
            low_water,
            sleeps,
            deadlocks,
        };
        (0..tasks).for_each(|_| _ = world.add_task());
        world
    }

    pub(super) fn add_task(&mut self) -> usize {
        let id = self.tasks.len() as u64;
        let weight = if id % 4 == 3 { 2 } else { 1 };
        let limit = if id == 2 { 400 } else { u64::MAX };
        let task = TaskFigures { id, weight, is_counted: false, limit, guarantee: 0, held: 0 };
        self.tasks.push(Rc::new(Cell::new(task)));
        self.low_water.1.push(0);
        self.tasks.len() - 1
    }

    pub(super) fn region(&self) -> u64 {
        self.layout.execution
    }

    pub(super) fn held(&self, task: usize) -> u64 {
        self.tasks[task].get().held
    }

    pub(super) fn is_running(&self, task: usize) -> bool {
        self.requests.iter().all(|request| request.task != task)
    }

    pub(super) fn is_new(&self, task: usize) -> bool {
        self.is_running(task) && self.tasks[task].get().charge() == 0
    }

    pub(super) fn state(&self, request: &Request) -> State {
        self.queue.waiters[&request.ticket].state
    }

    pub(super) fn load(&self) -> Load {
        let tasks = self.tasks.iter().map(|task| task.get());
        let execution = tasks.clone().map(|task| task.charge()).sum();
        let weight = tasks.filter(|task| task.is_counted).map(|task| task.weight).sum();
        Load { layout: self.layout, execution, storage: self.storage, weight }
    }

    pub(super) fn free(&self) -> i128 {
        i128::from(self.region()) - i128::from(self.load().execution + self.storage)
    }

    pub(super) fn ask(&mut self, task: usize, call: Call, bytes: u64, spillable: bool) {
        if self.requests.iter().any(|it| it.task == task && it.want.call == Call::Admit) {
            return;
        }
        let mut claim = self.tasks[task].get().claim(bytes);
        (claim.spillable, claim.reserved) = (spillable, self.held(task));
        let want = Want::new(call, claim);
        if self.decide(None, task, want).is_some() && call.may_wait() {
            let ticket = self.queue.enqueue(want, |_| self.tasks[task].clone());
            self.requests.push(Request { ticket, task, want, is_polled: true, is_woken: true });
        }
        self.dispatch();
    }

    pub(super) fn release(&mut self, task: usize, bytes: u64) {
        self.change(task, None, |task| task.held -= bytes);
        self.dispatch();
    }

    pub(super) fn end(&mut self, task: usize) {
        self.change(task, None, |task| (task.held, task.guarantee) = (0, 0));
        self.dispatch();
    }

    pub(super) fn force_grow(&mut self, task: usize, bytes: u64) {
        if self.requests.iter().all(|it| it.task != task || it.want.call != Call::Admit) {
            self.change(task, None, |task| task.held += bytes);
            self.unpin(0);
        }
    }

    pub(super) fn resize(&mut self, budget: u64) {
        self.layout = self.rules.policy().layout(budget);
        self.unpin(0);
    }

    /// Stores a pinned block in free memory. Split regions leave storage out of the queue's sight.
    pub(super) fn store(&mut self, bytes: u64, is_load: bool) {
        let rules = self.rules.clone();
        let pool = self.figures(&rules);
        let has_room = |world: &mut Self, borrows| {
            pool.free - i128::from(world.queue.kept_from_storage(&pool, borrows)) >= bytes.into()
        };
        let is_surplus = has_room(self, false);
        if self.layout.shared && (is_surplus || (is_load && has_room(self, true))) {
            if !is_surplus {
                self.queue.note_load(&pool);
            }
            (self.storage, self.pinned) = (self.storage + bytes, self.pinned + bytes);
        }
        self.dispatch();
    }

    /// Also pays what debt it can.
    pub(super) fn unpin(&mut self, bytes: u64) {
        self.pinned = self.pinned.saturating_sub(bytes);
        self.storage -= u64::try_from(-self.free()).unwrap_or(0).min(self.storage - self.pinned);
        if bytes > 0 {
            self.queue.note_unpin();
        }
        self.dispatch();
    }

    pub(super) fn remove_blocks(&mut self, bytes: u64) {
        self.storage = self.storage.saturating_sub(bytes);
        self.pinned = self.pinned.min(self.storage);
        self.dispatch();
    }

    pub(super) fn toggle_polling(&mut self, request: usize) {
        self.requests[request].is_polled ^= true;
    }

    pub(super) fn withdraw(&mut self, request: usize) {
        self.queue.remove(self.requests.remove(request).ticket);
        self.dispatch();
    }

    pub(super) fn wait_long(&mut self, request: usize) {
        let ticket = self.requests[request].ticket;
        self.queue.note_long_wait(ticket);
        self.low_water.0.take_if(|oldest| *oldest == ticket);
        self.dispatch();
    }

    /// Polls until all is quiet.
    pub(super) fn run(&mut self) {
        for _ in 0..1000 {
            // The youngest first, which is the order least fair to the others.
            let Some(at) = self.requests.iter().rposition(|it| it.is_woken && it.is_polled) else {
                return;
            };
            let Request { ticket, task, want, .. } = self.requests[at];
            self.requests[at].is_woken = false;
            let is_deadlocked = self.queue.resume(ticket, want);
            match self.decide(Some(ticket), task, want).filter(|_| !is_deadlocked) {
                Some(want) => {
                    let unpins = self.queue.unpins();
                    self.queue.resume(ticket, want);
                    self.queue.sleep(
                        ticket,
                        Sleep { thread: None, excess: 0, awaits_floor: false, unpins },
                    );
                    self.sleeps += 1;
                    self.dispatch();
                }
                None => self.withdraw(at),
            }
        }
        panic!("the waiters keep waking each other\n{self:?}");
    }

    /// What the engine does, with nobody to spill. Returns the want to sleep with, if it has to.
    fn decide(&mut self, ticket: Option<Ticket>, task: usize, mut want: Want) -> Option<Want> {
        let (rules, mut in_hand) = (self.rules.clone(), 0);
        loop {
            let pool = self.figures(&rules).after_granting(in_hand);
            let need = self.queue.need((ticket, &want), &self.tasks[task].get(), &pool, in_hand);
            if need.eviction() > self.storage - self.pinned {
                want.evictable = self.storage - self.pinned;
            } else if need.eviction() > 0 {
                (self.storage, in_hand) =
                    (self.storage - need.eviction(), in_hand + need.eviction());
            } else if let Some(bytes) = need.grant() {
                let was_in_debt = self.free() < 0;
                ticket.inspect(|&ticket| drop(self.queue.remove(ticket)));
                self.change(task, ticket, |task| match want.call {
                    Call::Admit => task.guarantee = bytes,
                    _ => task.held += bytes,
                });
                assert!(was_in_debt || self.free() >= 0, "a grant passes the budget\n{self:?}");
                return None;
            } else if need.excess > 0 {
                return None;
            } else if std::mem::replace(&mut want.claim.last_resort, true) {
                return Some(want);
            }
        }
    }

    fn change(
        &mut self,
        task: usize,
        ticket: Option<Ticket>,
        change: impl FnOnce(&mut TaskFigures),
    ) {
        let (old, mut new) = (self.tasks[task].get(), self.tasks[task].get());
        change(&mut new);
        self.tasks[task].set(new);
        match new.charge().checked_sub(old.charge()) {
            Some(granted) => self.queue.note_grant(ticket, new.id, granted),
            None => self.queue.note_release(new.id, old.charge() - new.charge()),
        }
    }

    fn dispatch(&mut self) {
        for (number, task) in self.tasks.iter().enumerate() {
            let waits =
                self.requests.iter().any(|it| it.task == number && it.want.call != Call::Admit);
            task.set(TaskFigures { is_counted: waits || task.get().charge() > 0, ..task.get() });
        }
        let told = |world: &Self| -> Vec<Ticket> {
            let told =
                world.requests.iter().filter(|it| matches!(world.state(it), State::Deadlocked));
            told.map(|request| request.ticket).collect()
        };
        let (rules, told_before) = (self.rules.clone(), told(self));
        if !self.queue.dispatch(&self.figures(&rules)) {
            // The engine leaves this to the timer.
            self.queue.owe_scan();
            assert!(self.queue.dispatch(&self.figures(&rules)));
        }
        for ticket in std::mem::take(&mut self.queue.woken) {
            self.requests
                .iter_mut()
                .filter(|it| it.ticket == ticket)
                .for_each(|it| it.is_woken = true);
        }
        for ticket in told(self).into_iter().filter(|ticket| !told_before.contains(ticket)) {
            assert!(
                oracle::deadlocked(self, true, 0).contains(&ticket),
                "a false deadlock\n{self:?}"
            );
            self.deadlocks += 1;
        }
        oracle::note_low_water(self);
    }

    fn figures<'a>(&self, rules: &'a Rules) -> PoolFigures<'a> {
        PoolFigures { rules, load: self.load(), free: self.free(), evicting: 0, borrowed: 0 }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "seed {}: {:?}, {} pinned", self.seed, self.load(), self.pinned)?;
        let held: Vec<_> = self.tasks.iter().map(|task| task.get().charge()).collect();
        writeln!(f, "tasks hold {held:?}, and the heir is {:?}", self.queue.heir)?;
        self.requests.iter().try_for_each(|request @ Request { ticket, task, want, .. }| {
            let (call, bytes, spillable) = (want.call, want.claim.bytes, want.claim.spillable);
            let state = self.state(request);
            writeln!(f, "{ticket:?} of {task}: {call:?} {bytes}, spillable: {spillable}; {state:?}")
        })
    }
}
