//! Bursts of unreported memory beside a full cache, seen by the allocator's wrapper too.

mod scenario;

use std::alloc::System;

use ebbpool::process::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new(System);

fn main() {
    scenario::main();
}
