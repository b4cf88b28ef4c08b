use std::thread;

use ebbpool::{Error, ErrorKind, MIB, Task};

use crate::support::{LIMIT, Process};

/// Takes a MiB at a time without reserving it, until `between` fails. The pages are real, because it
/// is by touching them that a thread gives itself away.
fn eat(process: &Process, mut between: impl FnMut() -> Result<(), Error>) -> Error {
    let mut eaten = Vec::new();
    loop {
        if let Err(error) = between() {
            return error;
        }
        let mut pages = memmap2::MmapMut::map_anon(MIB as usize).unwrap();
        pages.fill(1);
        eaten.push((pages, process.leak(MIB)));
        assert!(process.heap.resident() <= LIMIT, "nobody was stopped");
    }
}

/// Runs `small` on another thread after each step of `eater`.
fn eat_beside(process: &Process, eater: &Task, small: &[Task]) -> Error {
    eat(process, || {
        let work = || small.iter().try_for_each(|task| task.reservation("sum").try_grow(MIB));
        thread::scope(|scope| scope.spawn(work).join().unwrap()).unwrap();
        eater.check()
    })
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux counts page faults by thread")]
fn the_task_that_eats_fails_with_the_figures_and_eight_beside_it_go_on() {
    let process = Process::new();
    let _cache = process.full_cache();
    let small: Vec<_> = (0..8).map(|number| process.manager.task(format!("q{number}"))).collect();
    let eater = process.manager.task("eater");

    let error = eat_beside(&process, &eater, &small);
    assert_eq!(error.kind(), ErrorKind::OverProcessLimit);
    let message = error.to_string();
    for part in
        ["\"eater\" was stopped", "limit of 256.0 MiB", "209.0 MiB was unreported", "about 2"]
    {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!(eater.reservation("more").grow(1).unwrap_err().to_string(), message);
    assert!(small.iter().all(|task| task.check().is_ok()));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux counts page faults by thread")]
fn a_task_that_only_reserves_is_found_out_too_and_one_that_holds_more_is_spared() {
    let process = Process::new();
    let honest = process.manager.task("honest");
    let mut join = honest.reservation("join");
    join.grow(30 * MIB).unwrap();
    let _table = process.leak(30 * MIB);

    let mut little = process.manager.task("eater").reservation("sets");
    let error = eat(&process, || match little.try_grow(1) {
        Err(error) if error.kind() == ErrorKind::OverProcessLimit => Err(error),
        _ => Ok(()),
    });
    assert!(error.to_string().contains("\"eater\""), "{error}");
    honest.check().unwrap();
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux counts page faults by thread")]
fn a_snapshot_shows_the_limit_and_whose_the_unreported_memory_is() {
    let process = Process::new();
    let (task, mut steps) = (process.manager.task("query"), 0);
    eat(&process, || {
        steps += 1;
        if steps > 64 {
            let snapshot = process.manager.snapshot();
            assert!((56 * MIB..=64 * MIB).contains(&snapshot.tasks[0].unreported), "{snapshot}");
            let table = snapshot.to_string();
            assert!(table.contains("process: 256.0 MiB limit, 64.0 MiB used, 64.0 MiB unreported"));
            assert!(table.contains("(unreported)"), "{table}");
            task.cancel();
        }
        task.check()
    });
}

#[test]
fn memory_of_no_task_costs_the_largest_holder_and_nobody_whose_end_would_not_help() {
    let process = Process::new();
    let tasks = [1, 20, 60].map(|mib| {
        let task = process.manager.task(format!("{mib}"));
        let mut reservation = task.reservation("join");
        reservation.grow(mib * MIB).unwrap();
        (task, reservation, process.heap.allocate(mib * MIB))
    });
    let stopped = |index: usize| tasks[index].0.check().is_err();
    let _first = thread::scope(|scope| scope.spawn(|| process.leak(150 * MIB)).join().unwrap());
    assert_eq!([0, 1, 2].map(stopped), [false; 3]);
    let _second = process.leak(15 * MIB);
    assert_eq!([0, 2].map(stopped), [false, true]);

    let [small, ..] = tasks;
    let _third = process.leak(200 * MIB);
    small.0.check().unwrap();
}
