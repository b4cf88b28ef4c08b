//! Random histories on one thread. Waiters must come to rest, and the oldest must never be asleep
//! when it would get anywhere by looking again.

use std::sync::Arc;

use ebbpool_policy::{Elastic, Policy, Static};
use ebbpool_pool::{Reservation, Spillable, Task};
use fastrand::Rng;

use crate::support::{Call, Checked, Operator, Shelf, pool_with, sorter, unified};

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
            0..4 => self.arrive(bytes),
            4..15 if !self.idle.is_empty() => {
                let actor = self.idle.swap_remove(self.random.usize(..self.idle.len()));
                self.act(actor, bytes);
            }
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
    for seed in 0..200 {
        let pool = pool_with(1000, policy.clone());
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
            // A resize makes every waiter look again. In debt it would also evict.
            if step % 5 == 0 && world.pool.usage().debt == 0 && !world.calls.is_empty() {
                world.pool.resize(1000).unwrap();
                let overlooked = world.calls[0].run();
                assert!(overlooked.is_none(), "seed {seed}, step {step}: {overlooked:?}");
                world.run();
            }
        }
    }
}

#[test]
fn the_oldest_waiter_is_never_overlooked_under_unified() {
    check(unified(0.3));
}

#[test]
fn the_oldest_waiter_is_never_overlooked_under_elastic() {
    check(Elastic::default());
}

#[test]
fn the_oldest_waiter_is_never_overlooked_under_static() {
    check(Static::new(700, 300, 0));
}
