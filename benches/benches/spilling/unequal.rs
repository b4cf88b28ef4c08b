//! Eight sorts of very unequal size start together in one budget, each on a thread of its own.

use std::sync::Barrier;
use std::thread;

use ebbpool::{Disk, Elastic, MIB, MemoryManager, Policy, Unified};
use ebbpool_benches::Table;

use crate::median;
use crate::sort::Sort;

const BUDGET: u64 = 32 * MIB;

type Mix = [u64; 8];

/// The MiB that the sorts of each mix spill in all, with no task above `limit`.
fn spilled(mixes: &[Mix], policy: impl Policy, limit: u64, disk: &Disk) -> f64 {
    let manager = MemoryManager::builder().budget(BUDGET).policy(policy).build().unwrap();
    for mix in mixes {
        let start = Barrier::new(mix.len());
        thread::scope(|scope| {
            for &bytes in mix {
                let (task, start) = (manager.task_builder("sort").limit(limit).build(), &start);
                scope.spawn(move || {
                    start.wait();
                    drop(Sort::of(bytes, &task, disk));
                });
            }
        });
    }
    manager.snapshot().activity.spilled as f64 / MIB as f64
}

pub(crate) fn bytes_spilled(table: &mut Table, disk: &Disk) {
    let halving = |total: u64| vec![std::array::from_fn(|i| total >> (i + 1))];
    let mut random = fastrand::Rng::with_seed(8);
    let mut log_uniform = || (BUDGET as f64 / 128_f64.powf(random.f64())) as u64;
    let random_mixes = (0..8).map(|_| std::array::from_fn(|_| log_uniform())).collect();
    let workloads: [(_, Vec<Mix>); 4] = [
        ("8 mixes of sizes from 1/128 of the budget to all of it", random_mixes),
        ("each half the last, 1.25 budgets in all", halving(BUDGET * 5 / 4)),
        ("each half the last, 2 budgets in all", halving(BUDGET * 2)),
        ("each half the last, 4 budgets in all", halving(BUDGET * 4)),
    ];
    for (name, mixes) in &workloads {
        let elastic = median(|| spilled(mixes, Elastic::default(), BUDGET, disk));
        let unified = median(|| spilled(mixes, Unified::default(), BUDGET, disk));
        let fixed = spilled(mixes, Unified::default(), BUDGET / 8, disk);
        let row = table.row(format!("Spilled by eight sorts: {name}"));
        row.figures("MiB", [("`Elastic`", elastic), ("1/8 each", fixed)]);
        table.row("The same").figures("MiB", [("`Unified`", unified), ("1/8 each", fixed)]);
    }
}
