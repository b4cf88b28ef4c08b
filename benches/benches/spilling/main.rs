//! What reclaimable memory buys: shorter waits and fewer bytes spilled. The sorts are real.

mod newcomer;
mod sort;
mod unequal;

use ebbpool::Disk;
use ebbpool_benches::Table;

fn main() {
    let disk = Disk::new(std::env::temp_dir()).unwrap();
    let mut table = Table::new("spilling");
    newcomer::waits(&mut table, &disk);
    unequal::bytes_spilled(&mut table, &disk);
    table.finish();
}

fn median(mut measure: impl FnMut() -> f64) -> f64 {
    let mut figures: [f64; 5] = std::array::from_fn(|_| measure());
    figures.sort_by(f64::total_cmp);
    figures[2]
}
