//! Errors and snapshots, as people read them.

use std::io;
use std::time::Duration;

use ebbpool_pool::{ByteSize, Error};

use crate::support::{Call, Shelf, holding, pool, sorter};

#[test]
fn a_refusal_says_who_asked_what_bound_who_holds_and_what_to_do() {
    let pool = pool();
    let cache = Shelf::new(&pool, "pages", &[200]);
    cache.pin();
    let _join = holding(&pool.task("query 1"), "join", 700);
    let mut sort = holding(&pool.task("query 2"), "sort", 50);
    let error = sort.try_grow(100).unwrap_err();
    assert_eq!(error.requested(), Some(100));
    assert_eq!(
        error.to_string(),
        "\"sort\" of task \"query 2\" asked for 100 B, but only 50 B was available to it. \
         Of the heap pool's 1000 B, tasks hold 750 B and caches 200 B. Largest holders later, when \
         this error was first read: \
         \"join\" of task \"query 1\" (700 B), cache \"pages\" (200 B), \
         \"sort\" of task \"query 2\" (50 B). Spill, use a call that waits, or raise the budget"
    );
}

#[test]
fn each_refusal_names_its_bound_and_has_an_io_kind() {
    use io::ErrorKind::{InvalidInput, Other, OutOfMemory, TimedOut, WouldBlock};
    let check = |error: Error, text: &str, kind| {
        assert!(format!("{error:?}").contains(text), "{error:?}");
        assert_eq!(io::Error::from(error).kind(), kind);
    };
    let pool = pool();
    let cache = Shelf::new(&pool, "pages", &[]);
    let mut hog = pool.holder("hog", 900);
    let mut small = holding(&pool.task_builder("small").limit(300).build(), "scan", 10);
    check(hog.grow(2048).unwrap_err(), "2.0 KiB, but tasks can hold only 1000 B", OutOfMemory);
    check(hog.grow(1).unwrap_err(), "holds 900 B and its cap allows only 0 B more", OutOfMemory);
    check(small.grow(291).unwrap_err(), "holds 10 B and its limit is 300 B", OutOfMemory);
    check(small.try_acquire(200).unwrap_err(), "only 90 B was available", WouldBlock);
    check(small.within(Duration::ZERO).grow(200).unwrap_err(), "deadline passed", TimedOut);
    check(small.try_shrink(11).unwrap_err(), "cannot take 11 B", InvalidInput);
    check(cache.put(1001).unwrap_err(), "caches can hold only 1000 B", OutOfMemory);
    check(cache.put(100).unwrap_err(), "only 90 B was free", OutOfMemory);
    small.task().cancel();
    check(small.grow(1).unwrap_err(), "has been cancelled", Other);
}

#[test]
fn a_failed_grow_remembers_holders_that_have_since_unwound() {
    let pool = pool();
    let error = pool.holder("join", 900).grow(200).unwrap_err();
    assert_eq!(error.holders()[0].bytes, 900);
    assert!(error.to_string().contains("Largest holders: "), "{error}");
}

#[test]
fn only_the_largest_holders_are_named() {
    let pool = pool();
    let mut holders: Vec<_> = (1..=8).map(|bytes| pool.holder("one", bytes)).collect();
    let error = holders[0].try_grow(999).unwrap_err();
    assert_eq!(error.holders().iter().map(|h| h.bytes).collect::<Vec<_>>(), [8, 7, 6, 5, 4]);
}

#[test]
fn a_snapshot_shows_what_is_held_and_what_has_happened() {
    let pool = pool();
    let _cache = Shelf::new(&pool, "pages", &[100; 10]);
    let _sort = sorter(&pool.task("query 1"), "sort", 1000);
    let task = pool.task_builder("query\n2").limit(900).weight(2).build();
    let mut join = task.reservation("join");
    let waited = Call::waiting(join.acquire_async(1));
    drop(waited);
    join.grow(600).unwrap();
    join.shrink(100);
    assert!(join.try_grow(500).is_err());

    let snapshot = pool.snapshot();
    assert_eq!(
        snapshot.to_string(),
        "\
heap pool: 1000 B budget, 500 B free; Unified { storage_fraction: 0.0 }
             held    peak  waits  refusals  spills  spilled  evicted
execution   500 B  1000 B      1         1       1   1000 B
  query 1     0 B  1000 B      0         0       1   1000 B
    sort      0 B  1000 B      0         0       1   1000 B
  query\\n2  500 B   600 B      1         1       0      0 B
    join    500 B   600 B      1         1       0      0 B
storage       0 B  1000 B                                     1000 B
  pages       0 B  1000 B                                     1000 B"
    );
    let json = serde_json::to_value(&snapshot).unwrap();
    assert_eq!(json["mode"], "heap");
    assert_eq!(json["evictions"]["blocks"], 10);
    let task = &json["tasks"][1];
    assert_eq!((&task["name"], &task["limit"]), (&"query\n2".into(), &900.into()));
    assert_eq!(task["consumers"][0]["peak"], 600);
    assert!(json["tasks"][0]["limit"].is_null());
}

#[test]
fn totals_outlive_their_tasks_and_caches_and_peaks_leave_out_idle_credit() {
    let pool = pool();
    let mut memory = pool.holder("sort", 10);
    (0..4).for_each(|_| memory.grow(10).unwrap());
    memory.shrink(20);
    drop(memory);
    Shelf::new(&pool, "pages", &[600]).put(600).unwrap();
    let snapshot = pool.snapshot();
    assert_eq!((snapshot.tasks.len(), snapshot.caches.len()), (0, 0));
    assert_eq!((snapshot.peak_execution, snapshot.evictions.bytes), (50, 600));
}

#[test]
fn sizes_are_shown_in_binary_units() {
    let shown = [0, 1023, 1024, 3 << 19, u64::MAX].map(|bytes| ByteSize(bytes).to_string());
    assert_eq!(shown, ["0 B", "1023 B", "1.0 KiB", "1.5 MiB", "16.0 EiB"]);
}

#[test]
fn a_snapshot_lists_the_reservations_that_are_left_oldest_first() {
    let pool = pool();
    let task = pool.task("query");
    let all = (0..100).map(|number| (number, holding(&task, &number.to_string(), 1)));
    let _kept: Vec<_> = all.filter(|(number, _)| number % 40 == 0).collect();
    let consumers = &pool.snapshot().tasks[0].consumers;
    assert_eq!(consumers.iter().map(|it| &*it.name).collect::<Vec<_>>(), ["0", "40", "80"]);
}

#[test]
fn a_snapshot_shows_debt_and_who_is_waiting() {
    let pool = pool();
    let mut debtor = pool.holder("debtor", 0);
    debtor.force_grow(1200).unwrap();
    let mut late = pool.holder("late", 0);
    let _call = Call::waiting(late.grow_async(1));
    let table = pool.snapshot().to_string();
    assert!(table.contains("200 B of debt") && table.contains("late (waiting)"), "{table}");
}
