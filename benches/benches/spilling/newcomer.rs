//! One task holds the whole budget, idle but spillable, and a newcomer asks for its half.

use std::thread;
use std::time::{Duration, Instant};

use ebbpool::{Disk, MIB, MemoryManager, Reservation, Spill, Spillable};
use ebbpool_benches::Table;

use crate::median;
use crate::sort::Sort;

const BUDGET: u64 = 64 * MIB;
/// How long the holder stays idle before it ends.
const IDLE: Duration = Duration::from_secs(1);

pub(crate) fn waits(table: &mut Table, disk: &Disk) {
    let manager = MemoryManager::new(BUDGET).unwrap();
    let time = |ask: fn(&mut Spillable<Sort>, &mut Reservation)| {
        median(|| {
            let mut holder = Sort::of(BUDGET, &manager.task("holder"), disk);
            let mut newcomer = manager.task("newcomer").reservation("join");
            let start = Instant::now();
            ask(&mut holder, &mut newcomer);
            start.elapsed().as_nanos() as f64
        })
    };
    let grow = time(|_, newcomer| newcomer.grow(BUDGET / 2).unwrap());
    let spill = time(|holder, _| {
        let mut holder = holder.lock().unwrap();
        let (sort, memory) = holder.parts();
        sort.spill(memory, BUDGET).unwrap();
    });
    let acquire = time(|holder, newcomer| {
        // Spark makes no other task spill, which is as though the holder stayed locked.
        let mut holder = holder.lock().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(newcomer.acquire(BUDGET / 2).unwrap(), BUDGET / 2));
            thread::sleep(IDLE);
            holder.shrink(BUDGET);
        });
    });
    let figures = [("`grow`", grow), ("the spill alone", spill), ("Spark's rule", acquire)];
    table.row("A newcomer's wait; the holder idles for 1 s").figures("ns", figures);
}
