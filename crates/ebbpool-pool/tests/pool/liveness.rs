//! Random histories of real requests on one thread. The queue's own tests check its rules; these
//! check what needs the whole pool: that no request waits beside an idle operator that could spill,
//! and that every wait ends once the running holders have let go.

use std::sync::Arc;

use ebbpool_policy::{Elastic, Policy, Static};
use ebbpool_pool::{Reservation, Spillable, Task};
use fastrand::Rng;

use crate::support::{Call, Checked, Operator, Shelf, impatient, pool_with, sorter, unified};

/// What a call hands back when it ends.
#[derive(Debug)]
enum Actor {
    Plain(Reservation),
    Sorter(Spillable<Operator>),
    Nobody,
}

struct World {
    /// Oldest first.
    calls: Vec<Call<'static, Actor>>,
    idle: Vec<Actor>,
    shelves: [Arc<Shelf>; 2],
    random: Rng,
    pool: Checked,
}

impl World {
    fn step(&mut self) {
        let bytes = self.random.u64(1..=8) * [7, 50][self.random.usize(..2)];
        let shelf = &self.shelves[self.random.usize(..2)];
        match self.random.u8(..20) {
            // A queue of more than 32 is partly left to the timer.
            0..4 if self.calls.len() + self.idle.len() < 24 => self.arrive(bytes),
            4..15 if !self.idle.is_empty() => {
                let actor = self.idle.swap_remove(self.random.usize(..self.idle.len()));
                self.act(actor, bytes);
            }
            15 if self.random.bool() => drop(shelf.load(bytes)),
            15 => drop(shelf.put(bytes)),
            16 => shelf.pin(),
            17 => shelf.unpin(),
            18 if shelf.account.held() > 0 => shelf.remove_oldest(),
            19 if !self.calls.is_empty() => {
                drop(self.calls.remove(self.random.usize(..self.calls.len())))
            }
            _ => {}
        }
    }

    fn arrive(&mut self, bytes: u64) {
        let builder = self.pool.task_builder("query").weight(self.random.u16(1..=2));
        if self.random.u8(..8) > 0 {
            return self.join(&builder.build());
        }
        self.calls.push(Call::started(async move {
            let task = builder.admit(bytes).await;
            task.map_or(Actor::Nobody, |task| Actor::Plain(task.reservation("plain")))
        }));
    }

    fn join(&mut self, task: &Task) {
        self.idle.push(match self.random.u8(..4) {
            0 => Actor::Sorter(sorter(task, "sort", 0)),
            kind => {
                let mut memory = task.reservation("plain");
                memory.set_spillable(kind == 1);
                Actor::Plain(memory)
            }
        });
    }

    fn act(&mut self, actor: Actor, bytes: u64) {
        match (actor, self.random.u8(..12)) {
            (_, 0) | (Actor::Nobody, _) => {}
            (Actor::Sorter(mut sort), _) => self.calls.push(Call::started(async move {
                drop(sort.grow_async(bytes).await);
                Actor::Sorter(sort)
            })),
            (Actor::Plain(mut memory), choice @ 1..6) => {
                match choice {
                    1 => self.join(&memory.task()),
                    2 => memory.force_grow(bytes / 4).unwrap(),
                    3 => drop(memory.try_grow(bytes)),
                    _ => memory.shrink(bytes.min(memory.size())),
                }
                self.idle.push(Actor::Plain(memory));
            }
            (Actor::Plain(mut memory), choice) => self.calls.push(Call::started(async move {
                match choice {
                    6..8 => drop(memory.acquire_async(bytes).await),
                    _ => drop(memory.grow_async(bytes).await),
                }
                Actor::Plain(memory)
            })),
        }
    }

    /// Polls until nobody is awake.
    fn run(&mut self) {
        for _ in 0..10_000 {
            let Some(call) = self.calls.iter().position(Call::is_woken) else { return };
            if let Some(actor) = self.calls[call].run() {
                self.calls.remove(call);
                self.idle.push(actor);
            }
        }
        panic!("the waiters keep waking each other");
    }
}

fn check(policy: impl Policy + Clone) {
    for seed in 0..400 {
        let is_impatient = seed % 2 == 0;
        let pool =
            if is_impatient { impatient(policy.clone()) } else { pool_with(1000, policy.clone()) };
        let shelves = [(); 2].map(|()| Shelf::new(&pool, "cache", &[]));
        let mut world = World {
            calls: Vec::new(),
            idle: Vec::new(),
            shelves,
            random: Rng::with_seed(seed),
            pool,
        };
        for step in 0..150 {
            world.step();
            world.run();
            let can_spill = |actor: &Actor| matches!(actor, Actor::Sorter(sort) if sort.size() > 0);
            let waits_in_vain = !world.calls.is_empty() && world.idle.iter().any(can_spill);
            assert!(!(is_impatient && waits_in_vain), "seed {seed}, step {step}");
        }
        world.shelves.iter().for_each(|shelf| shelf.unpin());
        world.run();
        while !world.idle.is_empty() {
            world.idle.clear();
            world.run();
        }
        assert!(world.calls.is_empty(), "seed {seed}: {}", world.pool.snapshot());
    }
}

#[test]
fn no_wait_is_pointless_under_unified() {
    check(unified(0.3));
}

#[test]
fn no_wait_is_pointless_under_elastic() {
    check(Elastic::default());
}

#[test]
fn no_wait_is_pointless_under_static() {
    check(Static::new(700, 300, 0));
}
