//! What `Lirs` keeps and what it lets go.

use ebbpool_eviction::conformance;
use ebbpool_lirs::Lirs;

#[test]
fn it_keeps_the_evictor_contract() {
    conformance::check(Lirs::default);
}
