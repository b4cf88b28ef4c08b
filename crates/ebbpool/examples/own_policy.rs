//! A policy of your own: Spark's rules, with a lane that large reservations cannot block.
//!
//! Run it with `cargo run -p ebbpool --example own_policy`.

use ebbpool::{BoxError, Claim, Layout, Load, MIB, MemoryManager, Policy, Terms};

/// Keeps a tenth of the budget for reservations of up to `small` bytes.
#[derive(Debug)]
struct ExpressLane {
    small: u64,
}

impl Policy for ExpressLane {
    fn layout(&self, budget: u64) -> Layout {
        Layout::shared(budget, budget / 4)
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        let fair = Terms::fair(load, claim);
        let is_small = claim.reserved.saturating_add(claim.bytes) <= self.small;
        let lane = if is_small { 0 } else { load.layout.execution / 10 };
        Terms { execution_limit: fair.execution_limit - lane, ..fair }
    }
}

fn main() -> Result<(), BoxError> {
    let policy = ExpressLane { small: MIB };
    let manager = MemoryManager::builder().budget(100 * MIB).policy(policy).build()?;

    let mut sort = manager.task("nightly job").reservation("sort");
    assert_eq!(sort.acquire(100 * MIB)?, 90 * MIB);

    let mut lookup = manager.task("dashboard").reservation("lookup");
    lookup.try_grow(MIB)?;
    println!("{}", lookup.try_grow(MIB).expect_err("2 MiB is too large for the lane"));
    Ok(())
}

#[test]
fn the_lane_stays_open() {
    main().unwrap();
}
