//! Reserving and releasing execution memory, beside DataFusion's pools and a mutex.

mod full_cache;
mod locked;
mod pairs;

use ebbpool_benches::Table;

fn main() {
    let mut table = Table::new("reserve");
    pairs::pairs(&mut table);
    pairs::ramps(&mut table);
    pairs::short_tasks(&mut table);
    full_cache::pairs_beside_inserts(&mut table);
    table.finish();
}
