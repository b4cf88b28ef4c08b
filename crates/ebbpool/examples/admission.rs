//! Async queries on tokio: each starts when its minimum is guaranteed, and waits for more.
//!
//! Run it with `cargo run -p ebbpool --example admission`.

use std::time::Duration;

use ebbpool::{BoxError, Elastic, MIB, MemoryManager};
use tokio::task::{JoinSet, spawn_blocking, yield_now};

async fn query(manager: MemoryManager, number: u32) -> Result<(), ebbpool::Error> {
    let task = manager.task_builder(format!("query {number}")).admit(16 * MIB).await?;
    let mut join = task.reservation("join");
    for _ in 0..16 {
        // Within its guarantee, a task never waits.
        join.try_grow(MIB)?;
        yield_now().await;
    }
    // Beyond it, the task may wait, or be told to give way when every other task waits too.
    let extra = join.within(Duration::from_millis(10)).grow_async(16 * MIB).await;
    let plan = if extra.is_ok() { "one pass" } else { "two passes" };
    println!("query {number} runs in {plan} with {} MiB", join.size() / MIB);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let manager = MemoryManager::builder()
        .budget(64 * MIB)
        .policy(Elastic::default())
        // Evictions and spills may do I/O, which does not belong on the runtime's workers.
        .blocking_hook(|job| drop(spawn_blocking(job)))
        .build()?;
    let queries: JoinSet<_> = (0..10).map(|number| query(manager.clone(), number)).collect();
    queries.join_all().await.into_iter().collect::<Result<(), _>>()?;

    let snapshot = manager.snapshot();
    assert!(snapshot.peak_execution <= 64 * MIB && snapshot.usage.execution == 0);
    Ok(())
}

#[test]
fn ten_queries_take_turns_in_room_for_four() {
    main().unwrap();
}
