//! Every operation at once, from 64 threads and 64 async tasks, while things go wrong.
//!
//! It runs a few rounds by default. `EBBPOOL_SOAK_SECONDS` makes it go on for that long, and
//! `EBBPOOL_SOAK_SEED` picks other operations:
//!
//! ```sh
//! EBBPOOL_SOAK_SECONDS=600 cargo test --release -p ebbpool --test soak -- --nocapture
//! ```

mod blocks;
mod census;
mod mischief;
mod storage_calls;
mod task_calls;
mod worker;
mod world;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ebbpool::stats::ByteSize;
use ebbpool::{Elastic, MIB, Static, Unified};
use sysinfo::{ProcessesToUpdate, System};

use self::worker::Worker;
use self::world::World;

const THREADS: usize = 64;
const ASYNC_TASKS: usize = 64;
/// Each of the three worlds has a round in each half of the run.
const LEAST_ROUNDS: usize = 6;
/// Far longer than any call should take, even on a machine that is busy with other things.
const HANG: Duration = Duration::from_secs(120);
/// How far the allocator's own bookkeeping may raise the process's memory in the second half.
const RSS_DRIFT: u64 = 16 * MIB;

/// The calls that have returned.
static CALLS: AtomicU64 = AtomicU64::new(0);
/// Set by the panic hook, since the library contains a failed assertion in a callback.
static FAILED: AtomicBool = AtomicBool::new(false);

fn setting(name: &str) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} must be a number"));
    std::env::var(name).map_or(0, parse)
}

fn resident_bytes() -> u64 {
    let (mut system, pid) = (System::new().unwrap(), sysinfo::get_current_pid().unwrap());
    system.refresh_processes(ProcessesToUpdate::Some(&[pid]), false);
    system.process(pid).unwrap().memory()
}

/// Gives each worker a thread or an async task, and waits until all are done.
fn together<F>(workers: Vec<Worker>, work: fn(Worker) -> F) -> Vec<Worker>
where
    F: Future<Output = Worker> + Send + 'static,
{
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build().unwrap();
    let (blocking, others): (Vec<_>, _) = workers.into_iter().partition(|it| it.may_block);
    mischief::allow(true);
    let tasks: Vec<_> = others.into_iter().map(|worker| runtime.spawn(work(worker))).collect();
    let mut workers: Vec<_> = thread::scope(|scope| {
        let start = |worker| scope.spawn(|| runtime.block_on(work(worker)));
        let threads: Vec<_> = blocking.into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    workers.extend(tasks.into_iter().map(|task| runtime.block_on(task).unwrap()));
    // This waits for the jobs that cancelled calls have left running.
    drop(runtime);
    mischief::allow(false);
    workers
}

fn round(world: &Arc<World>, seeds: &mut fastrand::Rng) {
    let worker = |index| Worker::new(world.clone(), seeds.fork(), index < THREADS);
    let workers = together((0..THREADS + ASYNC_TASKS).map(worker).collect(), Worker::do_anything);
    world.check_at_rest();
    together(workers, Worker::take_turns);
    world.check_at_rest();
}

fn soak(worlds: [Arc<World>; 3]) {
    let (start, length) = (Instant::now(), Duration::from_secs(setting("EBBPOOL_SOAK_SECONDS")));
    let mut seeds = fastrand::Rng::with_seed(setting("EBBPOOL_SOAK_SEED"));
    let mut resident = Vec::new();
    while resident.len() < LEAST_ROUNDS || start.elapsed() < length {
        let world = &worlds[resident.len() % worlds.len()];
        round(world, &mut seeds);
        world.replace_cache(seeds.usize(..));
        resident.push(resident_bytes());
    }
    worlds.iter().for_each(|world| world.finish());
    mischief::assert_every_callback_panicked();

    let (first_half, second_half) = resident.split_at(resident.len() / 2);
    let [before, after] = [first_half, second_half].map(|half| *half.iter().max().unwrap());
    let (calls, rounds) = (CALLS.load(Relaxed), resident.len());
    let growth =
        format!("RSS {} in the first half and {} after", ByteSize(before), ByteSize(after));
    println!("{calls} calls in {rounds} rounds; {growth}");
    assert!(after <= before + RSS_DRIFT, "{growth}");
}

#[test]
fn the_budget_holds_nothing_hangs_and_everything_comes_back() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        FAILED.store(true, Relaxed);
    }));
    let worlds = [
        World::new(Unified::default()),
        World::new(Elastic::default()),
        World::new(Static::new(5, 5, 3)),
    ];
    let managers = worlds.each_ref().map(|world| world.manager.clone());
    let (running, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        soak(worlds);
        drop(running);
    });

    let mut progress = (0, Instant::now());
    loop {
        let timeout = ended.recv_timeout(Duration::from_secs(1));
        assert!(!FAILED.load(Relaxed), "see the panic above");
        if timeout == Err(mpsc::RecvTimeoutError::Disconnected) {
            return;
        }
        if CALLS.load(Relaxed) > progress.0 {
            progress = (CALLS.load(Relaxed), Instant::now());
        } else if progress.1.elapsed() > HANG {
            // The hang may be in the lock that a snapshot needs.
            thread::spawn(move || managers.iter().for_each(|it| println!("{}", it.snapshot())));
            let _ = ended.recv_timeout(Duration::from_secs(1));
            panic!("no call has returned for {HANG:?}");
        }
    }
}
