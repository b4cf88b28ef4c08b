//! The rules, worked out afresh from the policy's terms and without `Need`.

use ebbpool_policy::Load;

use super::world::{Request, World};
use crate::need::Call;
use crate::wait_queue::{State, Ticket};

/// Whether `request` could return if tasks held `execution` and `kept` free bytes were not its to
/// take, with `pinned` bytes of the cache pinned.
fn fits(world: &World, request: &Request, execution: u64, kept: u64, pinned: u64) -> bool {
    let (task, want) = (world.tasks[request.task].get(), request.want);
    let weight = if want.call == Call::Admit { task.weight } else { world.load().weight };
    // Blocks that are not pinned have paid what debt they can.
    let storage = world.storage.min(world.region().saturating_sub(execution).max(pinned));
    let borrowed = world.queue.loans.clone().owed_by_storage(storage);
    let load = Load { execution, weight, storage: storage - borrowed, ..world.load() };
    let mut claim = want.claim;
    claim.last_resort = true;
    let terms = world.rules.policy().terms(&load, &claim);
    // Caps and floors are those of today.
    let today = world.storage - world.queue.loans.clone().owed_by_storage(world.storage);
    let today = world.rules.policy().terms(&Load { storage: today, ..load }, &claim);
    let cap = today.cap.max(task.guarantee).min(task.limit);

    let free = i128::from(world.region()) - i128::from(execution + storage);
    let protected = if free < 0 { 0 } else { terms.protected.min(load.storage) };
    let (unprotected, unpinned) = (storage - protected, storage - pinned);
    let mut evictable = i128::from(unprotected.min(unpinned));
    let mut least = claim.bytes;
    let (prepaid, free) = (task.charge() - task.held, free - i128::from(kept));
    let below_limit = i128::from(terms.execution_limit) - i128::from(execution);
    if want.call == Call::Acquire {
        least = least.min(today.floor.min(cap).saturating_sub(task.held));
        // It evicts for all that it asks, or not at all.
        let asked = i128::from(claim.bytes.saturating_sub(prepaid)).min(below_limit);
        if (asked - free).min(unprotected.into()) > unpinned.into() {
            evictable = 0;
        }
    } else {
        assert!(task.held + least <= cap || request.is_woken, "it sleeps over its cap\n{world:?}");
    }
    least <= prepaid || i128::from(least - prepaid) <= (free + evictable).min(below_limit)
}

/// What each task is charged, with what is set aside for its served requests.
fn charges(world: &World) -> Vec<u64> {
    let mut charges: Vec<_> = world.tasks.iter().map(|task| task.get().charge()).collect();
    world.requests.iter().for_each(|it| charges[it.task] += world.queue.earmarks.get(it.ticket));
    charges
}

fn oldest_unserved(world: &World) -> Option<&Request> {
    let first = world.queue.line.first();
    world.requests.iter().find(|request| Some(&request.ticket) == first)
}

pub(super) fn note_low_water(world: &mut World) {
    let oldest = oldest_unserved(world).map(|request| request.ticket);
    // A dispatch that makes a waiter the oldest may already serve others ahead of it.
    let held = world.tasks.iter().map(|task| task.get().charge());
    let is_new = std::mem::replace(&mut world.low_water.0, oldest) != oldest;
    for (low, held) in world.low_water.1.iter_mut().zip(held) {
        *low = if is_new { held } else { held.min(*low) };
    }
}

pub(super) fn check_nobody_sleeps_who_could_be_served(world: &World) {
    let execution = charges(world).iter().sum();
    for request in world.requests.iter().filter(|request| !request.is_woken) {
        assert!(matches!(world.state(request), State::Asleep(_)), "nobody woke it\n{world:?}");
        let oldest = oldest_unserved(world).expect("a sleeper is in line");
        assert!(oldest.ticket <= request.ticket);
        let heir = world
            .requests
            .iter()
            .find(|it| Some(it.ticket) == world.queue.heir.map(|heir| heir.ticket));
        let is_first = |first: &Request| first.ticket == request.ticket;
        let mut kept = 0;
        let goes_first =
            heir.is_some_and(is_first) && world.queue.heir.is_some_and(|it| it.goes_first);
        if !is_first(oldest) && !goes_first {
            let heir = heir.filter(|heir| !is_first(heir));
            // Rule 2: it gives way if only what was granted ahead of the oldest keeps that one or its
            // heir waiting. The queue does not see pins, so it takes every block to be evictable.
            let unlent = world.low_water.1.iter().sum();
            let recalls =
                |it: &Request| (unlent < execution || it.is_woken) && fits(world, it, unlent, 0, 0);
            if recalls(oldest) || heir.is_some_and(recalls) {
                continue;
            }
            // Rule 1: it leaves them what they have been woken to evict for, and if its task holds
            // nothing, the free bytes that the oldest asks for.
            let woken = [oldest].into_iter().chain(heir).filter(|first| first.is_woken);
            kept = woken.map(|first| first.want.claim.bytes).sum();
            let lacks_unpins = !oldest.is_woken && fits(world, oldest, execution, 0, 0);
            if world.tasks[request.task].get().charge() == 0 && !lacks_unpins {
                let spare = world.region().saturating_sub(execution + world.storage);
                kept += oldest.want.claim.bytes.min(spare);
            }
        }
        let fits = fits(world, request, execution, kept, world.pinned);
        assert!(!fits, "{:?} sleeps although it fits\n{world:?}", request.ticket);
    }
}

/// The sleepers that cannot be served in any order, even if every running holder lets go of all but
/// `idle` bytes and every block is unpinned. `with_told` counts those that have been told so as sleepers still.
pub(super) fn deadlocked(world: &World, with_told: bool, idle: u64) -> Vec<Ticket> {
    let sleeps = |request: &&Request| match world.state(request) {
        State::Asleep(_) => true,
        State::Deadlocked => with_told,
        State::Awake | State::Served => false,
    };
    let mut left: Vec<_> = world.requests.iter().filter(sleeps).collect();
    let mut held: Vec<_> = world.tasks.iter().map(|task| task.get().charge()).collect();
    for (task, held) in held.iter_mut().enumerate() {
        // A task that has been told will let go.
        let is_told =
            |it: &Request| it.task == task && matches!(world.state(it), State::Deadlocked);
        if left.iter().all(|it| it.task != task)
            || (!with_told && world.requests.iter().any(is_told))
        {
            *held = 0;
        }
    }
    while let Some(at) =
        left.iter().position(|it| fits(world, it, idle + held.iter().sum::<u64>(), 0, 0))
    {
        let task = left.remove(at).task;
        if left.iter().all(|request| request.task != task) {
            held[task] = 0;
        }
    }
    left.iter().map(|request| request.ticket).collect()
}
