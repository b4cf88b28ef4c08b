use ebbpool::{Error, ErrorKind, MIB, Task};
use futures::FutureExt;
use memmap2::MmapMut;

use crate::support::{LIMIT, Process};

/// A real MiB, because it is by touching new pages that a thread gives itself away.
fn touch_pages() -> MmapMut {
    let mut pages = MmapMut::map_anon(MIB as usize).unwrap();
    pages.fill(1);
    pages
}

/// Takes a MiB at a time without reserving it, until `between` fails.
fn eat(process: &Process, mut between: impl FnMut() -> Result<(), Error>) -> Error {
    let mut eaten = Vec::new();
    loop {
        if let Err(error) = between() {
            return error;
        }
        eaten.push((touch_pages(), process.leak(MIB)));
        assert!(process.heap.resident() <= LIMIT, "nobody was stopped");
    }
}

/// After each step of `eater`, each of `small` reserves, touches and frees as much on the same thread.
fn eat_beside(process: &Process, eater: &Task, small: &[Task]) -> Error {
    eat(process, || {
        for task in small {
            task.check().unwrap();
            let mut buffer = task.reservation("buffer");
            buffer.try_grow(MIB).unwrap();
            drop(touch_pages());
        }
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
fn a_task_that_only_asks_for_nothing_is_found_out_too_and_one_that_holds_more_is_spared() {
    let process = Process::new();
    let honest = process.manager.task("honest");
    let mut join = honest.reservation("join");
    join.grow(30 * MIB).unwrap();
    let _table = process.leak(30 * MIB);

    let mut little = process.manager.task("eater").reservation("sets");
    let error = eat(&process, || little.try_grow(0));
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
    let _first = process.leak(150 * MIB);
    assert_eq!([0, 1, 2].map(stopped), [false; 3]);
    let _second = process.leak(15 * MIB);
    assert_eq!([0, 1, 2].map(stopped), [false, false, true]);

    let [small, medium, large] = tasks;
    drop(large);
    let _third = process.leak(200 * MIB);
    assert!(small.0.check().is_ok() && medium.0.check().is_ok());
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux counts page faults by thread")]
fn a_task_does_not_wait_for_the_memory_that_it_has_taken_itself() {
    let process = Process::new();
    let task = process.manager.task("query");
    let (mut join, mut steps) = (task.reservation("join"), 0);
    let error = eat(&process, || {
        steps += 1;
        task.check()?;
        if steps < 150 { Ok(()) } else { join.grow_async(100 * MIB).now_or_never().unwrap() }
    });
    assert_eq!(error.kind(), ErrorKind::OverBudget);
}
