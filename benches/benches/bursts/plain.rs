//! Bursts of unreported memory beside a full cache, seen only by polling.

mod scenario;

fn main() {
    scenario::main();
}
