//! Random histories of the queue, with no threads or clock, checked against the rules as
//! docs/waking.md states them.

mod oracle;
mod world;

use ebbpool_policy::{Elastic, Policy, Static, Unified};
use fastrand::Rng;

use self::world::{BUDGET, World};
use crate::need::Call;

const SEEDS: u64 = 2000;

/// Does one thing at random, and checks the quiet point that follows.
fn step(world: &mut World, random: &mut Rng) {
    let task = random.usize(..world.tasks.len());
    let bytes = random.u64(1..=9) * [1, 11, 60][random.usize(..3)];
    match random.u8(..24) {
        0..7 => world.ask(task, Call::Grow, bytes, random.u8(..4) == 0),
        7..9 => world.ask(task, Call::Acquire, bytes, false),
        9 => world.ask(task, Call::TryGrow, bytes, false),
        10 if world.is_new(task) => world.ask(task, Call::Admit, bytes, false),
        // The first task never lets go of its last byte.
        11..15 => {
            world.release(task, bytes.min(world.held(task).saturating_sub((task == 0).into())))
        }
        15 if task > 0 => world.end(task),
        16 => world.force_grow(task, bytes / 2),
        17 => world.resize(BUDGET - random.u64(..3) * 150),
        18 => world.store(bytes, random.bool()),
        19 => world.unpin(bytes),
        20 => world.remove_blocks(bytes),
        _ if world.requests.is_empty() => {}
        21 => world.toggle_polling(random.usize(..world.requests.len())),
        22 => world.withdraw(random.usize(..world.requests.len())),
        _ => world.wait_long(random.usize(..world.requests.len())),
    }
    world.run();
    oracle::check_nobody_sleeps_who_could_be_served(world);
    assert!(oracle::deadlocked(world, false, 0).is_empty(), "a deadlock is unreported\n{world:?}");
}

/// Ends the history with tasks that take turns for ever, each growing before the last lets go.
/// Everybody who waits, and one more request for nearly the whole budget, has to get an answer.
fn overtake(world: &mut World, random: &mut Rng) {
    world.requests.iter_mut().for_each(|request| request.is_polled = true);
    world.resize(BUDGET);
    world.unpin(u64::MAX);
    let large = world.add_task();
    let rivals = [(); 4].map(|()| world.add_task());
    let (keeps_a_byte, step) = (random.bool(), random.u64(20..300));
    for rival in rivals {
        world.force_grow(rival, keeps_a_byte.into());
    }
    world.force_grow(rivals[0], 200);
    let call = [Call::Grow, Call::Acquire, Call::Admit][random.usize(..3)];
    let protected = world.storage.min(world.layout.protected);
    world.ask(large, call, (world.region() - protected) * 9 / 10, false);
    let last = world.requests.last().map(|request| request.ticket);
    for round in 0..1000_usize {
        if world.requests.first().is_none_or(|oldest| Some(oldest.ticket) > last) {
            return;
        }
        // The engine does so each time that a wait has doubled.
        if round.is_power_of_two() {
            world.wait_long(0);
        }
        // Each grows in two steps, so it may be caught halfway.
        let rival = |turn: usize| rivals[(round + turn) % rivals.len()];
        for next in [rival(2), rival(1)] {
            if world.is_running(next) && world.held(next) < 300 {
                world.ask(next, Call::Grow, step, false);
            }
        }
        world.store(20, true);
        if world.is_running(rival(0)) {
            // A waiter that needs those very bytes is not being overtaken, so it gets them.
            let keeps = keeps_a_byte && oracle::deadlocked(world, false, 4).is_empty();
            world.release(rival(0), world.held(rival(0)).saturating_sub(keeps.into()));
        }
        world.unpin(u64::MAX);
        // The other tasks finish, once they have what they asked for.
        for task in (0..=large).filter(|&task| world.is_running(task)).collect::<Vec<_>>() {
            world.end(task);
        }
        world.run();
        oracle::check_nobody_sleeps_who_could_be_served(world);
    }
    panic!("a waiter is overtaken for ever\n{world:?}");
}

/// Returns how many deadlocks there were.
fn check(policy: impl Policy + Clone) -> u64 {
    let (mut sleeps, mut deadlocks) = (0, 0);
    for seed in 0..SEEDS {
        let mut random = Rng::with_seed(seed);
        let mut world = World::new(seed, policy.clone(), random.usize(2..7));
        world.force_grow(0, 1);
        (0..120).for_each(|_| step(&mut world, &mut random));
        overtake(&mut world, &mut random);
        (sleeps, deadlocks) = (sleeps + world.sleeps, deadlocks + world.deadlocks);
    }
    assert!(sleeps > SEEDS, "only {sleeps} requests slept");
    deadlocks
}

#[test]
fn the_rules_hold_under_unified() {
    check(Unified::new(0.3).unwrap());
}

#[test]
fn the_rules_hold_under_elastic() {
    // The other policies keep tasks to shares that fit together, so those rarely deadlock.
    assert!(check(Elastic::default()) > SEEDS);
}

#[test]
fn the_rules_hold_under_static() {
    check(Static::new(700, 300, 0));
}
