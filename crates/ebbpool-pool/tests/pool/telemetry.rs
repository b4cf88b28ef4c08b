//! The `tracing` and `metrics` features.

use std::collections::BTreeMap;
use std::io::{Read, pipe};
use std::sync::Arc;

use ebbpool_pool::{Overrun, PoolControl, ProcessMonitor, ProcessUsage};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};

use crate::support::{Call, Shelf, pool, sorter};

/// One eviction, wait, spill, refusal and resize.
fn slow_paths() {
    let pool = pool();
    let _cache = Shelf::new(&pool, "pages", &[300]);
    let _sort = sorter(&pool.task("query"), "sort", 1000);
    let mut join = pool.holder("late", 0);
    drop(Call::waiting(join.acquire_async(1)));
    join.grow(100).unwrap();
    assert!(join.try_grow(1000).is_err());
    pool.resize(2000).unwrap();
}

#[test]
fn slow_paths_send_events() {
    let (mut reader, writer) = pipe().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .without_time()
        .with_writer(Arc::new(writer))
        .finish();
    // With a second subscriber alive, tracing does not let another test's thread decide that
    // nobody is interested in an event.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    tracing::subscriber::with_default(subscriber, slow_paths);
    let mut log = String::new();
    reader.read_to_string(&mut log).unwrap();
    let expected = [
        r#"evicted pool="heap" bytes=300"#,
        r#"waiting for memory pool="heap" task="late" bytes=1"#,
        r#"wait ended pool="heap" task="late""#,
        r#"spilled pool="heap" task="query" consumer="sort" bytes=1000"#,
        r#"refused pool="heap" requester="late" bytes=1000 kind=OverCap"#,
        r#"resized pool="heap" budget=2000"#,
    ];
    assert_eq!(log.lines().count(), expected.len(), "{log}");
    assert!(log.lines().zip(expected).all(|(line, event)| line.contains(event)), "{log}");
}

#[test]
fn slow_paths_update_counters_and_gauges() {
    let recorder = DebuggingRecorder::new();
    metrics::with_local_recorder(&recorder, slow_paths);
    let series = recorder.snapshotter().snapshot().into_vec();
    let series: BTreeMap<_, _> =
        series.iter().map(|(key, _, _, value)| (key.key().name(), value)).collect();
    for (name, count) in [
        ("ebbpool_evicted_bytes_total", 300),
        ("ebbpool_waits_total", 1),
        ("ebbpool_spills_total", 1),
        ("ebbpool_spilled_bytes_total", 1000),
        ("ebbpool_refusals_total", 1),
    ] {
        assert_eq!(series[name], &DebugValue::Counter(count), "{name}");
    }
    assert_eq!(series["ebbpool_budget_bytes"], &DebugValue::Gauge(2000.0.into()));
}

#[test]
fn gauges_follow_work_and_caches_with_no_snapshot() {
    let recorder = DebuggingRecorder::new();
    let gauges = || {
        let series = recorder.snapshotter().snapshot().into_vec();
        ["ebbpool_execution_bytes", "ebbpool_storage_bytes", "ebbpool_debt_bytes"].map(|name| {
            match series.iter().find(|(key, ..)| key.key().name() == name) {
                Some((.., DebugValue::Gauge(bytes))) => bytes.0 as u64,
                other => panic!("{name} is {other:?}"),
            }
        })
    };
    metrics::with_local_recorder(&recorder, || {
        let pool = pool();
        let mut sort = pool.holder("sort", 300);
        assert_eq!(gauges(), [300, 0, 0]);
        let cache = Shelf::new(&pool, "pages", &[200, 400]);
        assert_eq!(gauges(), [300, 600, 0]);
        sort.grow(200).unwrap();
        assert_eq!(gauges(), [500, 400, 0]);
        drop(cache);
        assert_eq!(gauges(), [500, 0, 0]);
        sort.force_grow(600).unwrap();
        assert_eq!(gauges(), [1100, 0, 100]);
        drop(sort);
        assert_eq!(gauges(), [0, 0, 0]);
    });
}

#[test]
fn a_subscriber_that_panics_loses_no_memory() {
    let faulty = || -> std::io::Sink { panic!("a faulty subscriber") };
    let subscriber =
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_writer(faulty);
    let pool = pool();
    let (hog, mut memory) = (pool.holder("hog", 1000), pool.holder("late", 0));
    let call = Call::waiting(memory.grow_async(100));
    drop(hog);
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    tracing::subscriber::with_default(subscriber.finish(), || call.ends().unwrap());
    assert_eq!((memory.size(), pool.held()), (100, (100, 0)));
}

struct FixedFigures;

impl ProcessMonitor for FixedFigures {
    fn usage(&self) -> ProcessUsage {
        let mut usage = ProcessUsage::default();
        (usage.limit, usage.used, usage.unreported) = (3000, 2000, 1500);
        usage
    }

    fn unreported(&self, _: u64) -> u64 {
        0
    }

    fn overrun(&self, _: u64) -> Option<Overrun> {
        None
    }

    fn note_grow(&self, _: u64, _: u64) {}

    fn note_check(&self, _: u64) {}
}

#[test]
fn a_monitor_adds_the_figures_of_the_process() {
    let (recorder, pool) = (DebuggingRecorder::new(), pool());
    let (control, task) = (PoolControl::new(&pool), pool.task("query"));
    control.attach(FixedFigures).unwrap();
    metrics::with_local_recorder(&recorder, || {
        control.allow(700);
        control.stop(control.id_of(&task).unwrap());
    });
    let series = recorder.snapshotter().snapshot().into_vec();
    let value = |name| &series.iter().find(|(key, ..)| key.key().name() == name).unwrap().3;
    assert_eq!(value("ebbpool_stopped_tasks_total"), &DebugValue::Counter(1));
    for (name, bytes) in [
        ("ebbpool_budget_bytes", 700.0),
        ("ebbpool_process_limit_bytes", 3000.0),
        ("ebbpool_process_used_bytes", 2000.0),
        ("ebbpool_process_unreported_bytes", 1500.0),
    ] {
        assert_eq!(value(name), &DebugValue::Gauge(bytes.into()), "{name}");
    }
}
