//! Reserving and releasing execution memory, beside DataFusion's pools.

mod full_pool;
mod pairs;

use ebbpool_benches::Table;

fn main() {
    let mut table = Table::new("reserve");
    pairs::pairs(&mut table);
    pairs::ramps(&mut table);
    pairs::short_tasks(&mut table);
    full_pool::rows(&mut table);
    table.finish();
}
