//! The cache beside quick_cache, TinyUFO, foyer and moka, and from ten thousand to ten million blocks.

mod crowds;
mod operations;
mod peers;
mod scale;
mod traffic;

use ebbpool_benches::Table;

fn main() {
    let mut table = Table::new("cache");
    traffic::rows(&mut table);
    operations::rows(&mut table);
    scale::rows(&mut table);
    crowds::rows(&mut table);
    table.finish();
}
